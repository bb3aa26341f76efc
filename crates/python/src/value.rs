//! Plain values. Built-in types convert here, and `values.py` turns the others into those.

use num_bigint::BigInt;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use shardkeep_format::{MAX_VALUE_DEPTH, Value};

use crate::call;

/// A value on its way into the core, or out of it.
#[pyclass(frozen, module = "shardkeep._native")]
pub(crate) struct Slot(pub(crate) shardkeep_core::Slot);

#[pymethods]
impl Slot {
    #[new]
    fn new() -> Self {
        Self(shardkeep_core::Slot::default())
    }

    #[staticmethod]
    fn of(value: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self(shardkeep_core::Slot::of(from_python(value, 0)?)))
    }

    /// Equal for equal values.
    fn digest(&self, py: Python<'_>) -> PyResult<u128> {
        Ok(self.0.encoded().map_err(|error| call::raise(py, &error))?.1)
    }

    fn take(&self, py: Python<'_>, default: Py<PyAny>) -> PyResult<Py<PyAny>> {
        self.0.take().map_or(Ok(default), |value| to_python(py, &value))
    }
}

fn helpers(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import("shardkeep._state.values")
}

fn signed(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    let options = PyDict::new(py);
    options.set_item("signed", true).map(|()| options)
}

fn from_python(value: &Bound<'_, PyAny>, depth: usize) -> PyResult<Value> {
    if depth > MAX_VALUE_DEPTH {
        return Err(PyTypeError::new_err("it is nested too deeply, or contains itself"));
    }
    let inner = |item: Bound<'_, PyAny>| from_python(&item, depth + 1);
    Ok(if value.is_none() {
        Value::None
    } else if let Ok(flag) = value.cast_exact::<PyBool>() {
        Value::Bool(flag.is_true())
    } else if value.is_exact_instance_of::<PyInt>() {
        Value::Int(value.extract::<i64>().map(BigInt::from).or_else(|_| big_integer(value))?)
    } else if let Ok(number) = value.cast_exact::<PyFloat>() {
        Value::F64(number.value().to_bits())
    } else if let Ok(Ok(text)) = value.cast_exact::<PyString>().map(|it| it.to_str()) {
        Value::Text(text.to_owned())
    } else if let Ok(bytes) = value.cast_exact::<PyBytes>() {
        Value::Bytes(bytes.as_bytes().to_vec())
    } else if let Ok(list) = value.cast_exact::<PyList>() {
        Value::List(list.iter().map(inner).collect::<PyResult<_>>()?)
    } else if let Ok(tuple) = value.cast_exact::<PyTuple>() {
        Value::Tuple(tuple.iter().map(inner).collect::<PyResult<_>>()?)
    } else if let Ok(map) = value.cast_exact::<PyDict>() {
        // A copy, because converting an item runs Python code, which lets other threads change it.
        let entries = map.copy()?.into_iter().map(|(key, item)| Ok((inner(key)?, inner(item)?)));
        Value::Map(entries.collect::<PyResult<_>>()?)
    } else {
        let (tag, plain): (Option<String>, _) =
            helpers(value.py())?.call_method1("simplify", (value,))?.extract()?;
        tag.into_iter().fold(inner(plain)?, |value, tag| Value::Tagged(tag, value.into()))
    })
}

fn big_integer(number: &Bound<'_, PyAny>) -> PyResult<BigInt> {
    let len = number.call_method0("bit_length")?.extract::<usize>()? / 8 + 1;
    let bytes = number.call_method("to_bytes", (len, "little"), Some(&signed(number.py())?))?;
    Ok(BigInt::from_signed_bytes_le(bytes.cast::<PyBytes>()?.as_bytes()))
}

pub(crate) fn to_python(py: Python<'_>, value: &Value) -> PyResult<Py<PyAny>> {
    let all = |items: &[Value]| {
        items.iter().map(|item| to_python(py, item)).collect::<PyResult<Vec<_>>>()
    };
    match value {
        Value::None => Ok(py.None()),
        Value::Bool(flag) => flag.into_py_any(py),
        Value::Int(number) => match i64::try_from(number) {
            Ok(small) => small.into_py_any(py),
            Err(_) => {
                let arguments = (PyBytes::new(py, &number.to_signed_bytes_le()), "little");
                Ok(py
                    .get_type::<PyInt>()
                    .call_method("from_bytes", arguments, Some(&signed(py)?))?
                    .unbind())
            }
        },
        Value::F32(bits) => f32::from_bits(*bits).into_py_any(py),
        Value::F64(bits) => f64::from_bits(*bits).into_py_any(py),
        Value::Text(text) => text.into_py_any(py),
        Value::Bytes(bytes) => PyBytes::new(py, bytes).into_py_any(py),
        Value::List(items) => all(items)?.into_py_any(py),
        Value::Tuple(items) => PyTuple::new(py, all(items)?)?.into_py_any(py),
        Value::Map(entries) => {
            let map = PyDict::new(py);
            for (key, item) in entries {
                map.set_item(to_python(py, key)?, to_python(py, item)?)?;
            }
            map.into_py_any(py)
        }
        Value::Tagged(tag, plain) => {
            Ok(helpers(py)?.call_method1("restore", (tag, to_python(py, plain)?))?.unbind())
        }
    }
}
