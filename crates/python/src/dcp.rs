//! What DCP's storage interface needs beside a save and a load.

use std::path::PathBuf;

use pyo3::prelude::*;
use shardkeep::Communicator;
use shardkeep::internal::{self, Team};

use crate::call;
use crate::options::Options;

/// The same options, with which a save stores `text` under `key` in its manifest.
#[pyfunction]
pub(crate) fn with_metadata(options: &Options, key: String, text: String) -> Options {
    Options(options.0.clone().with_metadata(key, text))
}

/// Whether a folder holds a checkpoint, ours or DCP's.
#[pyfunction]
pub(crate) fn holds_checkpoint(py: Python<'_>, path: PathBuf) -> PyResult<bool> {
    call::run(py, || {
        let (comm, options) = (Communicator::solo(), shardkeep::Options::new());
        let path = internal::expand_home(&mut Team::open(&comm, &options, "a look")?, &path)?;
        internal::holds_checkpoint(&**options.store(), &path)
    })
}

/// Gives a committed checkpoint the `.metadata` that DCP's users look for. It may return a note.
#[pyfunction]
pub(crate) fn write_dcp_marker(
    py: Python<'_>,
    path: PathBuf,
    options: &Options,
) -> PyResult<Option<String>> {
    call::run(py, || internal::write_dcp_marker(&**options.0.store(), &path))
}
