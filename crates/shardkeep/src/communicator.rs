//! The ranks that make a call together.

use std::panic::resume_unwind;

/// One rank's connection to the others. All ranks make the same calls on it, in the same order.
#[derive(Debug)]
pub struct Communicator(pub(crate) shardkeep_comm::Communicator);

impl Communicator {
    /// This process alone.
    pub fn solo() -> Self {
        Self(shardkeep_comm::Communicator::threads(1).remove(0))
    }

    /// Runs `rank` on `size` threads, each as one rank, and returns their results in order.
    ///
    /// # Panics
    /// If a rank panics. The other ranks' calls first fail with an error that names it.
    pub fn threads<T: Send>(size: usize, rank: impl Fn(Self) -> T + Sync) -> Vec<T> {
        let (ends, rank) = (shardkeep_comm::Communicator::threads(size), &rank);
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                ends.into_iter().map(|end| scope.spawn(move || rank(Self(end)))).collect();
            threads
                .into_iter()
                .map(|it| it.join().unwrap_or_else(|panic| resume_unwind(panic)))
                .collect()
        })
    }

    /// All ranks that `mpirun` started. Collective.
    ///
    /// Unless the program has started MPI, this starts it, and dropping the communicator ends it.
    #[cfg(feature = "mpi")]
    pub fn mpi() -> crate::Result<Self> {
        Ok(Self(shardkeep_comm::Communicator::mpi()?))
    }

    /// The ranks of one of the job's own MPI communicators. Collective over those ranks.
    ///
    /// It works on a private copy, so its messages never meet the job's.
    #[cfg(feature = "mpi")]
    pub fn adopt(communicator: &impl mpi::traits::Communicator) -> crate::Result<Self> {
        Ok(Self(shardkeep_comm::Communicator::adopt(communicator)?))
    }

    /// This rank, from 0.
    pub fn rank(&self) -> usize {
        self.0.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.0.size()
    }
}
