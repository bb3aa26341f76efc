//! Calling MPI's C interface.

use std::ffi::c_int;

use mpi::ffi;

use crate::error::{CommError, Result};

/// Calls an MPI function, and names it if it fails.
macro_rules! call {
    ($function:ident $arguments:tt) => {
        match mpi::ffi::$function $arguments {
            0 => Ok(()),
            code => Err($crate::mpi::calls::failure(stringify!($function), code)),
        }
    };
}
pub(super) use call;

pub(super) fn failure(function: &str, code: c_int) -> CommError {
    CommError(format!("{function} failed with MPI error {code}"))
}

pub(super) fn query(function: unsafe extern "C" fn(*mut c_int) -> c_int) -> c_int {
    let mut answer = 0;
    // SAFETY: only MPI's state queries are passed here, and they write one integer.
    unsafe { function(&mut answer) };
    answer
}

/// Whether the request has finished. It must not be tested again after that.
pub(super) fn has_finished(request: &mut ffi::MPI_Request) -> Result<bool> {
    let mut finished = 0;
    // SAFETY: the request is live, and its buffer is kept until this returns true.
    unsafe { call!(MPI_Test(request, &mut finished, ffi::RSMPI_STATUS_IGNORE)) }?;
    Ok(finished != 0)
}
