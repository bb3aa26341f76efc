//! From a catalog to chunks: those that a rank writes, and those that a reader needs.

use std::collections::HashMap;
use std::hash::Hash;
use std::num::NonZero;
use std::ops::Range;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;
use shardkeep_format::{Array, Catalog};
use shardkeep_layout::{Dims, Distribution, Grid, Region, Spread, Tiling};

use super::{BlockMut, Want};

/// A rank starts another file after this much, which keeps each index small.
const FILE_BYTES: usize = 8 << 30;
/// Each chunk also counts as this much towards a file or a batch, to bound their number.
const CHUNK_WEIGHT: usize = 16 << 10;

/// Equal for arrays whose boxes have the same sets of holders.
pub(super) fn holders_of(array: &Array) -> impl Hash + Eq {
    match &*array.distribution {
        Distribution::Rule(rule) => {
            let pins = Vec::from_iter(rule.cuts.iter().filter(|cut| cut.placement.dim().is_none()));
            Ok((&rule.mesh, rule.replica_axes(), pins))
        }
        Distribution::Table(parts) => Err(parts.first().map(|part| &part.holders)),
    }
}

/// Shares the tiles of replicated arrays evenly among their holders.
pub fn spread_replicas(catalog: &mut Catalog) {
    let mut groups = HashMap::<_, Vec<usize>>::new();
    for (position, array) in catalog.arrays.iter().enumerate() {
        groups.entry(holders_of(array)).or_default().push(position);
    }
    for group in groups.into_values().collect::<Vec<_>>() {
        let sizes: Vec<_> = group.iter().map(|&array| catalog.arrays[array].byte_len()).collect();
        for (array, spread) in group.into_iter().zip(Spread::share(&sizes)) {
            catalog.arrays[array].spread = spread;
        }
    }
}

/// Consecutive tiles of one box.
#[derive(Clone)]
struct Run {
    array: usize,
    grid: Grid,
    tiles: Range<usize>,
    /// The mean size of the box's tiles.
    tile_bytes: usize,
}

impl Run {
    fn weight(&self) -> usize {
        self.tiles.len().saturating_mul(self.tile_bytes + CHUNK_WEIGHT)
    }
}

/// The tiles that `rank` stores.
fn runs_of(catalog: &Catalog, rank: usize) -> Vec<Run> {
    let mut runs = Vec::new();
    for (position, array) in catalog.arrays.iter().enumerate() {
        for held in array.distribution.held(&array.shape, rank) {
            let grid = Grid::new(&held.region, &array.tile);
            let tiles = array.spread.tiles_of(held.copy, grid.count(), held.copies);
            let tile_bytes = (held.region.len() * array.dtype.size()).div_ceil(grid.count());
            runs.extend((!tiles.is_empty()).then_some(Run {
                array: position,
                grid,
                tiles,
                tile_bytes,
            }));
        }
    }
    runs
}

/// One data file to write. It has at least one tile.
pub struct FilePlan {
    /// Whose chunks it holds.
    pub rank: usize,
    /// Its number among the rank's files.
    pub part: usize,
    runs: Vec<Run>,
}

impl FilePlan {
    /// Each tile, with its array.
    pub fn into_tiles(self) -> impl Iterator<Item = (usize, Region)> {
        self.runs
            .into_iter()
            .flat_map(|run| run.tiles.map(move |index| (run.array, run.grid.tile(index))))
    }

    /// About its size, uncompressed.
    pub(crate) fn bytes(&self) -> u64 {
        self.runs.iter().map(|run| run.tiles.len() as u64 * run.tile_bytes as u64).sum()
    }
}

/// The files that `process` of `processes` writes. With as many processes as the catalog has ranks,
/// each writes its own. With more, several processes share a rank by writing a file each.
pub fn files_of(
    catalog: &Catalog,
    process: usize,
    processes: usize,
) -> impl Iterator<Item = FilePlan> {
    let world = catalog.world_size;
    (process % world..world).step_by(processes).flat_map(move |rank| {
        let sharers = processes.saturating_sub(rank).div_ceil(world).max(1);
        let files = split(runs_of(catalog, rank), sharers).into_iter().enumerate();
        files.skip(process / world).step_by(sharers).map(move |(part, runs)| FilePlan {
            rank,
            part,
            runs,
        })
    })
}

