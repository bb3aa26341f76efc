//! Merging the ranks' schemas, leaf by leaf. Every rank does this alike, so errors are shared.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use shardkeep_format::{DType, Reason};
use shardkeep_layout::{Dims, Distribution, Mesh, Region, Rule, describe_ranks};

use super::schema::Kind;
use crate::error::ensure;
use crate::state::{Declared, Form, Marks, Place};
use crate::{Error, Key, KeyPath, Result};

/// A leaf over all ranks.
pub(super) struct Merged<'a> {
    pub(super) path: &'a KeyPath,
    /// The ranks that have it in their state, ascending.
    pub(super) ranks: Arc<[usize]>,
    pub(super) shape: Shape,
    /// As the lowest rank has them.
    pub(super) marks: &'a Marks,
    /// The position of an earlier leaf that is the same tensor on every rank.
    pub(super) tie: Option<usize>,
}

#[derive(PartialEq)]
pub(super) enum Shape {
    Value {
        is_per_rank: bool,
    },
    /// Per-rank tensors.
    Copies {
        /// The ranks that have each type and shape.
        by_form: BTreeMap<(DType, Dims), Vec<usize>>,
        /// They were not declared per-rank, but their types or shapes differ.
        has_diverged: bool,
    },
    /// `is_declared` if the ranks said that their copies are replicas.
    Tensor {
        dtype: DType,
        shape: Dims,
        distribution: Arc<Distribution>,
        is_declared: bool,
    },
}

impl Merged<'_> {
    /// Why each rank's copy is kept, if the copies turn out to differ.
    pub(super) fn reason_to_keep(&self) -> Reason {
        // A copy cannot stand in for one of another shape.
        let can_stand_in = self.marks.is_buffer && !matches!(self.shape, Shape::Copies { .. });
        if can_stand_in { Reason::Buffer } else { Reason::Diverged }
    }
}

/// What some ranks say about a leaf.
type Claim<'a> = (&'a [usize], &'a Form, &'a Marks);

/// One axis over `ranks` of a job of `world_size`, which ascend.
pub(super) fn line_over(ranks: &[usize], world_size: usize) -> Mesh {
    let line = Mesh::line(ranks.len());
    if ranks.len() == world_size { line } else { line.with_ranks(ranks.iter().copied()) }
}

