//! Deciding whether there is time to compress.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Instant;

use shardkeep_store::cpu_time;

/// The share of the cores' time that workers may take. A core that is always busy submits the
/// next write late.
const MOST_BUSY: f64 = 0.45;
/// Where copying, hashing and writing alone take more than this share, the store is nearly as fast
/// as memory, and compressing even a part delays it by more than the smaller writes gain.
const MOST_BUSY_UNCOMPRESSED: f64 = 0.25;

/// Watches how long workers compute and how many wait for the store.
pub(super) struct SpareTime {
    started: Instant,
    cores: usize,
    /// CPU time in all, and the part of it that was compression.
    nanos: [AtomicU64; 2],
    writes: AtomicUsize,
}

/// Adds the CPU time that `work` takes on this thread to `nanos`.
fn timed<T>(nanos: &AtomicU64, work: impl FnOnce() -> T) -> T {
    let (before, result) = (cpu_time(), work());
    nanos.fetch_add(cpu_time().saturating_sub(before).as_nanos() as u64, Relaxed);
    result
}

impl SpareTime {
    pub(super) fn new(cores: usize) -> Self {
        let (nanos, writes) = Default::default();
        Self { started: Instant::now(), cores, nanos, writes }
    }

    pub(super) fn working<T>(&self, work: impl FnOnce() -> T) -> T {
        timed(&self.nanos[0], work)
    }

    /// For a part of some `working`.
    pub(super) fn compressing<T>(&self, work: impl FnOnce() -> T) -> T {
        timed(&self.nanos[1], work)
    }

    /// Counts `write` as work, and as waiting for the store.
    pub(super) fn writing<T>(&self, write: impl FnOnce() -> T) -> T {
        self.writes.fetch_add(1, Relaxed);
        let result = self.working(write);
        self.writes.fetch_sub(1, Relaxed);
        result
    }

    /// Whether the store has a write queued behind the one in progress, and the cores have idled.
    /// A queue alone proves nothing: its writes may be done, and their threads waiting for a core.
    pub(super) fn can_compress(&self) -> bool {
        let available = self.started.elapsed().as_nanos() as f64 * self.cores as f64;
        let [all, compression] =
            self.nanos.each_ref().map(|nanos| nanos.load(Relaxed) as f64 / available);
        self.writes.load(Relaxed) >= 2
            && all < MOST_BUSY
            && all - compression < MOST_BUSY_UNCOMPRESSED
    }
}
