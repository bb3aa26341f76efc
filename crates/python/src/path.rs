//! Paths as tuples of keys: a `str`, an `int`, or a sequence's `(position, is_tuple)`.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};
use shardkeep_format::{Key, KeyPath};

pub(crate) struct Path(pub(crate) KeyPath);

impl FromPyObject<'_, '_> for Path {
    type Error = PyErr;

    fn extract(path: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let key = |key: Bound<'_, PyAny>| -> PyResult<Key> {
            if key.is_instance_of::<PyString>() {
                return key.extract().map(Key::Text);
            }
            if !key.is_instance_of::<PyTuple>() {
                return key.extract().map(Key::Int);
            }
            let (position, is_tuple) = key.extract()?;
            Ok(if is_tuple { Key::TupleItem(position) } else { Key::ListItem(position) })
        };
        path.cast::<PyTuple>()?.iter().map(key).collect::<PyResult<_>>().map(Self)
    }
}

pub(crate) fn to_python<'py>(py: Python<'py>, path: &KeyPath) -> PyResult<Bound<'py, PyTuple>> {
    let key = |key: &Key| match key {
        Key::Int(number) => number.into_py_any(py),
        Key::ListItem(position) => (position, false).into_py_any(py),
        Key::TupleItem(position) => (position, true).into_py_any(py),
        text => text.to_string().into_py_any(py),
    };
    PyTuple::new(py, path.keys().iter().map(key).collect::<PyResult<Vec<_>>>()?)
}
