//! From other ranks' GPUs to this rank's, over NCCL.
//!
//! Ranks first tell each other which boxes they want. Then, for each distance d that has any, every
//! rank receives from the rank d above it and sends to the one d below. Both ends cut the same list
//! of boxes into the same messages, and all take the distances in one order, so none can deadlock.

use std::collections::{BTreeSet, HashMap};
use std::mem::take;

use serde::{Deserialize, Serialize};
use shardkeep_comm::{Backoff, CommError, Link};
use shardkeep_cuda::{EXCHANGE_BYTES, NcclGroup};
use shardkeep_format::{Catalog, DType};
use shardkeep_layout::{Dims, Region, slab_shape};

use super::gpu_wait::{wait_for_gpu, wait_until_idle};
use super::host::ByHolder;
use crate::collective::{Collective, Request, Requests, Topic, abort};
use crate::error::{Result, ensure};
use crate::memory::{Block, BlockMut, Holdings, MemoryKind, Want, copying};
use crate::plan::batches;

/// Boxes of arrays that a rank wants, and whether each is wanted on a GPU.
#[derive(Serialize, Deserialize)]
struct WantedBoxes(Vec<(usize, Region, bool)>);

impl Request for WantedBoxes {
    const TOPIC: Topic = Topic::Nccl;
    const MOST_UNSENT: usize = usize::MAX;
    /// For each box that has a GPU at either end, the order of dimensions in which it will be sent.
    type Reply = Vec<Option<Dims>>;
}

/// A box to fill, and the dtype in which it is sent.
type Incoming<'w> = (DType, BlockMut<'w>);

/// What this rank sends and receives, by the other rank.
struct Routes<'a, 'w> {
    catalog: &'a Catalog,
    holdings: &'a Holdings<'a>,
    requests: Requests<WantedBoxes, (usize, Vec<Want<'w>>)>,
    /// What has no GPU at either end.
    for_host: &'a mut ByHolder<'w>,
    outgoing: HashMap<usize, Vec<Block<'a>>>,
    incoming: HashMap<usize, Vec<Incoming<'w>>>,
}

/// Fills and removes the wants that have a GPU at either end. Collective.
pub(super) fn fill_over_nccl(
    ranks: &mut Collective<'_>,
    catalog: &Catalog,
    holdings: &Holdings<'_>,
    group: &mut dyn NcclGroup,
    for_host: &mut ByHolder<'_>,
) -> Result<()> {
    let (rank, size, requests) = (ranks.rank(), ranks.size(), Requests::new());
    let (outgoing, incoming) = Default::default();
    let mut routes = Routes { catalog, holdings, requests, for_host, outgoing, incoming };
    routes.ask(&mut ranks.link)?;
    let mine = BTreeSet::from_iter(routes.incoming.keys().map(|from| (from + size - rank) % size));
    let union = |left: BTreeSet<usize>, right| &left | &right;
    let distances =
        ranks.reduce_serving(Ok(mine), union, |all| all, &mut |link| routes.serve(link))?;
    if !distances.is_empty() {
        wait_until_idle(ranks, group.device())?;
    }
    for distance in distances {
        let (to, from) = ((rank + size - distance) % size, (rank + distance) % size);
        let outgoing = (to, routes.outgoing.remove(&to).unwrap_or_default());
        let incoming = (from, routes.incoming.remove(&from).unwrap_or_default());
        exchange(ranks, group, outgoing, incoming)
            .map_err(|error| abort(&mut ranks.link, error))?;
        // So no rank waits in NCCL, where nothing renews its deadline, for one that is still busy.
        ranks.vote(Ok(()))?;
    }
    Ok(())
}

impl Routes<'_, '_> {
    /// Tells each holder which boxes this rank wants, and waits for the replies.
    fn ask(&mut self, link: &mut Link) -> Result<(), CommError> {
        for (holder, wants) in take(self.for_host) {
            let boxes = wants
                .iter()
                .map(|it| (it.array, it.into.region().clone(), it.into.device().is_some()));
            let request = (WantedBoxes(boxes.collect()), Vec::new());
            self.requests.ask(link, holder, request, Some((holder, wants)))?;
        }
        let mut backoff = Backoff::default();
        while self.requests.open_count() > 0 {
            self.requests.check(link)?;
            link.heartbeat();
            backoff.pause(link.poll()? | self.serve(link)?);
        }
        Ok(())
    }

