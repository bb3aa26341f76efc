//! How a rank's memory budget is shared among its workers.

use shardkeep_cuda::LANE_BYTES;

use crate::team::Team;

/// Workers beyond the cores, so that the store has requests queued while the cores are busy.
const WAITING_WORKERS: usize = 5;

/// The same for loads. A store may answer many reads at once, and then idles while they are decoded.
const WAITING_READERS: usize = 18;

impl Team<'_> {
    /// The memory budget.
    pub fn memory(&self) -> usize {
        self.options.memory
    }

    /// The bytes that a worker moves at once.
    pub fn batch_bytes(&self) -> usize {
        (1 << (self.options.memory / 64).ilog2()).min(4 << 20)
    }

    /// The workers for jobs that wait for a store. Half of the memory budget is theirs.
    pub fn workers(&self) -> usize {
        let each = 3 * self.batch_bytes() + (2 << 20);
        self.cores.saturating_add(WAITING_WORKERS).min(self.options.memory / 2 / each)
    }

    /// The workers for uploads in parts of `part` bytes, which each also hold `batches` batches.
    pub fn uploaders(&self, part: usize, batches: usize) -> usize {
        // Rank 0 of a folder that is not shared has the others' uploads too.
        let memory = self.options.memory / if self.courier.is_some() { 3 } else { 2 };
        let each = part + batches * self.batch_bytes();
        self.cores.saturating_add(WAITING_READERS).min(memory / each).max(1)
    }

    /// The workers for a load, which need one buffer each, and another to reach a GPU.
    pub(super) fn readers(&self, has_device: bool) -> usize {
        let each = self.batch_bytes() + (1 << 20) + usize::from(has_device) * LANE_BYTES;
        self.cores.saturating_add(WAITING_READERS).min(self.options.memory / 8 * 3 / each)
    }
}
