//! A rank's state, frozen so that the caller may go on.

use parking_lot::Mutex;
use shardkeep_format::DType;
use shardkeep_layout::{Region, slab_shape};
use shardkeep_store::AlignedBuffer;

use crate::engine::{Block, BlockMut, Pinned};
use crate::state::{Data, Declared, Local, Owner};
use crate::{Error, Result};

/// The unit of work for a copying thread.
const SLAB_BYTES: usize = 4 << 20;
/// More threads than this would only contend for the memory bus.
const MOST_COPIERS: usize = 8;
const ALIGNMENT: usize = 64;

/// Boxes lie one after another in the arena, each dense.
pub(super) struct Snapshot {
    schema: Vec<Declared>,
    leaves: Vec<Frozen>,
    /// Boxes that are still to be copied, with their places in the arena.
    deferred: Vec<(usize, Pinned)>,
    pub(super) arena: AlignedBuffer,
}

enum Frozen {
    Boxes(Vec<(usize, DType, Region)>),
    Value { encoded: Vec<u8>, digest: u128 },
}

impl Snapshot {
    /// Copies all but the deferred tensors. `owners` runs parallel to the leaves.
    pub(super) fn take(
        local: Local<'_>,
        owners: Vec<Option<&dyn Owner>>,
        mut arena: AlignedBuffer,
        cores: usize,
    ) -> Result<Self> {
        let (mut end, mut now, mut deferred) = (0, Vec::new(), Vec::new());
        let mut leaves = Vec::with_capacity(local.data.len());
        for (data, owner) in local.data.into_iter().zip(owners) {
            let blocks = match data {
                Data::Blocks(blocks) => blocks,
                Data::Value { encoded, digest } => {
                    leaves.push(Frozen::Value { encoded, digest });
                    continue;
                }
            };
            let mut boxes = Vec::with_capacity(blocks.len());
            for block in blocks {
                let start = end;
                end += block.byte_len().next_multiple_of(ALIGNMENT);
                boxes.push((start, block.dtype(), block.region().clone()));
                match owner {
                    Some(owner) => {
                        // SAFETY: a buffer has an owner only if its memory was borrowed from that owner.
                        deferred.push((start, unsafe { Pinned::new(block, owner.share()) }))
                    }
                    None => now.push((start, block)),
                }
            }
            leaves.push(Frozen::Boxes(boxes));
        }
        if arena.bytes().len() < end {
            drop(arena);
            arena = AlignedBuffer::zeroed(end).map_err(Error::out_of_memory)?;
        }
        copy(now.iter().map(|(start, block)| (*start, block)), arena.bytes_mut(), cores);
        Ok(Self { schema: local.schema, leaves, deferred, arena })
    }

    /// Copies the deferred tensors, and lets go of them.
    pub(super) fn complete(&mut self, cores: usize) {
        let deferred = std::mem::take(&mut self.deferred);
        copy(
            deferred.iter().map(|(start, pinned)| (*start, pinned.block())),
            self.arena.bytes_mut(),
            cores,
        );
    }

    /// Hands over the schema and the values, so it can be called only once.
    pub(super) fn local(&mut self) -> Local<'_> {
        let arena = self.arena.bytes();
        let thaw = |leaf: Frozen| match leaf {
            Frozen::Value { encoded, digest } => Data::Value { encoded, digest },
            Frozen::Boxes(boxes) => {
                Data::Blocks(Vec::from_iter(boxes.into_iter().map(|(start, dtype, region)| {
                    let bytes = &arena[start..][..region.len() * dtype.size()];
                    Block::dense(dtype, region, bytes)
                })))
            }
        };
        Local {
            schema: std::mem::take(&mut self.schema),
            data: self.leaves.drain(..).map(thaw).collect(),
        }
    }
}

/// Copies blocks to their places, which ascend, on this thread and some helpers.
fn copy<'a, 'b: 'a>(
    blocks: impl Iterator<Item = (usize, &'a Block<'b>)> + Clone + Send,
    mut arena: &mut [u8],
    cores: usize,
) {
    let total: usize = blocks.clone().map(|it| it.1.byte_len()).sum();
    let mut passed = 0;
    let slabs = Mutex::new(blocks.flat_map(|(start, block)| {
        let (skipped, len) = (start - passed, block.byte_len());
        let place =
            &mut arena.split_off_mut(..skipped + len).expect("the arena fits the state")[skipped..];
        passed = start + len;
        let slab = slab_shape(block.region().shape(), SLAB_BYTES / block.dtype().size());
        BlockMut::dense(block.dtype(), block.region().clone(), place)
            .into_tiles(&slab)
            .map(move |into| (into, block))
    }));
    let copier = || {
        std::iter::from_fn(|| slabs.lock().next())
            .for_each(|(mut into, block)| into.copy_from(block))
    };
    std::thread::scope(|scope| {
        for _ in 1..cores.min(MOST_COPIERS).min(total / SLAB_BYTES) {
            // A helper that cannot be started leaves its share to this thread.
            std::thread::Builder::new().spawn_scoped(scope, copier).ok();
        }
        copier();
    });
}