    fn serve(&mut self, link: &mut Link) -> Result<bool, CommError> {
        let has_received = self.requests.receive(link, |(peer, wants), orders, _| {
            ensure!(wants.len() == orders.len(), "rank {peer} sent a malformed answer");
            for (want, order) in wants.into_iter().zip(orders) {
                let dtype = self.catalog.arrays[want.array].dtype;
                match order {
                    Some(order) => {
                        let into = want.into.permuted(&order);
                        self.incoming.entry(peer).or_default().push((dtype, into));
                    }
                    None => self.for_host.entry(peer).or_default().push(want),
                }
            }
            Ok(())
        })?;
        let Some(asked) = self.requests.admit(link, 1, |_| true)? else { return Ok(has_received) };
        let (outgoing, mut orders) = (self.outgoing.entry(asked.peer).or_default(), Vec::new());
        for (array, region, is_for_device) in &asked.request.0 {
            let block = self.holdings.block(*array, region).map_err(|error| abort(link, error))?;
            let order = (*is_for_device || block.device().is_some()).then(|| block.order());
            outgoing.extend(order.as_ref().map(|it| block.permuted(it)));
            orders.push(order);
        }
        asked.reply(link, orders, Vec::new()).map(|()| true)
    }
}

/// Sends to one rank and receives from another, a message each way at a time.
fn exchange(
    ranks: &mut Collective<'_>,
    group: &mut dyn NcclGroup,
    (to, outgoing): (usize, Vec<Block<'_>>),
    (from, incoming): (usize, Vec<Incoming<'_>>),
) -> Result<()> {
    let sources = outgoing
        .iter()
        .flat_map(|block| block.slabs(EXCHANGE_BYTES, usize::MAX).map(|it| block.narrow(it)));
    let targets = incoming.into_iter().flat_map(|(dtype, into)| {
        let slab = slab_shape(into.region().shape(), EXCHANGE_BYTES / dtype.size());
        into.into_tiles(&slab).map(move |into| (dtype, into))
    });
    let target_bytes = |(dtype, into): &Incoming<'_>| into.region().len() * dtype.size();
    let mut sent = batches(sources, EXCHANGE_BYTES, Block::byte_len);
    let mut received = batches(targets, EXCHANGE_BYTES, target_bytes);
    let (kind, what) = (
        MemoryKind::Device(group.device()),
        format!("an exchange over NCCL, to rank {to} and from rank {from},"),
    );
    // The next place in one of the group's buffers.
    let place = |address: &mut usize, dtype: DType, region: &Region| {
        let start = std::mem::replace(address, *address + region.len() * dtype.size());
        // SAFETY: a batch fits a buffer, and the group is idle while its blocks live.
        unsafe { BlockMut::at(start as *mut u8, kind, dtype, region.clone()) }
    };
    loop {
        let (sources, targets, [mut outbox, mut inbox]) =
            (sent.next(), received.next(), group.buffers());
        if sources.is_none() && targets.is_none() {
            return Ok(());
        }
        copying(|copier| {
            let mut all = sources.iter().flatten();
            all.try_for_each(|it| copier.copy(it, place(&mut outbox, it.dtype(), it.region())))
        })?;
        group.exchange(
            sources.map(|all| (to, all.iter().map(Block::byte_len).sum())),
            targets.as_ref().map(|all| (from, all.iter().map(target_bytes).sum())),
        );
        wait_for_gpu(ranks, group, &what)?;
        copying(|copier| {
            targets.into_iter().flatten().try_for_each(|(dtype, into)| {
                copier.copy(&place(&mut inbox, dtype, into.region()).into_block(), into)
            })
        })?;
        ranks.link.heartbeat();
    }
}
