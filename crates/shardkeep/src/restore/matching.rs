//! Deciding where each target's content comes from, and what does not fit. Nothing is written.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use shardkeep_format::{Catalog, Content, DType, Leaf, PerRank, Reason, Stack, Value, can_cast};
use shardkeep_layout::{Kind, Mesh, Region};

use super::findings::Findings;
use super::names::pair;
use super::streams::{self, Stream};
use super::ties::{self, Twins};
use crate::engine::{BlockMut, Want};
use crate::options::Shared;
use crate::state::{Marks, Role, Target, TensorTarget, ValueTarget};
use crate::{KeyPath, Result};

/// What this rank will write, once all ranks agree that everything fits.
#[derive(Default)]
pub(super) struct Plan<'a> {
    pub(super) wants: Vec<Want<'a>>,
    pub(super) padding: Vec<BlockMut<'a>>,
    pub(super) values: Vec<(&'a KeyPath, ValueTarget<'a>, ValueSource)>,
    /// What must be compared first, in rounds.
    pub(super) twins: Vec<Vec<Twins<'a>>>,
    /// For each wanted array, a number for the way in which its target is replicated.
    pub(super) kinds: HashMap<usize, u64>,
}

pub(super) enum ValueSource {
    Inline(Value),
    Stored {
        array: usize,
        region: Region,
    },
    /// A new generator, seeded from the stored state of another rank's.
    Seed {
        array: usize,
        region: Region,
        /// Ranks with the same number get the same generator.
        number: usize,
    },
}

pub(super) struct Matcher<'c, 'a> {
    catalog: &'c Catalog,
    settings: &'c Shared,
    rank: usize,
    mesh: &'c Mesh,
    plan: Plan<'a>,
    findings: Findings,
    /// Each tensor that is being filled, by the first path of its tie.
    filled: HashMap<&'a KeyPath, Filled<'c, 'a>>,
    twins: Vec<Twins<'a>>,
}

struct Filled<'c, 'a> {
    path: &'a KeyPath,
    content: &'c Content,
    /// Its part of the plan's wants.
    wants: std::ops::Range<usize>,
}

/// Why a target cannot be filled from its leaf.
enum Obstacle {
    Misfit(String),
    NoCopy,
    OtherWorld(usize),
}

impl<'c, 'a> Matcher<'c, 'a> {
    pub(super) fn new(
        catalog: &'c Catalog,
        settings: &'c Shared,
        rank: usize,
        mesh: &'c Mesh,
    ) -> Self {
        Self {
            catalog,
            settings,
            rank,
            mesh,
            plan: Plan::default(),
            findings: Findings::default(),
            filled: HashMap::new(),
            twins: Vec::new(),
        }
    }

