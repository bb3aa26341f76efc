//! From other ranks' GPUs to this rank's, over NCCL.
//!
//! Ranks first tell each other which boxes they want. Then, for each distance d that has any, every
//! rank receives from the rank d above it and sends to the one d below. Both ends cut the same list
//! of boxes into the same messages, and all take the distances in one order, so none can deadlock.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Instant;

use serde::{Deserialize, Serialize};
use shardkeep_comm::{Backoff, CommError, Link};
use shardkeep_cuda::{EXCHANGE_BYTES, Fabric};
use shardkeep_format::{Catalog, DType};
use shardkeep_layout::{Dims, Region, slab_shape};

use super::fabric::{drain, wait};
use super::transfer::blame;
use super::{Block, BlockMut, Holdings, Home, Want, batches, moving};
use crate::message::{decode, encode};
use crate::team::Team;
use crate::{Error, Result};

#[derive(Serialize, Deserialize)]
enum Message {
    /// Boxes of arrays, and whether each is wanted on a GPU.
    Ask(Vec<(usize, Region, bool)>),
    /// For each that has a GPU at either end, the order of dimensions in which it will be sent.
    Answer(Vec<Option<Dims>>),
}

/// A box to fill, and the dtype in which it is sent.
type Target<'w> = (DType, BlockMut<'w>);

/// What this rank sends and receives, by the other rank.
struct Plan<'a, 'w> {
    catalog: &'a Catalog,
    holdings: &'a Holdings<'a>,
    /// What is not in `incoming`, and so is left for the host.
    by_holder: &'a mut BTreeMap<usize, Vec<Want<'w>>>,
    /// The holders that have not answered yet.
    awaited: BTreeSet<usize>,
    outgoing: HashMap<usize, Vec<Block<'a>>>,
    incoming: HashMap<usize, Vec<Target<'w>>>,
}

/// Collective.
pub(super) fn relay(
    team: &mut Team<'_>,
    catalog: &Catalog,
    holdings: &Holdings<'_>,
    fabric: &mut dyn Fabric,
    by_holder: &mut BTreeMap<usize, Vec<Want<'_>>>,
) -> Result<()> {
    let (rank, size) = (team.rank(), team.size());
    let (awaited, outgoing, incoming) = Default::default();
    let mut plan = Plan { catalog, holdings, by_holder, awaited, outgoing, incoming };
    plan.ask(&mut team.link)?;
    let mine = BTreeSet::from_iter(plan.incoming.keys().map(|from| (from + size - rank) % size));
    let union = |left: BTreeSet<usize>, right| &left | &right;
    let distances =
        team.reduce_serving(Ok(mine), union, |all| all, &mut |link| plan.serve(link))?;
    if !distances.is_empty() {
        drain(team, fabric.device())?;
    }
    for distance in distances {
        let (to, from) = ((rank + size - distance) % size, (rank + distance) % size);
        let outgoing = (to, plan.outgoing.remove(&to).unwrap_or_default());
        let incoming = (from, plan.incoming.remove(&from).unwrap_or_default());
        exchange(team, fabric, outgoing, incoming).map_err(|error| blame(&mut team.link, error))?;
        // So no rank waits in NCCL, where nothing renews its deadline, for one that is still busy.
        team.vote(Ok(()))?;
    }
    Ok(())
}

impl Plan<'_, '_> {
    fn ask(&mut self, link: &mut Link) -> Result<(), CommError> {
        for (&holder, wants) in &*self.by_holder {
            let describe =
                |it: &Want<'_>| (it.array, it.into.region().clone(), it.into.device().is_some());
            link.send(holder, encode(&Message::Ask(wants.iter().map(describe).collect())))?;
            self.awaited.insert(holder);
        }
        let (since, mut backoff) = (Instant::now(), Backoff::default());
        while let Some(&holder) = self.awaited.first() {
            link.check(holder, since)?;
            link.heartbeat();
            backoff.pause(link.poll()? | self.serve(link)?);
        }
        Ok(())
    }

