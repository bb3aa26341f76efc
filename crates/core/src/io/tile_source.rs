//! Where the bytes of new files come from: a rank's memory, or other files.

use super::read::{Reader, Scratch};
use crate::error::Result;
use crate::memory::{Holdings, Want};

pub trait TileSource: Sync {
    /// Whether it is best asked for one tile at a time, which then stays in the cache for encoding.
    /// Files and GPUs are asked for a whole batch, while other workers encode.
    fn is_host_memory(&self) -> bool;

    /// Fills `wants` on this thread.
    fn fill(&self, wants: Vec<Want<'_>>, scratch: &mut Scratch) -> Result<()>;
}

impl TileSource for Holdings<'_> {
    fn is_host_memory(&self) -> bool {
        self.device.is_none()
    }

    fn fill(&self, wants: Vec<Want<'_>>, _: &mut Scratch) -> Result<()> {
        self.copy_to(wants)
    }
}

impl TileSource for Reader<'_> {
    fn is_host_memory(&self) -> bool {
        false
    }

    fn fill(&self, wants: Vec<Want<'_>>, scratch: &mut Scratch) -> Result<()> {
        Reader::fill(self, wants, scratch)
    }
}
