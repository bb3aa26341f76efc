//! Comparing two sources bit by bit, whatever their layouts.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use shardkeep::internal::{BlockMut, Reader, Scratch, Source, Team, Want, chooser, pair, unused};
use shardkeep::{DType, Error, KeyPath, Region, Result};
use shardkeep_format::{Catalog, Content, Leaf, PerRank, Value};
use shardkeep_layout::{Grid, describe_ranks, window_shape};

use crate::Statistics;

/// A decoded value takes many times its size, so larger ones are compared only as bytes.
const MAX_DECODED_BYTES: usize = 1 << 20;

/// One leaf that is not the same on both sides.
#[derive(Debug, Clone)]
pub struct Difference {
    /// The leaf.
    pub path: KeyPath,
    /// How it differs.
    pub what: String,
    /// For tensors of one type and shape.
    pub statistics: Option<Statistics>,
}

/// Two arrays of one type and shape, to compare element by element.
struct Pair {
    path: KeyPath,
    arrays: [usize; 2],
    /// Said before the count.
    lead: String,
}

struct Comparison<'a> {
    catalogs: [&'a Catalog; 2],
    readers: [Reader<'a>; 2],
    differences: Vec<Difference>,
    pairs: Vec<Pair>,
}

/// The differences among the names under `only`, and the number of leaves that were compared.
pub fn diff(
    team: &mut Team<'_>,
    sources: [&dyn Source; 2],
    only: &[String],
) -> Result<(Vec<Difference>, usize)> {
    let (catalogs, readers) =
        (sources.map(Source::catalog), sources.map(|source| Reader::new(source, team)));
    let is_chosen = chooser(only);
    let [a, b] =
        catalogs.map(|it| Vec::from_iter(it.leaves.iter().filter(|leaf| is_chosen(&leaf.path))));
    if let Some(prefix) = unused(only.iter().map(String::as_str), a.iter().chain(&b).copied()) {
        return Err(Error::invalid(format!("neither side has a name under {prefix:?}")));
    }
    let mut comparison =
        Comparison { catalogs, readers, differences: Vec::new(), pairs: Vec::new() };
    let paths = [&a, &b].map(|leaves| leaves.iter().map(|leaf| &leaf.path).collect::<Vec<_>>());
    let mut unmatched: BTreeMap<_, _> = b.iter().enumerate().collect();
    let compared = a.iter().zip(pair(&paths[0], &paths[1])?).try_for_each(|(leaf, found)| {
        match found.and_then(|at| unmatched.remove(&at)) {
            Some(other) => comparison.leaf([leaf, other])?,
            None => comparison.report(&leaf.path, "only in A".into()),
        }
        Ok(())
    });
    team.vote(compared)?;
    unmatched.values().for_each(|leaf| comparison.report(&leaf.path, "only in B".into()));

    // Statistics are slow, and count NaNs in equal parts too, so they take a pass of their own.
    let all: Vec<_> = (0..comparison.pairs.len()).collect();
    let unequal = comparison.scan(team, &all, |_, _, [a, b]| (a != b).then(Statistics::default))?;
    let unequal: Vec<_> = unequal.into_keys().collect();
    for (position, statistics) in comparison
        .scan(team, &unequal, |dtype, region, sides| Some(Statistics::of(dtype, region, sides)))?
    {
        let Pair { path, arrays, lead } = &comparison.pairs[position];
        let total: usize = catalogs[0].arrays[arrays[0]].shape.iter().product();
        let what = format!("{lead}{} of {total} elements differ", statistics.differing);
        comparison.differences.push(Difference {
            path: path.clone(),
            what,
            statistics: Some(statistics),
        });
    }
    comparison.differences.sort_by_cached_key(|difference| difference.path.name());
    Ok((comparison.differences, a.len() + unmatched.len()))
}

impl Comparison<'_> {
    fn report(&mut self, path: &KeyPath, what: String) {
        self.differences.push(Difference { path: path.clone(), what, statistics: None });
    }

    fn leaf(&mut self, leaves: [&Leaf; 2]) -> Result<()> {
        let (path, contents) = (&leaves[0].path, leaves.map(|leaf| &leaf.content));
        let [first, second] = [0, 1].map(|side| self.describe(side, contents[side]));
        if first != second {
            self.report(path, format!("{first} in A, but {second} in B"));
            return Ok(());
        }
        match contents {
            [Content::Tensor(a), Content::Tensor(b)] => {
                self.pairs.push(Pair { path: path.clone(), arrays: [*a, *b], lead: String::new() })
            }
            [Content::PerRank(a), Content::PerRank(b)] => self.per_rank(path, [a, b])?,
            _ => match [self.shared_value(0, contents[0])?, self.shared_value(1, contents[1])?] {
                [Some(a), Some(b)] => self.values(path, "", &a, &b),
                _ => self.as_bytes(
                    path,
                    contents.map(|content| content.arrays().first().copied()),
                    "as bytes, ".into(),
                ),
            },
        }
        Ok(())
    }

    /// Equal for two leaves exactly when their contents can be compared.
    fn describe(&self, side: usize, content: &Content) -> String {
        match content {
            Content::Tensor(array) => {
                let array = &self.catalogs[side].arrays[*array];
                format!("{} {:?}", array.dtype, array.shape)
            }
            Content::Value(_) | Content::LargeValue(_) => "a value".into(),
            Content::PerRank(PerRank { is_value, world_size, .. }) => {
                format!(
                    "per-rank {} from {world_size} ranks",
                    if *is_value { "values" } else { "tensors" }
                )
            }
        }
    }

    fn values(&mut self, path: &KeyPath, lead: &str, a: &Value, b: &Value) {
        if a.digest() != b.digest() {
            let (a, b) = (a.to_string(), b.to_string());
            self.report(
                path,
                if a == b {
                    format!("{lead}the values differ: {a}")
                } else {
                    format!("{lead}{a} in A, but {b} in B")
                },
            );
        }
    }

    fn as_bytes(&mut self, path: &KeyPath, arrays: [Option<usize>; 2], lead: String) {
        let form = |side: usize, array: usize| {
            (self.catalogs[side].arrays[array].dtype, &self.catalogs[side].arrays[array].shape)
        };
        match arrays {
            [Some(a), Some(b)] if form(0, a) == form(1, b) => {
                self.pairs.push(Pair { path: path.clone(), arrays: [a, b], lead })
            }
            _ => self.report(path, format!("{lead}the types or sizes differ")),
        }
    }

    fn per_rank(&mut self, path: &KeyPath, [a, b]: [&PerRank; 2]) -> Result<()> {
        let is_small = |side: &PerRank| {
            side.stacks.iter().all(|stack| stack.region.len() <= MAX_DECODED_BYTES)
        };
        if a.is_value && is_small(a) && is_small(b) {
            let before = self.differences.len();
            for rank in 0..a.world_size {
                let copy = |side: usize, saved: &PerRank| {
                    saved
                        .copies_of(rank)
                        .next()
                        .map(|(stack, row)| self.readers[side].value(stack.array, stack.row(row)))
                        .transpose()
                };
                match (copy(0, a)?, copy(1, b)?) {
                    (Some(a), Some(b)) => {
                        self.values(path, &format!("first on rank {rank}: "), &a, &b)
                    }
                    (None, None) => {}
                    (a, _) => self.report(
                        path,
                        format!(
                            "rank {rank} has a copy only in {}",
                            if a.is_some() { "A" } else { "B" }
                        ),
                    ),
                }
                if self.differences.len() > before {
                    break;
                }
            }
            return Ok(());
        }
        let outline = |side: &PerRank| {
            side.stacks
                .iter()
                .map(|it| (it.ranks.clone(), it.shape.clone(), it.region.clone()))
                .collect::<Vec<_>>()
        };
        if outline(a) != outline(b) {
            self.report(path, "the ranks that have copies, or their shapes, differ".into());
            return Ok(());
        }
        for (a, b) in a.stacks.iter().zip(&b.stacks) {
            self.as_bytes(
                path,
                [Some(a.array), Some(b.array)],
                format!("in the stacked copies of {}, ", describe_ranks(&a.ranks)),
            );
        }
        Ok(())
    }

    /// `None` if it is too large to decode.
    fn shared_value(&self, side: usize, content: &Content) -> Result<Option<Value>> {
        match content {
            Content::Value(value) => Ok(Some(value.clone())),
            Content::LargeValue(array)
                if self.catalogs[side].arrays[*array].byte_len() <= MAX_DECODED_BYTES =>
            {
                self.readers[side]
                    .value(*array, Region::whole(&self.catalogs[side].arrays[*array].shape))
                    .map(Some)
            }
            _ => Ok(None),
        }
    }

    fn read(
        &self,
        side: usize,
        array: usize,
        region: Region,
        bytes: &mut Vec<u8>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let dtype = self.catalogs[side].arrays[array].dtype;
        bytes.resize(region.len() * dtype.size(), 0);
        self.readers[side]
            .fill(vec![Want { array, into: BlockMut::dense(dtype, region, bytes) }], scratch)
    }

    /// Shows `look` each window of the chosen pairs, and sums what it finds on all ranks.
    fn scan(
        &self,
        team: &mut Team<'_>,
        chosen: &[usize],
        look: impl Fn(DType, &Region, [&[u8]; 2]) -> Option<Statistics> + Sync,
    ) -> Result<BTreeMap<usize, Statistics>> {
        let (limit, array) = (team.batch_bytes() / 2, |position: usize| {
            &self.catalogs[0].arrays[self.pairs[position].arrays[0]]
        });
        let windows = chosen.iter().flat_map(|&position| {
            let array = array(position);
            let window = window_shape(&array.shape, &array.tile, limit / array.dtype.size());
            Grid::new(&Region::whole(&array.shape), &window)
                .into_tiles()
                .map(move |region| (position, region))
        });
        let share = chosen.iter().map(|&position| array(position).byte_len() as u64).sum::<u64>()
            / team.size() as u64;
        let (jobs, found) = (
            windows.skip(team.rank()).step_by(team.size()),
            Mutex::new(BTreeMap::<_, Statistics>::new()),
        );
        let scanned = team.work(
            team.workers(),
            share,
            jobs,
            |(sides, scratch): &mut ([Vec<u8>; 2], Scratch), (position, region)| {
                for (side, bytes) in sides.iter_mut().enumerate() {
                    self.read(
                        side,
                        self.pairs[position].arrays[side],
                        region.clone(),
                        bytes,
                        scratch,
                    )?;
                }
                if let Some(statistics) =
                    look(array(position).dtype, &region, [&sides[0], &sides[1]])
                {
                    found.lock().entry(position).or_default().add(statistics);
                }
                Ok(sides[0].len() as u64)
            },
        );
        let merge = |mut left: BTreeMap<usize, Statistics>, right: BTreeMap<usize, Statistics>| {
            right.into_iter().for_each(|(position, statistics)| {
                left.entry(position).or_default().add(statistics)
            });
            left
        };
        team.reduce(scanned.map(|()| found.into_inner()), merge, |all| all)
    }
}
