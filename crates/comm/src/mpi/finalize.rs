//! The end of MPI: finalizing it at exit if we started it, and keeping threads out of it afterwards.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use mpi::ffi;
use parking_lot::{RwLock, RwLockReadGuard};

use super::calls::{call, has_finished, query};
use crate::error::{CommError, Result};
use crate::link::Backoff;

static HAS_ENDED: RwLock<bool> = RwLock::new(false);
static HOOK: OnceLock<fn()> = OnceLock::new();
static CLEANUP: OnceLock<fn()> = OnceLock::new();

/// A guard that keeps MPI from being finalized while it is held.
pub(super) type Running = RwLockReadGuard<'static, bool>;

/// Runs `hook` when MPI is about to end, while it can still be used. Only the first hook counts.
pub fn before_mpi_ends(hook: fn()) {
    HOOK.get_or_init(|| hook);
}

pub(super) fn running() -> Result<Running> {
    let has_ended = HAS_ENDED.read_recursive();
    // After `watch`, only the flag counts: MPI may report itself finalized while the hook still runs.
    if *has_ended || WATCHING.get().is_none() && query(ffi::MPI_Finalized) != 0 {
        return Err(CommError(
            "MPI has been finalized, and cannot start again in this process".into(),
        ));
    }
    Ok(has_ended)
}

static WATCHING: OnceLock<Result<()>> = OnceLock::new();

/// Arranges to run the hook and then `cleanup` when MPI ends. `MPI_Finalize` begins by deleting the
/// attributes of `MPI_COMM_SELF`, while MPI still works. MPI must be running.
pub(super) fn watch(cleanup: fn()) -> Result<()> {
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
        CLEANUP.get().inspect(|cleanup| cleanup());
        *HAS_ENDED.write() = true;
        0
    }
    CLEANUP.get_or_init(|| cleanup);
    let mut key = 0;
    // SAFETY: MPI is running, and the callbacks have the signatures that it asks for.
    let attach = || unsafe {
        call!(MPI_Comm_create_keyval(Some(copy), Some(delete), &mut key, null_mut()))?;
        call!(MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, null_mut()))
    };
    WATCHING.get_or_init(attach).clone()
}

/// How long a failing process waits for the others to reach their exits too.
const WAIT_AFTER_FAILURE: Duration = Duration::from_secs(2);

static IS_ABANDONED: AtomicBool = AtomicBool::new(false);
/// The process that started MPI, and a private communicator for its last barrier.
static STARTER: OnceLock<(u32, Handle)> = OnceLock::new();

struct Handle(ffi::MPI_Comm);

// SAFETY: MPI handles belong to the process.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

/// Says that a rank is lost, so that exiting must not wait for all of them.
pub(super) fn abandon() {
    IS_ABANDONED.store(true, Relaxed);
}

/// Finalizing waits for every rank, so it comes last: after `main` has printed its error, and when
/// the exit status can tell a finished rank from a failed one. MPI must be running.
pub(super) fn at_exit() -> Result<()> {
    // SAFETY: MPI is running, and the output is a local.
    let comm = unsafe {
        let mut comm = ffi::RSMPI_COMM_WORLD;
        call!(MPI_Comm_dup(comm, &mut comm)).map(|()| comm)?
    };
    STARTER.get_or_init(|| (std::process::id(), Handle(comm)));
    register();
    Ok(())
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn register() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn handler(status: c_int, _: *mut c_void) {
        finalize(status != 0).ok();
    }
    // SAFETY: the handler is a plain function of this program, and does not unwind.
    unsafe { on_exit(handler, null_mut()) };
}

/// Other C libraries do not tell a handler the exit status.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn register() {
    extern "C" fn handler() {
        finalize(false).ok();
    }
    // SAFETY: the handler is a plain function of this program, and does not unwind.
    unsafe { libc::atexit(handler) };
}

/// Returning without finalizing makes the launcher end the whole job.
fn finalize(is_failing: bool) -> Result<()> {
    let Some((_, comm)) = STARTER.get().filter(|it| it.0 == std::process::id()) else {
        return Ok(());
    };
    drop(running()?);
    // SAFETY: MPI is running, and a barrier has no buffer.
    let mut barrier = unsafe {
        let mut barrier = ffi::RSMPI_REQUEST_NULL;
        call!(MPI_Ibarrier(comm.0, &mut barrier)).map(|()| barrier)?
    };
    let (started, mut backoff) = (Instant::now(), Backoff::default());
    while !has_finished(&mut barrier)? {
        if (is_failing || IS_ABANDONED.load(Relaxed)) && started.elapsed() > WAIT_AFTER_FAILURE {
            return Ok(());
        }
        backoff.pause(false);
    }
    // SAFETY: we started MPI, and every later call of ours checks that it still runs.
    unsafe { call!(MPI_Finalize()) }
}