    pub(super) fn run(
        mut self,
        leaves: &'c [Leaf],
        ignored: &[KeyPath],
        targets: Vec<(&'a KeyPath, &'a Marks, Target<'a>)>,
    ) -> Result<(Plan<'a>, Findings)> {
        let wanted: Vec<_> = targets.iter().map(|target| target.0).collect();
        let matches = pair(&wanted, &leaves.iter().map(|leaf| &leaf.path).collect::<Vec<_>>())?;
        let ignored: HashSet<_> = ignored.iter().collect();
        self.findings.used = leaves.iter().map(|leaf| ignored.contains(&leaf.path)).collect();
        let mut unmatched = Vec::new();
        for ((path, marks, target), found) in targets.into_iter().zip(matches) {
            let Some(found) = found else {
                unmatched.push((path, marks.tie.as_ref().unwrap_or(path)));
                continue;
            };
            self.findings.used[found] = true;
            let outcome = match target {
                Target::Tensor(target) => self.tensor(path, marks, target, &leaves[found].content),
                Target::Value(target) => self.value(path, target, &leaves[found].content),
            };
            match outcome {
                Ok(()) => false,
                Err(Obstacle::Misfit(why)) => {
                    self.findings.misfits.insert(format!("{path}: {why}"))
                }
                Err(Obstacle::NoCopy) => {
                    self.findings.missing.insert((path.clone(), Some(self.rank)))
                }
                Err(Obstacle::OtherWorld(size)) => {
                    self.findings.foreign.insert((path.clone(), size))
                }
            };
        }
        // One name of a tie is enough to fill it.
        let missing = unmatched.into_iter().filter(|(_, tie)| !self.filled.contains_key(tie));
        self.findings.missing.extend(missing.map(|(path, _)| (path.clone(), None)));
        self.plan.twins = ties::rounds(self.twins);
        self.findings.tie_rounds = self.plan.twins.len();
        Ok((self.plan, self.findings))
    }

    fn tensor(
        &mut self,
        path: &'a KeyPath,
        marks: &'a Marks,
        mut target: TensorTarget<'a>,
        content: &'c Content,
    ) -> Result<(), Obstacle> {
        let (dtype, padding) = (target.dtype, std::mem::take(&mut target.padding));
        let wants = self.wants(path, marks, target, content)?;
        let tie = marks.tie.as_ref().unwrap_or(path);
        match self.filled.get(tie) {
            None => {
                let start = self.plan.wants.len();
                self.filled
                    .insert(tie, Filled { path, content, wants: start..start + wants.len() });
                self.plan.wants.extend(wants);
                self.plan.padding.extend(padding);
            }
            Some(first) if first.content == content => {}
            Some(first) => {
                let pairs = self.plan.wants[first.wants.clone()].iter().zip(&wants);
                self.twins.extend(pairs.map(|(earlier, later)| Twins {
                    paths: [first.path, path],
                    boxes: [earlier, later].map(|want| (want.array, want.into.region().clone())),
                    dtype,
                }));
            }
        }
        Ok(())
    }

    /// One for each of the target's blocks.
    fn wants(
        &mut self,
        path: &KeyPath,
        marks: &Marks,
        target: TensorTarget<'a>,
        content: &Content,
    ) -> Result<Vec<Want<'a>>, Obstacle> {
        match content {
            Content::Tensor(position) => {
                let array = &self.catalog.arrays[*position];
                self.check_fit(&target, array.dtype, &array.shape)?;
                let kind = match target.layout.kind() {
                    Kind::Rule(rule) | Kind::Member(rule, _) => {
                        Ok((rule.mesh.shape(), rule.replica_axes()))
                    }
                    _ => Err(target.blocks.iter().any(|it| it.region().shape() == target.shape)),
                };
                self.plan
                    .kinds
                    .insert(*position, BuildHasherDefault::<DefaultHasher>::new().hash_one(kind));
                Ok(target.blocks.into_iter().map(|into| Want { array: *position, into }).collect())
            }
            Content::PerRank(saved) if !saved.is_value => {
                let is_buffer = saved.reason == Reason::Buffer
                    || saved.reason == Reason::Diverged && marks.is_buffer;
                let copies = match self.own_copies(saved) {
                    Ok(copies) if !is_buffer || !copies.is_empty() => copies,
                    Err(obstacle) if !is_buffer => return Err(obstacle),
                    _ => {
                        self.findings.stood_in.insert(path.to_string());
                        saved.first_copies()
                    }
                };
                for (stack, _) in &copies {
                    self.check_fit(&target, self.catalog.arrays[stack.array].dtype, &stack.shape)?;
                }
                if copies.is_empty() && !target.blocks.is_empty() {
                    return Err(Obstacle::NoCopy);
                }
                let want = |block: BlockMut<'a>| {
                    let (stack, row) =
                        copies.iter().find(|it| it.0.region.contains(block.region()))?;
                    Some(Want { array: stack.array, into: block.stacked(*row, &stack.region) })
                };
                let wants: Option<Vec<_>> = target.blocks.into_iter().map(want).collect();
                let why = "its replicas differed when it was saved, so it loads only into the same layout";
                wants.ok_or_else(|| Obstacle::Misfit(why.into()))
            }
            _ => Err(Obstacle::Misfit("saved as a value, but a tensor in the state".into())),
        }
    }

    fn check_fit(
        &self,
        target: &TensorTarget<'_>,
        dtype: DType,
        shape: &[usize],
    ) -> Result<(), Obstacle> {
        let castable = can_cast(dtype, target.dtype);
        if shape == target.shape && (dtype == target.dtype || castable && self.settings.cast) {
            return Ok(());
        }
        let hint =
            if shape == target.shape && castable { "; turn `cast` on to convert it" } else { "" };
        Err(Obstacle::Misfit(format!(
            "saved as {dtype} {shape:?}, but {} {:?} in the state{hint}",
            target.dtype, target.shape
        )))
    }

    fn value(
        &mut self,
        path: &'a KeyPath,
        target: ValueTarget<'a>,
        content: &Content,
    ) -> Result<(), Obstacle> {
        let stored = |(stack, row): (&Stack, usize)| ValueSource::Stored {
            array: stack.array,
            region: stack.row(row),
        };
        let source = match content {
            Content::Value(value) => ValueSource::Inline(value.clone()),
            Content::LargeValue(array) => ValueSource::Stored {
                array: *array,
                region: Region::whole(&self.catalog.arrays[*array].shape),
            },
            Content::PerRank(saved) if saved.is_value => {
                let is_generator = matches!(target.role, Role::Rng(_));
                match is_generator.then(|| streams::choose(saved, self.mesh, self.rank)).flatten() {
                    Some((stream, note)) => {
                        self.findings.reseeded.insert((note, path.to_string()));
                        let first = &saved.stacks[0];
                        let seed = |number| ValueSource::Seed {
                            array: first.array,
                            region: first.row(0),
                            number,
                        };
                        match stream {
                            Stream::Saved(rank) => {
                                saved.copies_of(rank).next().map_or(seed(rank), stored)
                            }
                            Stream::New(number) => seed(number),
                        }
                    }
                    None => stored(*self.own_copies(saved)?.first().ok_or(Obstacle::NoCopy)?),
                }
            }
            _ => {
                return Err(Obstacle::Misfit("saved as a tensor, but a value in the state".into()));
            }
        };
        self.plan.values.push((path, target, source));
        Ok(())
    }

    fn own_copies<'p>(&self, saved: &'p PerRank) -> Result<Vec<(&'p Stack, usize)>, Obstacle> {
        match saved.world_size == self.mesh.size() {
            true => Ok(saved.copies_of(self.rank).collect()),
            false => Err(Obstacle::OtherWorld(saved.world_size)),
        }
    }
}
