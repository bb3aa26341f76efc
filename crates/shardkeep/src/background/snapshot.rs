//! A rank's state, frozen so that the caller may go on.

use std::collections::{HashMap, HashSet};

use shardkeep_format::{DType, checksum};
use shardkeep_layout::Region;

use super::arena::Arena;
use crate::Result;
use crate::engine::{Block, Owned, pack};
use crate::error::ensure;
use crate::report::some_of;
use crate::state::{Data, Declared, DeclaredAttribute, Local, Owner};

const ALIGNMENT: usize = 64;

/// Boxes lie one after another in the arena, each dense. Tied leaves share theirs.
pub(super) struct Snapshot {
    schema: Vec<Declared>,
    attributes: Vec<DeclaredAttribute>,
    leaves: Vec<Frozen>,
    deferred: Vec<Deferred>,
    /// What each of them held when the save began.
    samples: Vec<u128>,
    pub(super) arena: Arena,
}

/// A box that is still to be copied.
struct Deferred {
    leaf: usize,
    /// Its place in the arena.
    start: usize,
    source: Owned,
}

/// A hash of a few places in each. Outside Rust, nothing but this notices a write to a deferred tensor.
fn samples<'a>(blocks: impl Iterator<Item = Block<'a>>) -> Result<Vec<u128>> {
    let lines = Vec::from_iter(blocks.flat_map(|block| block.sample()));
    let mut bytes = vec![0; lines.iter().map(Block::byte_len).sum()];
    pack(lines.iter(), &mut bytes)?;
    let mut rest = &bytes[..];
    Ok(lines
        .chunks(2)
        .filter_map(|pair| rest.split_off(..2 * pair[0].byte_len()))
        .map(checksum)
        .collect())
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
        mut arena: Arena,
        cores: usize,
    ) -> Result<Self> {
        let (mut end, mut now, mut deferred) = (0, Vec::new(), Vec::new());
        let mut leaves = Vec::with_capacity(local.data.len());
        let tied =
            HashSet::<_>::from_iter(local.schema.iter().filter_map(|it| it.marks.tie.as_ref()));
        let (mut firsts, mut device) = (HashMap::new(), None);
        for ((data, owner), leaf) in local.data.into_iter().zip(owners).zip(&local.schema) {
            if let Some(boxes) = leaf.marks.tie.as_ref().and_then(|first| firsts.get(first)) {
                leaves.push(Frozen::Boxes(Vec::clone(boxes)));
                continue;
            }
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
                device = device.or(block.device());
                end += block.byte_len().next_multiple_of(ALIGNMENT);
                boxes.push((start, block.dtype(), block.region().clone()));
                match owner {
                    Some(owner) => {
                        // SAFETY: a buffer has an owner only if its memory was borrowed from that owner.
                        let source = unsafe { Owned::new(block, owner.share()) };
                        deferred.push(Deferred { leaf: leaves.len(), start, source })
                    }
                    None => now.push((start, block)),
                }
            }
            if tied.contains(&leaf.path) {
                firsts.insert(&leaf.path, boxes.clone());
            }
            leaves.push(Frozen::Boxes(boxes));
        }
        arena.reserve(end, device)?;
        arena.fill(now.iter().map(|(start, block)| (*start, block)), cores, false)?;
        let samples = samples(deferred.iter().map(|it| it.source.block().clone()))?;
        Ok(Self {
            schema: local.schema,
            attributes: local.attributes,
            leaves,
            deferred,
            samples,
            arena,
        })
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
        let changed = changed.map(|at| &self.schema[deferred[at].leaf].path);
        let changed = some_of(changed, ", ");
        ensure!(
            changed.is_empty(),
            "{changed} changed while the save was copying, so nothing was saved; \
             call `fence` before changing a tensor outside the optimizer's step"
        );
        Ok(())
    }

    /// Hands over the schema and the values, so it can be called only once.
    pub(super) fn local(&mut self) -> Local<'_> {
        let arena = self.arena.bytes();
        let thaw = |leaf: Frozen| match leaf {
            Frozen::Value { encoded, digest } => Data::Value { encoded, digest },
            Frozen::Boxes(boxes) => {
                Data::Blocks(Vec::from_iter(boxes.into_iter().map(|(start, dtype, region)| {
                    let bytes = &arena[start..][..region.len() * dtype.size()];
                    Block::dense(dtype, region, bytes).cold()
                })))
            }
        };
        Local {
            schema: std::mem::take(&mut self.schema),
            attributes: std::mem::take(&mut self.attributes),
            data: self.leaves.drain(..).map(thaw).collect(),
        }
    }
}