/// The leaves, in the order in which the lowest ranks name them.
pub(super) fn merge(kinds: &[Kind], world_size: usize) -> Result<Vec<Merged<'_>>> {
    let parents = parents(kinds);
    let (mut positions, mut claims) = (HashMap::new(), Vec::<(&KeyPath, Vec<Claim<'_>>)>::new());
    for Kind { ranks, schema, .. } in kinds {
        for Declared { path, form, marks } in schema {
            match parents.get(path.keys()) {
                Some(_) if marks.is_empty => continue,
                Some((others, below)) => {
                    return Err(Error::invalid(format!(
                        "{path}: the ranks disagree: it is {} on {}, but holds {below} on {}; \
                     give it one form, such as an empty container in place of none",
                        describe(form),
                        describe_ranks(ranks),
                        describe_ranks(others)
                    )));
                }
                None => {}
            }
            let position = *positions.entry(path).or_insert_with(|| {
                claims.push((path, Vec::new()));
                claims.len() - 1
            });
            claims[position].1.push((ranks, form, marks));
        }
    }
    let (mut rank_lists, mut distributions) = (HashMap::new(), HashSet::<Arc<Distribution>>::new());
    let mut leaves = Vec::<Merged<'_>>::with_capacity(claims.len());
    for (path, claims) in claims {
        let kinds: Vec<_> = claims.iter().map(|claim| claim.0[0]).collect();
        let ranks: &mut Arc<[usize]> = rank_lists.entry(kinds).or_insert_with(|| {
            let mut ranks: Vec<_> = claims.iter().flat_map(|claim| claim.0).copied().collect();
            ranks.sort_unstable();
            ranks.into()
        });
        let mut shape =
            merge_leaf(&claims, ranks, world_size).map_err(|error| error.about(path))?;
        if let Shape::Tensor { distribution, .. } = &mut shape {
            match distributions.get(distribution) {
                Some(known) => *distribution = known.clone(),
                None => drop(distributions.insert(distribution.clone())),
            }
        }
        let marks = claims[0].2;
        ensure!(
            marks.copy.is_none() || ranks.len() == 1,
            "{path} is a copy from another job's rank, so only one rank's state may have it"
        );
        let is_same = |at: &usize| {
            claims.iter().all(|claim| claim.2.tie == marks.tie)
                && leaves
                    .get(*at)
                    .is_some_and(|first| first.ranks == *ranks && first.shape == shape)
        };
        let tie =
            marks.tie.as_ref().and_then(|first| positions.get(first).copied()).filter(is_same);
        leaves.push(Merged { path, ranks: ranks.clone(), shape, marks, tie });
    }
    Ok(leaves)
}

/// Each path that has leaves below it, with one of them and its ranks. One schema alone was checked.
fn parents(kinds: &[Kind]) -> HashMap<&[Key], (&[usize], &KeyPath)> {
    let mut parents = HashMap::new();
    for Kind { ranks, schema, .. } in kinds.iter().filter(|_| kinds.len() > 1) {
        for Declared { path, .. } in schema {
            for len in (1..path.keys().len()).rev() {
                if parents.insert(&path.keys()[..len], (&ranks[..], path)).is_some() {
                    break;
                }
            }
        }
    }
    parents
}

fn merge_leaf(claims: &[Claim<'_>], ranks: &[usize], world_size: usize) -> Result<Shape> {
    let first = claims[0];
    if let Some(other) = claims.iter().find(|claim| !are_compatible(first.1, claim.1)) {
        if claims.iter().all(|claim| claim.2.is_undeclared) {
            return Ok(copies(claims, true));
        }
        let said = |(ranks, form, _): &Claim<'_>| {
            format!("{} on {}", describe(form), describe_ranks(ranks))
        };
        return Err(Error::invalid(format!(
            "the ranks disagree: it is {}, but {}",
            said(&first),
            said(other)
        )));
    }
    let (dtype, shape, place) = match first.1 {
        Form::Value { is_per_rank } => return Ok(Shape::Value { is_per_rank: *is_per_rank }),
        Form::Tensor { place: Place::PerRank, .. } => return Ok(copies(claims, false)),
        Form::Tensor { dtype, shape, place } => (*dtype, shape.clone(), place),
    };
    let is_uniform = claims.iter().all(|claim| claim.1 == first.1);
    let distribution = match place {
        Place::Whole if is_uniform => {
            Distribution::Rule(Rule::replicated(line_over(ranks, world_size)))
        }
        Place::Rule(rule) if is_uniform => by_rule(rule, &shape, ranks, world_size)?,
        _ => by_boxes(claims, &shape)?,
    };
    let is_declared =
        claims.iter().all(|claim| matches!(claim.1, Form::Tensor { place: Place::Rule(_), .. }));
    Ok(Shape::Tensor { dtype, shape, distribution: Arc::new(distribution), is_declared })
}

fn are_compatible(a: &Form, b: &Form) -> bool {
    match (a, b) {
        (
            Form::Tensor { dtype, shape, place },
            Form::Tensor { dtype: b_dtype, shape: b_shape, place: b_place },
        ) => match (*place == Place::PerRank, *b_place == Place::PerRank) {
            (false, false) => (dtype, shape) == (b_dtype, b_shape),
            (a, b) => a && b,
        },
        _ => a == b,
    }
}

fn describe(form: &Form) -> String {
    match form {
        Form::Value { is_per_rank: false } => "a value".into(),
        Form::Value { is_per_rank: true } => "a per-rank value".into(),
        Form::Tensor { place: Place::PerRank, .. } => "a per-rank tensor".into(),
        Form::Tensor { dtype, shape, .. } => format!("{dtype} {shape:?}"),
    }
}

fn copies(claims: &[Claim<'_>], has_diverged: bool) -> Shape {
    let mut copies = BTreeMap::<_, Vec<usize>>::new();
    for (ranks, form, _) in claims {
        if let Form::Tensor { dtype, shape, .. } = form {
            copies.entry((*dtype, shape.clone())).or_default().extend(*ranks);
        }
    }
    copies.values_mut().for_each(|ranks| ranks.sort_unstable());
    Shape::Copies { by_form: copies, has_diverged }
}

/// Checks that each rank to which the rule gives a box is among `ranks`.
fn by_rule(
    rule: &Rule,
    shape: &[usize],
    ranks: &[usize],
    world_size: usize,
) -> Result<Distribution> {
    let distribution = Distribution::Rule(rule.clone());
    if ranks.len() < world_size {
        let in_mesh =
            rule.mesh.listed_ranks().map_or_else(|| (0..world_size).collect(), <[usize]>::to_vec);
        let is_absent = |rank: &usize| {
            ranks.binary_search(rank).is_err() && !distribution.held(shape, *rank).is_empty()
        };
        let absent: Vec<_> = in_mesh.into_iter().filter(is_absent).collect();
        ensure!(
            absent.is_empty(),
            "its layout puts it on {}, whose state lacks it",
            describe_ranks(&absent)
        );
    }
    Ok(distribution)
}

fn by_boxes(claims: &[Claim<'_>], shape: &[usize]) -> Result<Distribution> {
    let mut boxes: Vec<(usize, Region)> = Vec::new();
    for (ranks, form, _) in claims {
        let Form::Tensor { place, .. } = form else { continue };
        for &rank in *ranks {
            let regions = match place {
                Place::Boxes(regions) => regions.clone(),
                Place::Rule(rule) => Distribution::Rule(rule.clone())
                    .held(shape, rank)
                    .into_iter()
                    .map(|it| it.region)
                    .collect(),
                Place::Whole | Place::PerRank => vec![Region::whole(shape)],
            };
            boxes.extend(
                regions.into_iter().filter(|it| !it.is_empty()).map(|region| (rank, region)),
            );
        }
    }
    Ok(Distribution::table(shape, boxes.iter().map(|(rank, region)| (*rank, region)))?)
}
