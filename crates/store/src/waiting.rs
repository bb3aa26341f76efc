//! Letting the program act while a thread waits for a store: to send heartbeats, and to give up.

use std::cell::OnceCell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

/// How often a waiting thread calls the hook.
pub(crate) const TICK: Duration = Duration::from_millis(100);

static HOOK: OnceLock<fn() -> bool> = OnceLock::new();

thread_local! {
    /// On a thread that works for another: whether that one has been cancelled.
    static INHERITED: OnceCell<Arc<AtomicBool>> = const { OnceCell::new() };
}

/// Sets the callback for threads in a wait that has a deadline. It returns whether the thread's
/// work has been cancelled. Only the first counts.
pub fn while_waiting(hook: fn() -> bool) {
    HOOK.get_or_init(|| hook);
}

/// Calls the hook, and returns whether to give up.
pub(crate) fn is_cancelled() -> bool {
    let inherited = INHERITED.try_with(|flag| flag.get().is_some_and(|it| it.load(Relaxed)));
    HOOK.get().is_some_and(|hook| hook()) || inherited == Ok(true)
}

/// Makes this thread give up its waits once `flag` is set.
pub(crate) fn inherit(flag: Arc<AtomicBool>) {
    INHERITED.with(|own| own.set(flag).ok());
}