    fn serve(&mut self, link: &mut Link) -> Result<bool, CommError> {
        let Some((peer, message)) = link.take() else { return Ok(false) };
        let answer = decode(&message).and_then(|message| match message {
            Message::Ask(boxes) => self.offer(peer, boxes).map(Some),
            Message::Answer(orders) => self.expect(peer, orders).map(|()| None),
        });
        if let Some(answer) = answer.map_err(|error| blame(link, error))? {
            link.send(peer, encode(&answer))?;
        }
        Ok(true)
    }

    fn offer(&mut self, peer: usize, boxes: Vec<(usize, Region, bool)>) -> Result<Message> {
        let mut orders = Vec::with_capacity(boxes.len());
        for (array, region, is_for_device) in boxes {
            let block = self.holdings.find(array, &region)?.narrow(region);
            let order = (is_for_device || block.device().is_some()).then(|| block.order());
            self.outgoing
                .entry(peer)
                .or_default()
                .extend(order.as_ref().map(|it| block.permuted(it)));
            orders.push(order);
        }
        Ok(Message::Answer(orders))
    }

    fn expect(&mut self, peer: usize, orders: Vec<Option<Dims>>) -> Result<()> {
        let wants = self.by_holder.remove(&peer).filter(|wants| wants.len() == orders.len());
        let wants =
            wants.ok_or_else(|| Error::invalid(format!("rank {peer} sent a malformed answer")))?;
        for (want, order) in wants.into_iter().zip(orders) {
            let dtype = self.catalog.arrays[want.array].dtype;
            match order {
                Some(order) => {
                    self.incoming.entry(peer).or_default().push((dtype, want.into.permuted(&order)))
                }
                None => self.by_holder.entry(peer).or_default().push(want),
            }
        }
        self.awaited.remove(&peer);
        Ok(())
    }
}

/// Sends to one rank and receives from another, a message each way at a time.
fn exchange(
    team: &mut Team<'_>,
    fabric: &mut dyn Fabric,
    (to, outgoing): (usize, Vec<Block<'_>>),
    (from, incoming): (usize, Vec<Target<'_>>),
) -> Result<()> {
    let sources = outgoing
        .iter()
        .flat_map(|block| block.slabs(EXCHANGE_BYTES, usize::MAX).map(|it| block.narrow(it)));
    let targets = incoming.into_iter().flat_map(|(dtype, into)| {
        let slab = slab_shape(into.region().shape(), EXCHANGE_BYTES / dtype.size());
        into.into_tiles(&slab).map(move |into| (dtype, into))
    });
    let target_bytes = |(dtype, into): &Target<'_>| into.region().len() * dtype.size();
    let mut sent = batches(sources, EXCHANGE_BYTES, Block::byte_len);
    let mut received = batches(targets, EXCHANGE_BYTES, target_bytes);
    let (home, what) = (
        Home::Device(fabric.device()),
        format!("an exchange over NCCL, to rank {to} and from rank {from},"),
    );
    // The next place in one of the fabric's buffers.
    let place = |address: &mut usize, dtype: DType, region: &Region| {
        let start = std::mem::replace(address, *address + region.len() * dtype.size());
        // SAFETY: a batch fits a buffer, and the fabric is idle while its blocks live.
        unsafe { BlockMut::at(start as *mut u8, home, dtype, region.clone()) }
    };
    loop {
        let (sources, targets, [mut outbox, mut inbox]) =
            (sent.next(), received.next(), fabric.buffers());
        if sources.is_none() && targets.is_none() {
            return Ok(());
        }
        moving(|mover| {
            sources
                .iter()
                .flatten()
                .try_for_each(|it| mover.copy(it, place(&mut outbox, it.dtype(), it.region())))
        })?;
        fabric.exchange(
            sources.map(|all| (to, all.iter().map(Block::byte_len).sum())),
            targets.as_ref().map(|all| (from, all.iter().map(target_bytes).sum())),
        );
        wait(team, fabric, &what)?;
        moving(|mover| {
            targets.into_iter().flatten().try_for_each(|(dtype, into)| {
                mover.copy(&place(&mut inbox, dtype, into.region()).into_block(), into)
            })
        })?;
        team.link.heartbeat();
    }
}
