//! Whether the copies of each leaf are equal, in one message of a fixed size per leaf.
//!
//! Of a box's k holders, the first contributes its hash times 1 - k, and the others their hashes.
//! The sum over all ranks is zero exactly when the hashes agree.

use std::collections::HashMap;

use parking_lot::Mutex;
use shardkeep_format::checksum;
use shardkeep_layout::Region;

use super::merge::{Merged, Shape};
use crate::Result;
use crate::engine::{Block, batches, packed};
use crate::state::Data;
use crate::team::Team;

/// Declared replicas in larger boxes than this are sampled.
const MAX_FULL_BYTES: usize = 256 << 10;
const SAMPLES: usize = 64;
const SAMPLE_BYTES: usize = 512;
const SLAB_BYTES: usize = 256 << 10;

/// A box to hash, with its leaf and its holder's weight.
struct Probe<'a> {
    leaf: usize,
    weight: u128,
    block: Block<'a>,
}

fn weight(copy: usize, copies: usize) -> u128 {
    if copy == 0 { 1u128.wrapping_sub(copies as u128) } else { 1 }
}

/// For each leaf, whether its copies differ. Collective.
pub(super) fn differing(
    team: &mut Team<'_>,
    leaves: &[Merged<'_>],
    data: &[Option<&Data<'_>>],
) -> Result<Vec<bool>> {
    let (rank, fully) = (team.rank(), team.options.shared.compare_fully);
    let (mut sums, mut replicas) = (vec![0u128; leaves.len()], Vec::new());
    for (position, (leaf, data)) in leaves.iter().zip(data).enumerate() {
        match (&leaf.shape, data) {
            (Shape::Value { is_per_rank: false }, Some(Data::Value { digest, .. })) => {
                sums[position] = digest
                    .wrapping_mul(weight(usize::from(leaf.ranks[0] != rank), leaf.ranks.len()));
            }
            (
                Shape::Tensor { shape, distribution, is_declared, .. },
                Some(Data::Blocks(blocks)),
            ) => {
                let held =
                    distribution.held(shape, rank).into_iter().filter(|held| held.copies > 1);
                let weights: HashMap<_, _> =
                    held.map(|it| (it.region, weight(it.copy, it.copies))).collect();
                let weighted = |block| {
                    Some((
                        position,
                        *weights.get(Block::region(block))?,
                        block,
                        fully || !is_declared,
                    ))
                };
                replicas.extend(blocks.iter().filter_map(weighted));
            }
            (Shape::Copies { has_diverged: true, .. }, Some(_)) => sums[position] = 1,
            _ => {}
        }
    }
    let probes = replicas.into_iter().flat_map(|(leaf, weight, block, fully)| {
        regions_to_hash(block, fully).map(move |region| Probe {
            leaf,
            weight,
            block: block.narrow(region),
        })
    });
    let jobs = batches(probes, team.batch_bytes(), |probe| probe.block.byte_len());
    let sums = Mutex::new(sums);
    let hashed = team.work(team.cores, 0, jobs, |scratch, probes| {
        let blocks = Vec::from_iter(probes.iter().map(|probe| probe.block.clone()));
        for (Probe { leaf, weight, block }, bytes) in
            probes.into_iter().zip(packed(&blocks, scratch)?)
        {
            // Mixed with the place, so that two tiles cannot trade their contents unnoticed.
            let place = checksum(bytemuck::cast_slice(block.region().offset())) | 1;
            let hash = checksum(bytes).wrapping_mul(place);
            let sum = &mut sums.lock()[leaf];
            *sum = sum.wrapping_add(hash.wrapping_mul(weight));
        }
        Ok(0)
    });
    let add = |left: Vec<u128>, right: Vec<u128>| {
        left.into_iter().zip(right).map(|(a, b)| a.wrapping_add(b)).collect()
    };
    team.reduce(hashed.map(|()| sums.into_inner()), add, |sums| {
        Ok(sums?.iter().map(|&sum| sum != 0).collect())
    })
}

/// Slabs that cover the block, or a sample of small ones from its first to its last.
fn regions_to_hash(block: &Block<'_>, fully: bool) -> impl Iterator<Item = Region> + use<> {
    match fully || block.byte_len() <= MAX_FULL_BYTES {
        true => block.slabs(SLAB_BYTES, usize::MAX),
        false => block.slabs(SAMPLE_BYTES, SAMPLES),
    }
}
