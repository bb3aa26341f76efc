//! The handle that rank code holds.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use crate::hub::Hub;
use crate::threads::Threads;
use crate::{CommError, Link, Result, Transport};

/// One rank's end of a group.
pub struct Communicator {
    rank: usize,
    size: usize,
    allows_threads: bool,
    link: Mutex<Link>,
}

impl Communicator {
    /// Rank `rank` of `size` on `transport`.
    pub fn new(rank: usize, size: usize, transport: Box<dyn Transport>) -> Self {
        Self::on(Link::new(rank, size, Arc::new(Mutex::new(Hub::new(transport))), 0))
    }

    pub(crate) fn on(link: Link) -> Self {
        Self {
            rank: link.rank(),
            size: link.size(),
            allows_threads: link.allows_threads(),
            link: Mutex::new(link),
        }
    }

    /// The ends of a group in this process, in the order of their ranks.
    pub fn threads(size: usize) -> Vec<Self> {
        let end = |(rank, transport)| Self::new(rank, size, Box::new(transport));
        Threads::group(size).enumerate().map(end).collect()
    }

    /// All ranks of the MPI job. Starts MPI unless the program has, and then ends it at exit.
    #[cfg(feature = "mpi")]
    pub fn mpi() -> Result<Self> {
        crate::mpi::world()
    }

    /// The ranks of an MPI communicator, on a private copy of it.
    #[cfg(feature = "mpi")]
    pub fn adopt(communicator: &impl mpi::traits::Communicator) -> Result<Self> {
        crate::mpi::duplicate(communicator.as_raw())
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Whether it may be used on a background thread.
    pub fn allows_threads(&self) -> bool {
        self.allows_threads
    }

    /// As [`Link::fork`].
    pub fn fork(&self, label: &str) -> Self {
        self.link.lock().fork(label)
    }

    /// Breaks the channel on every rank, for a reason of this rank's.
    pub fn abort(&self, reason: String) -> CommError {
        self.link.lock().abort(format!("rank {}: {reason}", self.rank))
    }

    /// Takes the link for one call, in which a rank that is silent for `timeout` has failed.
    pub fn lock(&self, timeout: Duration) -> Result<MutexGuard<'_, Link>> {
        let mut link = self.link.lock();
        link.begin(timeout)?;
        Ok(link)
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank, self.size)
    }
}
