//! Loading what several ranks want: each reads a share, and fetches the rest from the others.
//!
//! Replicas are spread over their holders' files, so ranks that each read all of them would make
//! requests as ranks squared. Large replicas on a file system are left to each host's page cache,
//! which is faster than any exchange; a bucket has none, so there a host's ranks form a pool.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use shardkeep_format::{Catalog, checksum};
use shardkeep_layout::window_shape;
use shardkeep_store::Medium;

use super::plan::{batches, holders_of};
use super::transfer::exchange;
use super::{Holdings, Reader, Want, packed};
use crate::machine::host;
use crate::message::encode;
use crate::team::Team;
use crate::{Error, ErrorKind, Result};

/// With less than this for each file, requests cost more than bytes.
const WORTH_A_REQUEST: u64 = 4 << 20;
const PIECE_BYTES: usize = 1 << 20;
/// Even a small pool has this many readers, since its bytes may lie in many files.
const LEAST_READERS: u64 = 8;

/// One rank's wants.
pub(crate) struct Pools<'w> {
    rank: usize,
    alone: Vec<Want<'w>>,
    pools: Vec<Pool<'w>>,
    /// Whether any rank has a pool.
    is_used: bool,
}

struct Pool<'w> {
    digest: u128,
    /// Each with the rank that reads it, in the same order on all members.
    pieces: Vec<(usize, Want<'w>)>,
}

/// The ranks that want one list of boxes.
#[derive(Default, Serialize, Deserialize)]
struct Crowd {
    bytes: u64,
    /// Each with its host.
    members: Vec<(u64, usize)>,
}

/// What becomes of each list that several ranks want, by its digest.
type Verdicts = BTreeMap<u128, Vec<Sharing>>;

#[derive(Serialize, Deserialize)]
struct Sharing {
    ranks: Vec<usize>,
    is_pooled: bool,
}

fn bytes(catalog: &Catalog, want: &Want<'_>) -> usize {
    want.into.region().len() * catalog.arrays[want.array].dtype.size()
}

impl<'w> Pools<'w> {
    /// No want is shared.
    pub(crate) fn none(wants: Vec<Want<'w>>) -> Self {
        Self { rank: 0, alone: wants, pools: Vec::new(), is_used: false }
    }

    /// Finds the ranks that want the same. `kinds` has a number for each wanted array, which is equal
    /// for those that are likely to be wanted by the same ranks. Collective.
    pub(crate) fn form(
        team: &mut Team<'_>,
        reader: &Reader<'_>,
        wants: Vec<Want<'w>>,
        kinds: &HashMap<usize, u64>,
    ) -> Result<Self> {
        let (rank, catalog) = (team.rank(), reader.source.catalog());
        if team.size() == 1 {
            return Ok(Self::none(wants));
        }
        let (mut alone, lists) = sort_out(catalog, wants, kinds);
        let crowd = |list: &[Want<'_>]| Crowd {
            bytes: list.iter().map(|want| bytes(catalog, want) as u64).sum(),
            members: vec![(host(), rank)],
        };
        let mine = BTreeMap::from_iter(lists.iter().map(|(digest, list)| (*digest, crowd(list))));
        let (medium, through_first) =
            (team.files.medium(reader.source.path()), team.options.shared.through_first);
        let verdicts: Verdicts = team.reduce(Ok(mine), merge, |all| {
            let judge = |(digest, crowd): (u128, Crowd)| {
                (digest, crowd.judge(catalog, medium, through_first))
            };
            Ok(all?.into_iter().map(judge).filter(|it| !it.1.is_empty()).collect())
        })?;
        let (mut pools, mut cached) = (Vec::new(), HashSet::new());
        for (digest, list) in lists {
            match verdicts
                .get(&digest)
                .and_then(|all| all.iter().find(|it| it.ranks.contains(&rank)))
            {
                Some(Sharing { ranks, is_pooled: true }) => {
                    pools.push(Pool { digest, pieces: share_out(catalog, list, ranks) })
                }
                sharing => {
                    cached.extend(list.iter().filter(|_| sharing.is_some()).map(|want| want.array));
                    alone.extend(list);
                }
            }
        }
        reader.share(cached);
        let is_used = verdicts.values().flatten().any(|it| it.is_pooled);
        Ok(Self { rank, alone, pools, is_used })
    }

