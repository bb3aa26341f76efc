//! Giving merged leaves their arrays, and finding this rank's bytes of each.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use shardkeep_format::{
    Array, Catalog, Content, DType, Leaf, Owners, PerRank, Reason, Stack, Value,
};
use shardkeep_layout::{Distribution, Mesh, Region, Rule};

use super::Announced;
use super::merge::{Merged, Shape, line_over};
use crate::engine::{Block, Holdings, spread_replicas};
use crate::state::{Data, RankCopy};
use crate::{KeyPath, Result};

struct Builder<'a> {
    rank: usize,
    catalog: Catalog,
    holdings: Holdings<'a>,
}

pub(super) fn build<'a>(
    rank: usize,
    world_size: usize,
    leaves: &[Merged<'_>],
    data: &[Option<&'a Data<'_>>],
    differs: &[bool],
    mut announced: Vec<(usize, usize, Announced)>,
) -> Result<(Catalog, Holdings<'a>)> {
    let catalog = Catalog::new(main_mesh(leaves, world_size));
    let mut builder = Builder { rank, catalog, holdings: Holdings::default() };
    announced.sort_unstable_by_key(|&(leaf, rank, _)| (leaf, rank));
    let mut announced = announced.chunk_by(|a, b| a.0 == b.0);
    let (mut lines, step) = (HashMap::new(), KeyPath::from("step"));
    for ((leaf, data), &differs) in leaves.iter().zip(data).zip(differs) {
        let (path, framework) = (leaf.path.clone(), leaf.marks.framework);
        let owners = (leaf.ranks.len() < world_size && leaf.marks.copy.is_none()).then(|| {
            let mesh = lines
                .entry(leaf.ranks.as_ptr())
                .or_insert_with(|| line_over(&leaf.ranks, world_size));
            Owners { world_size, mesh: mesh.clone() }
        });
        if let Some(first) = leaf.tie {
            let content = builder.catalog.leaves[first].content.clone();
            builder.catalog.leaves.push(Leaf { path, content, framework, owners });
            continue;
        }
        let blocks = match data {
            Some(Data::Blocks(blocks)) => blocks.clone(),
            Some(Data::Value { encoded, .. }) => {
                vec![Block::dense(DType::U8, Region::whole([encoded.len()]), encoded)]
            }
            None => Vec::new(),
        };
        let mut content = match &leaf.shape {
            Shape::Value { is_per_rank } => builder.value(
                announced.next().unwrap_or_default(),
                *is_per_rank || differs,
                blocks,
            )?,
            Shape::Copies { by_form, .. } => {
                let stack =
                    |((dtype, shape), ranks): (&(DType, shardkeep_layout::Dims), &Vec<usize>)| {
                        builder.stack(*dtype, shape, Region::whole(shape), ranks.clone(), &blocks)
                    };
                let stacks = by_form.iter().map(stack).collect();
                Content::PerRank(builder.per_rank(stacks))
            }
            Shape::Tensor { dtype, shape, distribution, .. } if differs => {
                let tiling = distribution.tiling(shape)?;
                let stacks = tiling.parts().iter().map(|part| {
                    builder.stack(*dtype, shape, part.region.clone(), part.holders.clone(), &blocks)
                });
                let stacks = stacks.collect();
                Content::PerRank(builder.per_rank(stacks))
            }
            Shape::Tensor { dtype, shape, distribution, .. } => Content::Tensor(
                builder.array(Array::new(*dtype, shape, distribution.clone()), blocks),
            ),
        };
        if let (Content::PerRank(per_rank), true) = (&mut content, differs) {
            per_rank.reason = leaf.reason_to_keep();
        }
        builder.catalog.leaves.push(Leaf { path, content, framework, owners });
    }
    let Builder { mut catalog, holdings, .. } = builder;
    catalog.leaves = join_copies(catalog.leaves, leaves);
    catalog.step = catalog.leaves.iter().find_map(|leaf| match &leaf.content {
        Content::Value(value) if leaf.path == step => value.as_u64(),
        _ => None,
    });

    spread_replicas(&mut catalog);
    catalog.check()?;
    Ok((catalog, holdings))
}

