//! From other ranks' memory to this rank's.
//!
//! A rank asks for a few pieces at a time, so neither side ever holds more than a few messages.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Instant;

use parking_lot::Mutex;
use shardkeep_comm::{Backoff, CommError, Link};
use shardkeep_format::Catalog;
use shardkeep_layout::{Region, slab_shape};

use super::plan::{Locator, batches};
use super::{Block, Holdings, SharedFabric, Want, moving, pack};
use crate::message::{decode, encode};
use crate::team::Team;
use crate::{Error, Result};

const MESSAGE_BYTES: usize = 1 << 20;
/// The requests that a rank has open at once.
const WINDOW: usize = 4;
/// The replies that a rank has under way at once.
const MOST_UNSENT: usize = 12;

/// A message's last byte. Before it is the request's number, and before that the body.
const REQUEST: u8 = 0;
const REPLY: u8 = 1;

/// Fills `wants` from whichever ranks hold them, and serves the other ranks meanwhile. Collective.
pub(crate) fn transfer(
    team: &mut Team<'_>,
    catalog: &Catalog,
    holdings: &Holdings<'_>,
    fabric: &SharedFabric,
    wants: Vec<Want<'_>>,
) -> Result<()> {
    let (rank, started) = (team.rank(), Instant::now());
    let mut by_holder = by_holder(catalog, wants, rank);
    let own = by_holder.remove(&rank).unwrap_or_default();
    fabric.relay(team, catalog, holdings, &mut by_holder)?;
    team.busy += started.elapsed();
    exchange(team, catalog, holdings, own, by_holder)
}

/// Fills `own` from this rank's holdings and the rest from the given ranks', through the host.
/// Collective.
pub(super) fn exchange(
    team: &mut Team<'_>,
    catalog: &Catalog,
    holdings: &Holdings<'_>,
    own: Vec<Want<'_>>,
    mut by_holder: BTreeMap<usize, Vec<Want<'_>>>,
) -> Result<()> {
    let (rank, started) = (team.rank(), Instant::now());
    let own = Mutex::new(batches(pieces(catalog, own), MESSAGE_BYTES, |want| bytes(catalog, want)));
    let copy_own = || {
        let batch = own.lock().next();
        batch.map(|wants| holdings.copy_to(wants))
    };
    // Each rank starts with its successor, so that they do not all ask the same one.
    let later = by_holder.split_off(&rank);
    let mut requests = later.into_iter().chain(by_holder).flat_map(|(holder, wants)| {
        batches(pieces(catalog, wants), MESSAGE_BYTES, |want| bytes(catalog, want))
            .map(move |it| (holder, it))
    });
    let mut exchange =
        Exchange { catalog, holdings, asked: HashMap::new(), owed: VecDeque::new(), count: 0 };
    std::thread::scope(|scope| {
        let helper = || std::iter::from_fn(copy_own).collect::<Result<()>>();
        // A helper that cannot be started leaves its share to this thread.
        let spawn = |_| std::thread::Builder::new().spawn_scoped(scope, helper).ok();
        let helpers: Vec<_> = (1..team.cores.min(8)).filter_map(spawn).collect();
        let mut backoff = Backoff::default();
        let fetched = (|| loop {
            for (holder, wants) in requests.by_ref().take(WINDOW - exchange.asked.len()) {
                exchange.ask(&mut team.link, holder, wants)?;
            }
            let was_waiting = !exchange.asked.is_empty();
            let busy = team.link.poll()? | exchange.serve(&mut team.link)?;
            let copied = copy_own().transpose()?.is_some();
            if !was_waiting && !copied {
                return Ok(());
            }
            exchange
                .asked
                .values()
                .try_for_each(|asked| team.link.check(asked.holder, asked.at))?;
            team.link.heartbeat();
            backoff.pause(busy || copied);
        })();
        let helped = helpers
            .into_iter()
            .try_for_each(|helper| helper.join().expect("a copy does not panic"));
        team.busy += started.elapsed();
        team.reduce_serving(fetched.and(helped), |(), ()| (), |all| all, &mut |link| {
            exchange.serve(link)
        })
    })
}

fn bytes(catalog: &Catalog, want: &Want<'_>) -> usize {
    want.into.region().len() * catalog.arrays[want.array].dtype.size()
}

/// Cuts wants along their holders' boxes. Ranks that have no copy spread over those that do.
fn by_holder<'w>(
    catalog: &Catalog,
    wants: Vec<Want<'w>>,
    rank: usize,
) -> BTreeMap<usize, Vec<Want<'w>>> {
    let (locator, mut by_holder) = (Locator::new(catalog), BTreeMap::<_, Vec<_>>::new());
    for Want { array, into } in wants {
        for (part, into) in into.cut(&locator.tiling(array)) {
            let holders = &part.holders;
            let holder = if holders.contains(&rank) {
                rank
            } else {
                holders[(rank + array) % holders.len()]
            };
            by_holder.entry(holder).or_default().push(Want { array, into });
        }
    }
    by_holder
}

