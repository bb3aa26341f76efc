//! What keeps a rank's heartbeats going: any thread of its call that finishes a step of its work.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use shardkeep_comm::Heartbeats;

/// What one phase's workers share with the thread that waits for them.
#[derive(Default)]
pub(super) struct WorkerStatus {
    /// Incremented by the workers; heartbeats stop when it stalls.
    pub(super) progress: AtomicU64,
    /// The call has been interrupted, or has lost its ranks.
    pub(super) is_cancelled: AtomicBool,
}

/// What a thread is to its call.
pub(super) enum Role {
    Caller(Heartbeats),
    Worker(Arc<WorkerStatus>),
}

thread_local! {
    static ROLE: RefCell<Option<Role>> = const { RefCell::new(None) };
}

/// This thread has a role until this is dropped, and then its earlier one again.
pub(crate) struct InRole(Option<Role>);

impl InRole {
    pub(super) fn new(role: Role) -> Self {
        Self(ROLE.try_with(|own| own.replace(Some(role))).ok().flatten())
    }

    pub(crate) fn caller(heartbeats: Heartbeats) -> Self {
        Self::new(Role::Caller(heartbeats))
    }
}

impl Drop for InRole {
    fn drop(&mut self) {
        ROLE.try_with(|own| own.replace(self.0.take())).ok();
    }
}

/// Says that a long piece of work is advancing, so that the other ranks go on waiting for this one.
pub(crate) fn note_progress() {
    let note = |role: &RefCell<_>| match &mut *role.borrow_mut() {
        Some(Role::Caller(heartbeats)) => heartbeats.send(),
        Some(Role::Worker(status)) => drop(status.progress.fetch_add(1, Relaxed)),
        None => {}
    };
    ROLE.try_with(note).ok();
}

/// Called during a wait for a store. That has its own deadline, so the other ranks wait for its
/// error, which says more than this rank's silence. Returns whether to stop waiting.
pub(crate) fn wait_for_store() -> bool {
    note_progress();
    let as_worker = |role: &RefCell<_>| matches!(&*role.borrow(), Some(Role::Worker(status)) if status.is_cancelled.load(Relaxed));
    ROLE.try_with(as_worker) == Ok(true) || shardkeep_comm::is_interrupted()
}
