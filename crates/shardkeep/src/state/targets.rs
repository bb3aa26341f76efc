//! A state as something to fill.

use std::time::Duration;

use shardkeep_format::DType;
use shardkeep_layout::Piece;

use super::value::{Access, Writable};
use super::{Buffer, Entry, Marks, Role, State};
use crate::engine::BlockMut;
use crate::error::ensure;
use crate::{Error, KeyPath, Layout, Result};

const READ_ONLY: &str = "it was added by a shared reference, so it cannot be filled; pass `&mut`";

pub(crate) enum Target<'a> {
    Tensor(TensorTarget<'a>),
    Value(ValueTarget<'a>),
}

pub(crate) struct TensorTarget<'a> {
    pub(crate) dtype: DType,
    pub(crate) shape: &'a [usize],
    pub(crate) layout: &'a Layout,
    pub(crate) blocks: Vec<BlockMut<'a>>,
    pub(crate) padding: Vec<BlockMut<'a>>,
}

pub(crate) struct ValueTarget<'a> {
    pub(crate) slot: &'a mut dyn Writable,
    pub(crate) role: &'a Role,
}

impl State<'_> {
    /// The leaves whose paths pass `wanted`.
    pub(crate) fn targets(
        &mut self,
        rank: usize,
        world_size: usize,
        timeout: Duration,
        wanted: impl Fn(&KeyPath) -> bool,
    ) -> Result<Vec<(&KeyPath, &Marks, Target<'_>)>> {
        self.check()?;
        self.wait_for_streams(timeout)?;
        let entries = self.entries.iter_mut().filter(|entry| wanted(&entry.0));
        let targets = entries.map(|(path, entry, marks)| match entry.target(rank, world_size) {
            Ok(target) => Ok((&*path, &*marks, target)),
            Err(error) => Err(error.about(path)),
        });
        targets.collect()
    }
}

impl Entry<'_> {
    fn target(&mut self, rank: usize, world_size: usize) -> Result<Target<'_>> {
        match self {
            Self::Value(value, role) => match &mut value.0 {
                Access::Mutable(slot) => Ok(Target::Value(ValueTarget { slot: *slot, role })),
                Access::Slot(slot) => Ok(Target::Value(ValueTarget { slot, role })),
                Access::Shared(_) => Err(Error::invalid(READ_ONLY)),
            },
            Self::Tensor(entry) => {
                let (dtype, mut blocks, mut padding) = (entry.buffer.dtype, Vec::new(), Vec::new());
                for placed in entry.placed(rank, world_size) {
                    let (Buffer { memory, .. }, shard, is_distinct) = placed?;
                    ensure!(memory.is_writable || shard.is_empty(), "{READ_ONLY}");
                    ensure!(
                        is_distinct,
                        "its strides give several elements one place, so it cannot be filled"
                    );
                    // SAFETY: the state is borrowed exclusively, and the pieces of a shard with
                    // distinct places never overlap. A flat buffer's members share memory, each in
                    // its part, and of tied leaves only one is filled.
                    let block = |piece: &Piece| unsafe { memory.block_mut(dtype, piece) };
                    blocks.extend(shard.pieces().iter().map(block));
                    padding.extend(shard.padding().iter().map(block));
                }
                Ok(Target::Tensor(TensorTarget {
                    dtype,
                    shape: &entry.shape,
                    layout: &entry.layout,
                    blocks,
                    padding,
                }))
            }
        }
    }
}
