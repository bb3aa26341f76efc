//! `shardkeep._native`: the engine, as the Python package sees it. `_native.pyi` describes it.
//!
//! It knows nothing of torch or numpy. The package hands it addresses, layouts and plain values.

mod call;
mod checkpointer;
mod communicator;
mod dcp;
mod layout;
mod leaves;
mod offers;
mod open;
mod options;
mod path;
mod replay;
mod report;
mod tree;
mod value;

use pyo3::prelude::*;

/// Runs a command line, and returns its exit status.
#[pyfunction]
fn run_command(py: Python<'_>, words: Vec<std::ffi::OsString>) -> u8 {
    py.detach(|| shardkeep_cli::run(words))
}

/// The number of ranks that an MPI launcher started.
#[pyfunction]
fn launched_size() -> Option<usize> {
    shardkeep_comm::launched_size()
}

/// Makes a data loader's worker outlast the signal that preempts its job.
#[pyfunction]
fn shield_worker(master: u32) {
    shardkeep::internal::shield_worker(master);
}

/// The version of the NCCL that CUDA tensors would move over.
#[pyfunction]
fn nccl_version(py: Python<'_>) -> PyResult<i32> {
    shardkeep_cuda::nccl_version().map_err(|error| call::raise(py, &error.into()))
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        call::resume_collector,
        checkpointer::Checkpointer,
        communicator::{Communicator, Listening},
        dcp::{holds_checkpoint, with_metadata, write_dcp_marker},
        launched_size,
        layout::Layout,
        leaves::copy,
        nccl_version,
        offers::describe,
        options::Options,
        replay::{Mask, sample_seed, samples},
        report::{Pending, ls},
        run_command, shield_worker,
        tree::read,
        value::Slot,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        shardkeep_comm::set_interrupt(crate::call::is_interrupted);
        module.add("VERSION", env!("CARGO_PKG_VERSION"))
    }
}
