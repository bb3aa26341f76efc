//! Whether the copies of each leaf are equal, in one message of a fixed size per leaf.
//!
//! Of a box's k holders, the first contributes its hash times 1 - k, and the others their hashes.
//! The sum over all ranks is zero exactly when the hashes agree.

use std::collections::HashMap;

use parking_lot::Mutex;
use shardkeep_format::checksum;
use shardkeep_layout::Region;

use crate::call::Call;
use crate::error::Result;
use crate::memory::{Block, packed};
use crate::plan::{HeldBoxes, MergedForm, SavePlan, batches};
use crate::state::Data;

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
pub(super) fn differing_leaves(
    call: &mut Call<'_>,
    plan: &SavePlan,
    data: &[Data<'_>],
) -> Result<Vec<bool>> {
    let (rank, fully) = (call.rank(), call.settings.compare_fully);
    let (mut sums, mut replicas) = (vec![0u128; plan.leaves.len()], Vec::new());
    let mut boxes = HeldBoxes::new(rank);
    for (position, (leaf, own)) in plan.leaves.iter().zip(&plan.own).enumerate() {
        match (&leaf.form, own.map(|at| &data[at])) {
            (MergedForm::Value { is_per_rank: false }, Some(Data::Value((_, digest)))) => {
                sums[position] = digest
                    .wrapping_mul(weight(usize::from(leaf.ranks[0] != rank), leaf.ranks.len()));
            }
            (
                MergedForm::Tensor { shape, distribution, is_declared, .. },
                Some(Data::Blocks(blocks)),
            ) => {
                let held = boxes.of(distribution, shape).iter().filter(|held| held.copies > 1);
                let weights: HashMap<_, _> =
                    held.map(|it| (it.region.clone(), weight(it.copy, it.copies))).collect();
                let fully = fully || !is_declared;
                let weighted = |it| Some((position, *weights.get(Block::region(it))?, it, fully));
                replicas.extend(blocks.iter().filter_map(weighted));
            }
            (MergedForm::Copies { has_diverged: true, .. }, Some(_)) => sums[position] = 1,
            _ => {}
        }
    }
    let probes = replicas.into_iter().flat_map(|(leaf, weight, block, fully)| {
        regions_to_hash(block, fully).map(move |it| Probe { leaf, weight, block: block.narrow(it) })
    });
    let jobs = batches(probes, call.budget.batch_bytes(), |probe| probe.block.byte_len());
    let sums = Mutex::new(sums);
    let hashed = call.work(call.budget.cores, 0, jobs, |scratch, probes| {
        let blocks = Vec::from_iter(probes.iter().map(|probe| probe.block.clone()));
        for (Probe { leaf, weight, block }, bytes) in
            probes.into_iter().zip(packed(&blocks, scratch)?)
        {
            // Mixed with the offset, so that swapping two tiles' contents changes the sum.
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
    call.ranks.reduce(hashed.map(|()| sums.into_inner()), add, |sums| {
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