/// Cuts runs into files of equal weight, of a number that `sharers` divides if there are enough.
fn split(runs: Vec<Run>, sharers: usize) -> Vec<Vec<Run>> {
    let weight = runs.iter().map(Run::weight).fold(1, usize::saturating_add);
    let target = weight.div_ceil(weight.div_ceil(FILE_BYTES).next_multiple_of(sharers));
    let (mut files, mut room) = (Vec::<Vec<Run>>::new(), 0);
    for mut run in runs {
        while !run.tiles.is_empty() {
            if room == 0 {
                files.push(Vec::new());
                room = target;
            }
            let count = room.div_ceil(run.tile_bytes + CHUNK_WEIGHT).min(run.tiles.len());
            let taken = Run { tiles: run.tiles.start..run.tiles.start + count, ..run.clone() };
            (run.tiles.start, room) = (taken.tiles.end, room.saturating_sub(taken.weight()));
            files.last_mut().expect("a file was just started").push(taken);
        }
    }
    files
}

/// A chunk to read, and where a part of it goes. Without a target it is only checked.
pub(crate) struct Need<'a> {
    pub(crate) array: usize,
    pub(crate) tile: Region,
    /// The rank whose files have it.
    pub(crate) holder: usize,
    pub(crate) into: Option<BlockMut<'a>>,
}

/// Finds who holds boxes of a catalog's arrays.
pub(crate) struct Locator<'a> {
    pub(crate) catalog: &'a Catalog,
    /// By the address of a distribution, and a shape. Most arrays share a few of those.
    tilings: Mutex<LruCache<(usize, Dims), Arc<Tiling>>>,
}

impl<'a> Locator<'a> {
    pub(crate) fn new(catalog: &'a Catalog) -> Self {
        Self { catalog, tilings: Mutex::new(LruCache::new(const { NonZero::new(32).unwrap() })) }
    }

    pub(crate) fn tiling(&self, array: usize) -> Arc<Tiling> {
        let array = &self.catalog.arrays[array];
        let key = (Arc::as_ptr(&array.distribution).addr(), array.shape.clone());
        let build =
            || Arc::new(array.distribution.tiling(&array.shape).expect("the catalog was checked"));
        self.tilings.lock().get_or_insert(key, build).clone()
    }

    /// The chunks that `want` meets, box by box and in the order that they were written.
    pub(crate) fn needs<'w>(&self, want: Want<'w>) -> impl Iterator<Item = Need<'w>> + use<'a, 'w> {
        let (position, array) = (want.array, &self.catalog.arrays[want.array]);
        let tiling = self.tiling(position);
        let shares = want.into.cut(&tiling).into_iter().map(|(part, share)| (part.clone(), share));
        shares.collect::<Vec<_>>().into_iter().flat_map(move |(part, share)| {
            let grid = Grid::new(&part.region, &array.tile);
            share.into_tiles(&array.tile).map(move |into| {
                let index = grid.meeting(into.region()).next().expect("a cell meets its tile");
                let holder =
                    part.holders[array.spread.writer(index, grid.count(), part.holders.len())];
                Need { array: position, tile: grid.tile(index), holder, into: Some(into) }
            })
        })
    }
}

/// Groups items into batches of at most `limit` bytes, or of one larger item.
pub fn batches<T>(
    items: impl Iterator<Item = T>,
    limit: usize,
    bytes: impl Fn(&T) -> usize,
) -> impl Iterator<Item = Vec<T>> {
    let mut items = items.peekable();
    std::iter::from_fn(move || {
        let weight = |item: &T| bytes(item).max(CHUNK_WEIGHT / 16);
        let mut batch = vec![items.next()?];
        let mut total = weight(&batch[0]);
        while let Some(item) = items.next_if(|item| total + weight(item) <= limit) {
            total += weight(&item);
            batch.push(item);
        }
        Some(batch)
    })
}
