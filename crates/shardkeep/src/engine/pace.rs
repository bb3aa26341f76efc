//! Deciding whether there is time to compress.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// The share of the cores' time that workers may take. A core that is always busy is late to hand
/// the store its next write.
const MOST_BUSY: f64 = 0.45;

/// Watches how long workers compute and how many wait for the store.
pub(super) struct Pace {
    started: Instant,
    cores: usize,
    cpu_nanos: AtomicU64,
    writes: AtomicUsize,
}

impl Pace {
    pub(super) fn new(cores: usize) -> Self {
        Self {
            started: Instant::now(),
            cores,
            cpu_nanos: AtomicU64::new(0),
            writes: AtomicUsize::new(0),
        }
    }

    /// Counts the CPU time that `work` takes on this thread.
    pub(super) fn working<T>(&self, work: impl FnOnce() -> T) -> T {
        let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let (before, result) = (used(), work());
        self.cpu_nanos.fetch_add(used().saturating_sub(before).as_nanos() as u64, Relaxed);
        result
    }

    /// Counts `write` as waiting for the store.
    pub(super) fn writing<T>(&self, write: impl FnOnce() -> T) -> T {
        self.writes.fetch_add(1, Relaxed);
        let result = write();
        self.writes.fetch_sub(1, Relaxed);
        result
    }

    /// Whether the store has a write queued behind the one in progress, and the cores have idled.
    /// A queue alone proves nothing: its writes may be done, and their threads waiting for a core.
    pub(super) fn has_slack(&self) -> bool {
        let available = self.started.elapsed().as_nanos() as f64 * self.cores as f64;
        self.writes.load(Relaxed) >= 2
            && (self.cpu_nanos.load(Relaxed) as f64) < MOST_BUSY * available
    }
}
