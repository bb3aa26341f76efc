//! A copy of a rank's state, so that the caller may change the state during a save.

use std::collections::{HashMap, HashSet};
use std::mem::take;

use shardkeep_format::{DType, checksum};
use shardkeep_layout::Region;

use super::arena::Arena;
use crate::error::{Result, ensure};
use crate::memory::{Block, OwnedBlock, pack};
use crate::report::some_of;
use crate::state::{Contents, Data, Encoded, Owner};

const ALIGNMENT: usize = 64;

/// Boxes lie one after another in the arena, each dense. Tied leaves share theirs.
pub(super) struct Snapshot {
    /// All but the data.
    described: Contents<'static>,
    leaves: Vec<CopiedLeaf>,
    deferred: Vec<Deferred>,
    /// A sample of each deferred box, taken when the save began.
    samples: Vec<u128>,
    pub(super) arena: Arena,
}

/// A box that is still to be copied.
struct Deferred {
    leaf: usize,
    /// Its place in the arena.
    start: usize,
    source: OwnedBlock,
}

/// A hash of a few places in each. Outside Rust, nothing but this notices a write to a deferred tensor.
fn samples<'a>(blocks: impl Iterator<Item = Block<'a>>) -> Result<Vec<u128>> {
    let lines = Vec::from_iter(blocks.flat_map(|block| block.sample()));
    let mut bytes = vec![0; lines.iter().map(Block::byte_len).sum()];
    pack(lines.iter(), &mut bytes)?;
    let mut rest = &bytes[..];
    let pairs = lines.chunks(2).filter_map(|pair| rest.split_off(..2 * pair[0].byte_len()));
    Ok(pairs.map(checksum).collect())
}

enum CopiedLeaf {
    Boxes(Vec<(usize, DType, Region)>),
    Value(Encoded),
}

impl Snapshot {
    /// Copies all but the deferred tensors. `owners` runs parallel to the leaves.
    pub(super) fn take(
        Contents { schema, data, metadata, notes }: Contents<'_>,
        owners: Vec<Option<&dyn Owner>>,
        mut arena: Arena,
        cores: usize,
    ) -> Result<Self> {
        let (mut end, mut now, mut deferred) = (0, Vec::new(), Vec::new());
        let mut leaves = Vec::with_capacity(data.len());
        let tied =
            HashSet::<_>::from_iter(schema.leaves.iter().filter_map(|it| it.hints.tie.as_ref()));
        let (mut firsts, mut device) = (HashMap::new(), None);
        for ((data, owner), leaf) in data.into_iter().zip(owners).zip(&schema.leaves) {
            if let Some(boxes) = leaf.hints.tie.as_ref().and_then(|first| firsts.get(first)) {
                leaves.push(CopiedLeaf::Boxes(Vec::clone(boxes)));
                continue;
            }
            let blocks = match data {
                Data::Blocks(blocks) => blocks,
                Data::Value(encoded) => {
                    leaves.push(CopiedLeaf::Value(encoded));
                    continue;
                }
            };
            let mut boxes = Vec::with_capacity(blocks.len());
            for block in blocks {
                let start = end;
                device = device.or(block.device());
                end += block.byte_len().next_multiple_of(ALIGNMENT);
                boxes.push((start, block.dtype(), block.region().clone()));
                match owner {
                    Some(owner) => {
                        // SAFETY: a buffer has an owner only if its memory was borrowed from that owner.
                        let source = unsafe { OwnedBlock::new(block, owner.share()) };
                        deferred.push(Deferred { leaf: leaves.len(), start, source })
                    }
                    None => now.push((start, block)),
                }
            }
            if tied.contains(&leaf.path) {
                firsts.insert(&leaf.path, boxes.clone());
            }
            leaves.push(CopiedLeaf::Boxes(boxes));
        }
        arena.reserve(end, device)?;
        arena.fill(now.iter().map(|(start, block)| (*start, block)), cores, false)?;
        let samples = samples(deferred.iter().map(|it| it.source.block().clone()))?;
        let described = Contents { schema, data: Vec::new(), metadata, notes };
        Ok(Self { described, leaves, deferred, samples, arena })
    }

    /// Copies the deferred tensors, and lets go of them.
    pub(super) fn complete(&mut self, cores: usize) -> Result<()> {
        let deferred = std::mem::take(&mut self.deferred);
        self.arena.fill(deferred.iter().map(|it| (it.start, it.source.block())), cores, true)?;
        // The copy shows a change that was undone, and the source one that came during the copy.
        let of_sources = samples(deferred.iter().map(|it| it.source.block().clone()))?;
        let of_copies = samples(deferred.iter().map(|it| {
            let source = it.source.block();
            let bytes = &self.arena.bytes()[it.start..][..source.byte_len()];
            Block::dense(source.dtype(), source.region().clone(), bytes)
        }))?;
        let changed = (0..deferred.len())
            .filter(|&at| [of_sources[at], of_copies[at]] != [self.samples[at]; 2]);
        let changed = changed.map(|at| &self.described.schema.leaves[deferred[at].leaf].path);
        let changed = some_of(changed, ", ");
        ensure!(
            changed.is_empty(),
            "{changed} changed while the save was copying, so nothing was saved; \
             call `fence` before changing a tensor outside the optimizer's step"
        );
        Ok(())
    }

    /// Hands over the schema and the values, so it can be called only once.
    pub(super) fn contents(&mut self) -> Contents<'_> {
        let arena = self.arena.bytes();
        let data = |leaf: CopiedLeaf| match leaf {
            CopiedLeaf::Value(encoded) => Data::Value(encoded),
            CopiedLeaf::Boxes(boxes) => {
                Data::Blocks(Vec::from_iter(boxes.into_iter().map(|(start, dtype, region)| {
                    let bytes = &arena[start..][..region.len() * dtype.size()];
                    Block::dense(dtype, region, bytes).cold()
                })))
            }
        };
        Contents { data: self.leaves.drain(..).map(data).collect(), ..take(&mut self.described) }
    }
}
