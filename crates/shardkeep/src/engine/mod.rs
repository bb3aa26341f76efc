//! Moves boxes of arrays from where they are to where they are wanted, under a memory budget.
//!
//! Bytes are in [`Holdings`] or in a [`Source`]'s files, and are wanted in memory or in new files.

mod block;
mod budget;
mod confirm;
mod copy;
mod crew;
mod fabric;
mod holdings;
mod mover;
mod pace;
mod plan;
mod pool;
mod read;
mod relay;
mod rows;
mod source;
mod stream;
mod transfer;
mod view;
mod write;

pub use block::BlockMut;
pub(crate) use block::{Block, Memory, Owned};
pub use fabric::Nccl;
pub(crate) use fabric::SharedFabric;
pub(crate) use holdings::Holdings;
pub(crate) use mover::{moving, pack, packed};
pub(crate) use plan::Need;
pub use plan::{batches, files_of, spread_replicas};
pub(crate) use pool::Pools;
pub use read::{Reader, Scratch};
pub use source::{Extent, Source};
pub(crate) use transfer::transfer;
pub(crate) use view::Home;
pub(crate) use write::write;

use crate::Result;

/// A box of an array, and the memory that it is to be copied to.
pub struct Want<'a> {
    /// The array's position in the catalog.
    pub array: usize,
    /// The box and its memory. If its dtype is not the array's, elements are cast.
    pub into: BlockMut<'a>,
}

impl Want<'_> {
    pub(crate) fn reborrow(&mut self) -> Want<'_> {
        Want { array: self.array, into: self.into.reborrow() }
    }
}

/// Where the bytes of new files come from.
pub trait Supply: Sync {
    /// Whether it is best asked for one tile at a time, which then stays in the cache for encoding.
    /// Files and GPUs are asked for a whole batch, while other workers encode.
    fn is_host_memory(&self) -> bool;

    /// Fills `wants` on this thread.
    fn fill(&self, wants: Vec<Want<'_>>, scratch: &mut Scratch) -> Result<()>;
}
