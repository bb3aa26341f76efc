//! The ranks that make a call together.

use std::panic::resume_unwind;

use shardkeep_comm::Channel;
#[cfg(any(feature = "cuda", feature = "mpi"))]
use shardkeep_core::Result;

/// One rank's connection to the others. All ranks make the same calls on it, in the same order.
///
/// Dropping it waits for its background save, unless a [`Checkpointer`](crate::Checkpointer) still uses it.
// It is not `Clone`, because calls from two threads would come in no fixed order.
pub struct Communicator(pub(crate) shardkeep_core::Communicator);

impl Communicator {
    /// This process alone.
    pub fn solo() -> Self {
        Self(shardkeep_core::Communicator::solo())
    }

    /// Runs `rank` on `size` threads, each as one rank, and returns their results in order.
    ///
    /// # Panics
    /// If a rank panics. The other ranks' calls first fail with an error that names it.
    pub fn threads<T: Send>(size: usize, rank: impl Fn(Self) -> T + Sync) -> Vec<T> {
        let (ends, rank) = (Channel::threads(size), &rank);
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                ends.into_iter().map(|end| scope.spawn(move || rank(Self::on(end)))).collect();
            threads
                .into_iter()
                .map(|it| it.join().unwrap_or_else(|panic| resume_unwind(panic)))
                .collect()
        })
    }

    /// All ranks that `mpirun` started. Collective.
    ///
    /// Unless the program has started MPI, this starts it, and ends it when the process exits. A
    /// rank that exits with a failure then waits only briefly for the others, so the job ends.
    #[cfg(feature = "mpi")]
    pub fn mpi() -> Result<Self> {
        Ok(Self::on(Channel::mpi()?))
    }

    /// The ranks of one of the job's own MPI communicators. Collective over those ranks.
    ///
    /// It works on a private copy, so its messages never meet the job's. The copy lasts as long as
    /// MPI does, so adopt once and keep the result.
    #[cfg(feature = "mpi")]
    pub fn adopt(communicator: &impl mpi::traits::Communicator) -> Result<Self> {
        Ok(Self::on(Channel::adopt(communicator)?))
    }

    /// Adds NCCL, with this rank on the GPU of that number. Collective.
    ///
    /// Gathers, scatters and redistributions then move device memory from GPU to GPU. Each rank needs
    /// a GPU of its own. The ranks still agree, and watch each other, as they did before.
    ///
    /// If NCCL is missing, or ranks share a GPU, the communicator stays usable without it.
    #[cfg(feature = "cuda")]
    pub fn start_nccl(&self, gpu: usize) -> Result<()> {
        self.0.start_nccl(&Default::default(), gpu)
    }

    /// This rank, from 0.
    pub fn rank(&self) -> usize {
        self.0.channel.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.channel.size()
    }

    fn on(channel: Channel) -> Self {
        Self(shardkeep_core::Communicator::new(channel))
    }
}

impl std::fmt::Debug for Communicator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.channel.fmt(f)
    }
}
