//! The core's rules for matching names, for the package's walk over a state.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use shardkeep_format::KeyPath;

use crate::path::{self, Path};

#[pyclass(frozen, module = "shardkeep._native")]
pub(crate) struct NameIndex(shardkeep_core::NameIndex<KeyPath>);

#[pymethods]
impl NameIndex {
    #[new]
    fn new(paths: Vec<Path>) -> Self {
        Self(shardkeep_core::NameIndex::new(paths.into_iter().map(|path| path.0)))
    }

    fn find(&self, path: Path) -> Option<usize> {
        self.0.find(&path.0)
    }

    fn below<'py>(
        &self,
        py: Python<'py>,
        path: Path,
    ) -> PyResult<Vec<(usize, Bound<'py, PyTuple>)>> {
        let found = self.0.below(&path.0);
        found.iter().map(|(at, rest)| Ok((*at, path::to_python(py, rest)?))).collect()
    }
}

#[pyclass(frozen, module = "shardkeep._native")]
pub(crate) struct Only(shardkeep_core::Only);

#[pymethods]
impl Only {
    #[new]
    fn new(prefixes: Vec<String>) -> Self {
        Self(shardkeep_core::Only::new(&prefixes))
    }

    fn covers(&self, path: Path) -> bool {
        self.0.covers(&path.0)
    }

    fn meets(&self, path: Path) -> bool {
        self.0.meets(&path.0)
    }
}