/// Cuts wants into pieces that fit a message.
fn pieces<'w>(catalog: &Catalog, wants: Vec<Want<'w>>) -> impl Iterator<Item = Want<'w>> {
    wants.into_iter().flat_map(|Want { array, into }| {
        let slab =
            slab_shape(into.region().shape(), MESSAGE_BYTES / catalog.arrays[array].dtype.size());
        into.into_tiles(&slab).map(move |into| Want { array, into })
    })
}

struct Asked<'w> {
    holder: usize,
    at: Instant,
    wants: Vec<Want<'w>>,
}

struct Exchange<'a, 'w> {
    catalog: &'a Catalog,
    holdings: &'a Holdings<'a>,
    /// This rank's open requests, by number.
    asked: HashMap<u64, Asked<'w>>,
    /// Other ranks' requests: who asked, the number, and the body.
    owed: VecDeque<(usize, u64, Vec<u8>)>,
    count: u64,
}

impl<'w> Exchange<'_, 'w> {
    fn ask(
        &mut self,
        link: &mut Link,
        holder: usize,
        wants: Vec<Want<'w>>,
    ) -> Result<(), CommError> {
        let boxes: Vec<_> = wants.iter().map(|want| (want.array, want.into.region())).collect();
        self.count += 1;
        link.send(holder, sealed(encode(&boxes), self.count, REQUEST))?;
        self.asked.insert(self.count, Asked { holder, at: Instant::now(), wants });
        Ok(())
    }

    /// Takes in what has arrived, and answers one request. Returns whether there was any work.
    fn serve(&mut self, link: &mut Link) -> Result<bool, CommError> {
        let mut busy = false;
        while let Some((peer, message)) = link.take() {
            busy = true;
            self.accept(peer, message).map_err(|error| blame(link, error))?;
        }
        if link.unsent() < MOST_UNSENT
            && let Some((peer, number, request)) = self.owed.pop_front()
        {
            let reply = self.pack(&request).map_err(|error| blame(link, error))?;
            link.send(peer, sealed(reply, number, REPLY))?;
            busy = true;
        }
        Ok(busy)
    }

    fn accept(&mut self, peer: usize, mut message: Vec<u8>) -> Result<()> {
        let malformed = || Error::invalid(format!("rank {peer} sent a malformed piece"));
        let kind = message.pop().ok_or_else(malformed)?;
        let number = u64::from_le_bytes(*message.last_chunk().ok_or_else(malformed)?);
        message.truncate(message.len() - 8);
        if kind == REQUEST {
            self.owed.push_back((peer, number, message));
            return Ok(());
        }
        let (asked, mut rest) = (self.asked.remove(&number).ok_or_else(malformed)?, &message[..]);
        moving(|mover| {
            for want in asked.wants {
                let (dtype, region) =
                    (self.catalog.arrays[want.array].dtype, want.into.region().clone());
                let packed = rest.split_off(..bytes(self.catalog, &want)).ok_or_else(malformed)?;
                mover.put(&Block::dense(dtype, region, packed), want.into)?;
            }
            if rest.is_empty() { Ok(()) } else { Err(malformed()) }
        })
    }

    fn pack(&self, request: &[u8]) -> Result<Vec<u8>> {
        let block = |(array, region): (usize, Region)| {
            Ok(self.holdings.find(array, &region)?.narrow(region))
        };
        let blocks =
            decode::<Vec<_>>(request)?.into_iter().map(block).collect::<Result<Vec<_>>>()?;
        let len = blocks.iter().map(Block::byte_len).sum::<usize>();
        let mut reply = Vec::with_capacity(len + 9 + Link::SPARE_BYTES);
        if let Some(all) = blocks.iter().map(Block::as_bytes).collect::<Option<Vec<_>>>() {
            all.into_iter().for_each(|bytes| reply.extend_from_slice(bytes));
        } else {
            reply.resize(len, 0);
            pack(blocks.iter(), &mut reply)?;
        }
        Ok(reply)
    }
}

/// Breaks the channel for a failure of this rank's, since others may be waiting for its pieces.
pub(super) fn blame(link: &mut Link, error: Error) -> CommError {
    link.abort(format!("rank {}: {error}", link.rank()))
}

fn sealed(mut body: Vec<u8>, number: u64, kind: u8) -> Vec<u8> {
    body.extend(number.to_le_bytes());
    body.push(kind);
    body
}
