//! The ranks that make a call together.

use std::panic::resume_unwind;
use std::sync::Arc;

use crate::background::Background;
use crate::engine::SharedFabric;

/// One rank's connection to the others. All ranks make the same calls on it, in the same order.
///
/// Dropping it waits for its background save, unless a [`Checkpointer`](crate::Checkpointer) still uses it.
pub struct Communicator {
    pub(crate) background: Arc<Background>,
    pub(crate) channel: Arc<shardkeep_comm::Communicator>,
    pub(crate) fabric: Arc<SharedFabric>,
}

impl Communicator {
    /// This process alone.
    pub fn solo() -> Self {
        Self::on(shardkeep_comm::Communicator::threads(1).remove(0))
    }

    /// Runs `rank` on `size` threads, each as one rank, and returns their results in order.
    ///
    /// # Panics
    /// If a rank panics. The other ranks' calls first fail with an error that names it.
    pub fn threads<T: Send>(size: usize, rank: impl Fn(Self) -> T + Sync) -> Vec<T> {
        let (ends, rank) = (shardkeep_comm::Communicator::threads(size), &rank);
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
    pub fn mpi() -> crate::Result<Self> {
        Ok(Self::on(shardkeep_comm::Communicator::mpi()?))
    }

    /// The ranks of one of the job's own MPI communicators. Collective over those ranks.
    ///
    /// It works on a private copy, so its messages never meet the job's. The copy lasts as long as
    /// MPI does, so adopt once and keep the result.
    #[cfg(feature = "mpi")]
    pub fn adopt(communicator: &impl mpi::traits::Communicator) -> crate::Result<Self> {
        Ok(Self::on(shardkeep_comm::Communicator::adopt(communicator)?))
    }

    /// Adds NCCL, with this rank on the GPU of that number. Collective.
    ///
    /// Gathers, scatters and redistributions then move device memory from GPU to GPU. Each rank needs
    /// a GPU of its own. The ranks still agree, and watch each other, as they did before.
    ///
    /// If NCCL is missing, or ranks share a GPU, the communicator stays usable without it.
    #[cfg(feature = "cuda")]
    pub fn start_nccl(&self, gpu: usize) -> crate::Result<()> {
        crate::Options::new().start_nccl(self, gpu)
    }

    /// This rank, from 0.
    pub fn rank(&self) -> usize {
        self.channel.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.channel.size()
    }

    #[doc(hidden)]
    pub fn channel(&self) -> &shardkeep_comm::Communicator {
        &self.channel
    }

    #[doc(hidden)]
    pub fn on(channel: shardkeep_comm::Communicator) -> Self {
        Self {
            background: Arc::new(Background::new(channel.fork("background"))),
            channel: Arc::new(channel),
            fabric: Arc::default(),
        }
    }

    /// Not `Clone`, because calls from two threads would come in no fixed order.
    pub(crate) fn share(&self) -> Self {
        let Self { background, channel, fabric } = self;
        Self { background: background.clone(), channel: channel.clone(), fabric: fabric.clone() }
    }
}

impl std::fmt::Debug for Communicator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.channel.fmt(f)
    }
}

#[cfg(feature = "cuda")]
impl crate::Options {
    /// [`Communicator::start_nccl`] with these settings.
    pub fn start_nccl(&self, comm: &Communicator, gpu: usize) -> crate::Result<()> {
        let mut team = crate::team::Team::open(comm, self, "a start of NCCL")?;
        let gpu = team.vote(shardkeep_cuda::Gpu::open(gpu).map_err(Into::into))?;
        comm.fabric.require(&mut team, gpu)
    }
}