    /// What this rank reads itself, in the order of the files.
    pub(crate) fn own(&mut self) -> Vec<Want<'_>> {
        let pieces = self.pools.iter_mut().flat_map(|pool| &mut pool.pieces);
        let shares = pieces.filter(|it| it.0 == self.rank).map(|it| &mut it.1);
        let mut own = Vec::from_iter(self.alone.iter_mut().chain(shares).map(Want::reborrow));
        own.sort_by_key(|want| want.array);
        own
    }

    /// Fetches the rest, once every rank has read its own. Collective.
    pub(crate) fn complete(mut self, team: &mut Team<'_>, catalog: &Catalog) -> Result<()> {
        if !self.is_used {
            return Ok(());
        }
        let (mut held, mut by_reader) = (HashMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
        for (reader, want) in self.pools.iter_mut().flat_map(|pool| &mut pool.pieces) {
            match *reader == self.rank {
                true => held.entry(want.array).or_default().push(want.into.as_block()),
                false => by_reader.entry(*reader).or_default().push(want.reborrow()),
            }
        }
        let mut holdings = Holdings::default();
        held.into_iter().for_each(|(array, blocks)| holdings.insert(array, blocks));
        exchange(team, catalog, &holdings, Vec::new(), by_reader)?;
        self.compare(team, catalog)
    }

    /// Each piece was checked by its reader, so members that agree have the saved bits. Collective.
    fn compare(&mut self, team: &mut Team<'_>, catalog: &Catalog) -> Result<()> {
        let (sums, rank) = (Mutex::new(BTreeMap::<u128, u128>::new()), self.rank);
        let pieces = self.pools.iter_mut().flat_map(|Pool { digest, pieces }| {
            pieces.iter_mut().enumerate().map(|(number, it)| (*digest, number, it.1.reborrow()))
        });
        let jobs = batches(pieces, PIECE_BYTES, |it| bytes(catalog, &it.2));
        let hashed =
            team.work(team.cores.min(team.workers()), 0, jobs, |buffer: &mut Vec<u8>, batch| {
                let blocks = Vec::from_iter(batch.iter().map(|it| it.2.into.as_block()));
                for ((digest, number, _), bytes) in batch.iter().zip(packed(&blocks, buffer)?) {
                    let term = checksum(bytes).wrapping_mul(2 * *number as u128 + 1);
                    sums.lock()
                        .entry(*digest)
                        .and_modify(|sum| *sum = sum.wrapping_add(term))
                        .or_insert(term);
                }
                Ok(0)
            });
        // Each distinct pool and sum, with the lowest rank that has it.
        let mine = hashed
            .map(|()| BTreeMap::from_iter(sums.into_inner().into_iter().map(|it| (it, rank))));
        let lowest = |mut all: BTreeMap<(u128, u128), usize>, more: BTreeMap<_, _>| {
            more.into_iter().for_each(|(key, rank)| _ = all.entry(key).or_insert(rank));
            all
        };
        team.reduce(mine, lowest, |all| {
            let all = Vec::from_iter(all?);
            let Some(pair) = all.windows(2).find(|pair| pair[0].0.0 == pair[1].0.0) else { return Ok(()) };
            let message = format!("ranks {} and {} differ after sharing what they had read", pair[0].1, pair[1].1);
            Err(Error::new(ErrorKind::Storage, message)
                .and("the checkpoint is whole; their memory or the network is faulty, or something else writes to it"))
        })
    }
}

/// The wants that cannot be shared, and lists of the others, each with its digest.
fn sort_out<'w>(
    catalog: &Catalog,
    wants: Vec<Want<'w>>,
    kinds: &HashMap<usize, u64>,
) -> (Vec<Want<'w>>, Vec<(u128, Vec<Want<'w>>)>) {
    let (mut alone, mut lists, mut holders) =
        (Vec::new(), BTreeMap::<_, Vec<_>>::new(), HashMap::new());
    for want in wants {
        let array = &catalog.arrays[want.array];
        // Ranks exchange an array's own elements, so what is cast is read by each.
        match kinds.get(&want.array).filter(|_| want.into.as_block().dtype() == array.dtype) {
            Some(kind) => {
                let hash =
                    || BuildHasherDefault::<DefaultHasher>::new().hash_one(holders_of(array));
                let holders = *holders.entry(Arc::as_ptr(&array.distribution)).or_insert_with(hash);
                lists.entry((*kind, holders)).or_default().push(want);
            }
            None => alone.push(want),
        }
    }
    let with_digest = |mut list: Vec<Want<'w>>| {
        list.sort_by(|a, b| (a.array, a.into.region()).cmp(&(b.array, b.into.region())));
        let boxes = Vec::from_iter(list.iter().map(|want| (want.array, want.into.region())));
        (checksum(&encode(&boxes)), list)
    };
    (alone, lists.into_values().map(with_digest).collect())
}

fn merge(mut all: BTreeMap<u128, Crowd>, more: BTreeMap<u128, Crowd>) -> BTreeMap<u128, Crowd> {
    for (digest, Crowd { bytes, members }) in more {
        all.entry(digest).or_insert(Crowd { bytes, members: Vec::new() }).members.extend(members);
    }
    all
}

impl Crowd {
    fn judge(mut self, catalog: &Catalog, medium: Medium, through_first: bool) -> Vec<Sharing> {
        self.members.sort_unstable();
        let files = self.members.len().min(catalog.world_size) as u64;
        let spans_hosts = through_first || self.bytes < files * WORTH_A_REQUEST;
        let is_pooled = spans_hosts || medium == Medium::Bucket;
        let groups =
            self.members.chunk_by(|a, b| spans_hosts || a.0 == b.0).filter(|it| it.len() > 1);
        groups.map(|it| Sharing { ranks: it.iter().map(|it| it.1).collect(), is_pooled }).collect()
    }
}

/// Cuts a list along the stored tiles, and gives each reader one stretch of it.
fn share_out<'w>(
    catalog: &Catalog,
    list: Vec<Want<'w>>,
    ranks: &[usize],
) -> Vec<(usize, Want<'w>)> {
    let total = list.iter().map(|want| bytes(catalog, want) as u128).sum::<u128>().max(1);
    let readers =
        (total / u128::from(WORTH_A_REQUEST) + u128::from(LEAST_READERS)).min(ranks.len() as u128);
    let pieces = list.into_iter().flat_map(|Want { array, into }| {
        let stored = &catalog.arrays[array];
        let window = window_shape(&stored.shape, &stored.tile, PIECE_BYTES / stored.dtype.size());
        into.into_tiles(&window).map(move |into| Want { array, into })
    });
    let mut end = 0;
    let assign = |piece: Want<'w>| {
        let reader = end * readers / total;
        end += bytes(catalog, &piece) as u128;
        // Spaced out, so that the readers lie on as many hosts as they can.
        (ranks[(reader * ranks.len() as u128 / readers) as usize], piece)
    };
    pieces.map(assign).collect()
}