/// Makes one per-rank leaf of the copies that a rank holds on behalf of some job's ranks.
fn join_copies(built: Vec<Leaf>, leaves: &[Merged<'_>]) -> Vec<Leaf> {
    let mut joined = Vec::<Leaf>::with_capacity(built.len());
    for (mut leaf, merged) in built.into_iter().zip(leaves) {
        if let (Content::PerRank(saved), Some(RankCopy { rank, world_size, reason })) =
            (&mut leaf.content, merged.marks.copy)
        {
            let keys = leaf.path.keys();
            let parent: KeyPath = keys[..keys.len() - 1].iter().cloned().collect();
            saved.stacks[0].ranks = vec![rank];
            if let Some(Leaf { content: Content::PerRank(all), .. }) =
                joined.last_mut().filter(|last| last.path == parent)
            {
                all.stacks.append(&mut saved.stacks);
                continue;
            }
            (saved.world_size, saved.mesh, saved.reason) =
                (world_size, Mesh::line(world_size), reason);
            leaf.path = parent;
        }
        joined.push(leaf);
    }
    joined
}

fn main_mesh(leaves: &[Merged<'_>], world_size: usize) -> Mesh {
    let meshes = leaves.iter().filter_map(|leaf| match &leaf.shape {
        Shape::Tensor { distribution, is_declared: true, .. } => match &**distribution {
            Distribution::Rule(rule) => Some(&rule.mesh),
            _ => None,
        },
        _ => None,
    });
    Mesh::main(leaves.iter().filter_map(|leaf| leaf.marks.mesh.as_ref()).chain(meshes), world_size)
}

impl<'a> Builder<'a> {
    fn array(&mut self, array: Array, blocks: Vec<Block<'a>>) -> usize {
        let position = self.catalog.push_array(array);
        self.holdings.insert(position, blocks);
        position
    }

    fn value(
        &mut self,
        announced: &[(usize, usize, Announced)],
        is_per_rank: bool,
        blocks: Vec<Block<'a>>,
    ) -> Result<Content> {
        let (mut by_len, mut digests) = (BTreeMap::<usize, Vec<usize>>::new(), Vec::new());
        for (_, rank, announced) in announced {
            match announced {
                Announced::Inline(bytes) => return Ok(Content::Value(Value::decode(bytes)?)),
                Announced::Stored { len, digest } if is_per_rank => {
                    by_len.entry(*len).or_default().push(*rank);
                    digests.push(*digest);
                }
                // Equal maps may be encoded in different orders, so one rank stores all of it.
                Announced::Stored { len, .. } => {
                    let rule = Rule::replicated(line_over(&[*rank], self.catalog.world_size));
                    let array = Array::new(DType::U8, &[*len], Arc::new(Distribution::Rule(rule)));
                    return Ok(Content::LargeValue(self.array(array, blocks)));
                }
            }
        }
        let stack =
            |(len, ranks)| self.stack(DType::U8, &[len], Region::whole([len]), ranks, &blocks);
        let stacks = by_len.into_iter().map(stack).collect();
        let equal_axes = equal_axes(&self.catalog.mesh, &digests);
        Ok(Content::PerRank(PerRank { is_value: true, equal_axes, ..self.per_rank(stacks) }))
    }

    /// Stacks the copies that `ranks` have of `region` of a tensor of `shape`.
    fn stack(
        &mut self,
        dtype: DType,
        shape: &[usize],
        region: Region,
        mut ranks: Vec<usize>,
        blocks: &[Block<'a>],
    ) -> Stack {
        ranks.sort_unstable();
        let mine = ranks.binary_search(&self.rank).ok().and_then(|row| {
            Some(
                blocks
                    .iter()
                    .find(|block| *block.region() == region)?
                    .clone()
                    .stacked(row, &region),
            )
        });
        let rows = Distribution::Rule(Rule::split(line_over(&ranks, self.catalog.world_size), 0));
        let array = Array::new(dtype, &[&[ranks.len()], region.shape()].concat(), Arc::new(rows));
        Stack {
            array: self.array(array, mine.into_iter().collect()),
            ranks,
            shape: shape.into(),
            region,
        }
    }

    fn per_rank(&self, stacks: Vec<Stack>) -> PerRank {
        let (world_size, mesh) = (self.catalog.world_size, self.catalog.mesh.clone());
        PerRank {
            world_size,
            mesh,
            is_value: false,
            reason: Reason::Declared,
            equal_axes: Vec::new(),
            stacks,
        }
    }
}

/// The axes along which a value is equal, given each rank's digest of it.
fn equal_axes(mesh: &Mesh, digests: &[u128]) -> Vec<usize> {
    let is_equal = |&axis: &usize| {
        let (mut firsts, lines) = (HashMap::new(), mesh.lines(&[mesh.name(axis)]));
        lines
            .iter()
            .zip(digests)
            .all(|(line, digest)| *firsts.entry(line).or_insert(digest) == digest)
    };
    let long = (0..mesh.shape().len()).filter(|&axis| mesh.shape()[axis] > 1);
    long.filter(|_| digests.len() == mesh.size()).filter(is_equal).collect()
}
