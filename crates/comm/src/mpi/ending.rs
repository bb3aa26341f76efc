//! Keeping background threads out of MPI once the program finalizes it.
//!
//! `MPI_Finalize` begins by deleting the attributes of `MPI_COMM_SELF`, while MPI still works.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use mpi::ffi;
use parking_lot::{RwLock, RwLockReadGuard};

use super::{ask, check};
use crate::{CommError, Result};

static HAS_ENDED: RwLock<bool> = RwLock::new(false);
static HOOK: OnceLock<fn()> = OnceLock::new();

/// MPI cannot end while one is held.
pub(super) type Running = RwLockReadGuard<'static, bool>;

/// Runs `hook` when MPI is about to end, while it can still be used. Only the first hook counts.
pub fn before_mpi_ends(hook: fn()) {
    HOOK.get_or_init(|| hook);
}

pub(super) fn running() -> Result<Running> {
    let has_ended = HAS_ENDED.read_recursive();
    // Once watching, the flag is the judge: MPI may call itself finalized while the hook still runs.
    if *has_ended || WATCHING.get().is_none() && ask(ffi::MPI_Finalized) != 0 {
        return Err(CommError(
            "MPI has been finalized, and cannot start again in this process".into(),
        ));
    }
    Ok(has_ended)
}

static WATCHING: OnceLock<Result<()>> = OnceLock::new();

/// MPI must be running.
pub(super) fn watch() -> Result<()> {
    unsafe extern "C" fn copy(
        _: ffi::MPI_Comm,
        _: c_int,
        _: *mut c_void,
        _: *mut c_void,
        _: *mut c_void,
        copied: *mut c_int,
    ) -> c_int {
        // SAFETY: MPI passes a place for the answer.
        unsafe { *copied = 0 };
        0
    }
    extern "C" fn delete(_: ffi::MPI_Comm, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
        HOOK.get().inspect(|hook| hook());
        *HAS_ENDED.write() = true;
        0
    }
    let mut key = 0;
    // SAFETY: MPI is running, and the callbacks have the signatures that it asks for.
    let attach = || unsafe {
        check(
            ffi::MPI_Comm_create_keyval(Some(copy), Some(delete), &mut key, null_mut()),
            "MPI_Comm_create_keyval",
        )?;
        check(ffi::MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, null_mut()), "MPI_Comm_set_attr")
    };
    WATCHING.get_or_init(attach).clone()
}
