//! Making the ranks' NCCL communicator, keeping it between calls, and giving it up.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shardkeep_comm::Backoff;
use shardkeep_cuda::{Device, Fabric, Pending};
use shardkeep_format::Catalog;

use super::{Holdings, Want, relay};
use crate::team::Team;
use crate::{Error, ErrorKind, Result};

/// Whether a call moves the GPUs' data over NCCL.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum Nccl {
    /// If the communicator has it.
    #[default]
    AsMade,
    /// It is made when it is first needed. If it cannot be, a note says why.
    IfPossible,
    /// As above, but that is an error.
    Required,
    /// Not even if the communicator has it.
    Never,
}

/// One communicator's. Only calls in the foreground use it, so it never runs beside the job's own.
#[derive(Default)]
pub(crate) struct SharedFabric {
    fabric: Mutex<Option<Box<dyn Fabric>>>,
    /// Why it could not be started. That may have taken long, so it is tried again only on demand.
    failure: Mutex<Option<String>>,
}

impl SharedFabric {
    /// Makes it, if the call's settings ask for that and some rank has a `device`. Collective.
    pub(crate) fn prepare(
        &self,
        team: &mut Team<'_>,
        device: Option<&'static dyn Device>,
    ) -> Result<()> {
        let wish = team.options.shared.nccl;
        if matches!(wish, Nccl::AsMade | Nccl::Never)
            || team.size() == 1
            || self.fabric.lock().is_some()
        {
            return Ok(());
        }
        match self.make(team, device)? {
            Some(obstacle) if wish == Nccl::Required => return Err(refusal(obstacle)),
            obstacle => team.notes.extend(
                obstacle
                    .map(|it| format!("GPU tensors went through the host, not over NCCL: {it}")),
            ),
        }
        Ok(())
    }

    /// Makes it, or fails. Collective.
    #[cfg(feature = "cuda")]
    pub(crate) fn require(&self, team: &mut Team<'_>, device: &'static dyn Device) -> Result<()> {
        self.make(team, Some(device))?.map_or(Ok(()), |obstacle| Err(refusal(obstacle)))
    }

    /// Returns what stands in the way. Where no rank has a device, nothing is made.
    fn make(
        &self,
        team: &mut Team<'_>,
        device: Option<&'static dyn Device>,
    ) -> Result<Option<String>> {
        let (rank, size) = (team.rank(), team.size());
        let mine =
            device.map(|it| (rank, it.identity(), it.check_fabric().err().map(|error| error.0)));
        let (is_needed, obstacle) =
            team.reduce(Ok(Vec::from_iter(mine)), crate::message::joined, |all| {
                all.map(|all| (!all.is_empty(), obstacle(all, size)))
            })?;
        let (Some(device), None) = (device, &obstacle) else {
            return Ok(obstacle.filter(|_| is_needed));
        };
        let known = self.failure.lock().clone();
        if known.is_some() && team.options.shared.nccl == Nccl::IfPossible {
            return Ok(known);
        }
        drain(team, device)?;
        let started = start(team, device);
        team.phase("nccl");
        match started {
            Ok(fabric) => (*self.fabric.lock(), *self.failure.lock()) = (Some(fabric), None),
            Err(error) if error.kind() == ErrorKind::Device => {
                *self.failure.lock() = Some(error.to_string())
            }
            Err(error) => return Err(error),
        }
        Ok(self.failure.lock().clone())
    }

    /// Fills and removes those of the wants that a GPU holds or is to hold. Collective.
    pub(super) fn relay(
        &self,
        team: &mut Team<'_>,
        catalog: &Catalog,
        holdings: &Holdings<'_>,
        by_holder: &mut BTreeMap<usize, Vec<Want<'_>>>,
    ) -> Result<()> {
        let mut kept = self.fabric.lock();
        let Some(fabric) = kept.as_deref_mut().filter(|_| team.options.shared.nccl != Nccl::Never)
        else {
            return Ok(());
        };
        let relayed = relay::relay(team, catalog, holdings, fabric, by_holder);
        // Dropping it aborts it, which frees a GPU that waits for a lost rank.
        kept.take_if(|_| {
            relayed.as_ref().is_err_and(|error| error.kind() == ErrorKind::Communication)
        });
        relayed
    }
}

/// Joins, and passes a byte round the ranks, since NCCL connects only when it first sends. Collective.
fn start(team: &mut Team<'_>, device: &'static dyn Device) -> Result<Box<dyn Fabric>> {
    let (rank, size) = (team.rank(), team.size());
    let id: Vec<u8> = team.on_first(|| Ok(device.new_fabric()?))?;
    let mut fabric = team.vote(device.join(&id, rank, size).map_err(Error::from))?;
    settle(team, &mut *fabric)?;
    fabric.exchange(Some(((rank + size - 1) % size, 1)), Some(((rank + 1) % size, 1)));
    settle(team, &mut *fabric).map(|()| fabric)
}

/// Polls and votes in turns, so that one rank's failure ends the others' wait and breaks nothing.
fn settle(team: &mut Team<'_>, fabric: &mut dyn Fabric) -> Result<()> {
    let (since, timeout) = (Instant::now(), team.options.timeout);
    loop {
        let mine = match fabric.is_done() {
            Ok(false) if since.elapsed() > timeout => {
                Err(Error::new(ErrorKind::Device, format!("NCCL did not start in {timeout:?}")))
            }
            polled => polled.map_err(Error::from),
        };
        if team.reduce(mine, |left, right| left && right, |all| all)? {
            return Ok(());
        }
        std::thread::sleep((since.elapsed() / 16).min(timeout / 16).min(Duration::from_millis(50)));
    }
}

fn refusal(obstacle: String) -> Error {
    Error::new(ErrorKind::Device, format!("NCCL cannot be used: {obstacle}"))
}

/// Given each rank that has a GPU, with its identity and why it has no NCCL.
fn obstacle(mut all: Vec<(usize, [u8; 16], Option<String>)>, size: usize) -> Option<String> {
    all.sort_unstable();
    if let Some(rank) = (0..size).find(|&rank| all.get(rank).is_none_or(|it| it.0 != rank)) {
        return Some(format!("rank {rank} has no tensor on a GPU"));
    }
    let mut users = HashMap::new();
    all.into_iter().find_map(|(rank, identity, lack)| match users.insert(identity, rank) {
        Some(first) => Some(format!("ranks {first} and {rank} share a GPU")),
        None => lack.map(|lack| format!("rank {rank}: {lack}")),
    })
}

/// Waits until every rank's GPU is idle. Two NCCL communicators that run at once can deadlock, and
/// all ranks are in this call, so none will start another of the job's collectives. Collective.
pub(super) fn drain(team: &mut Team<'_>, device: &'static dyn Device) -> Result<()> {
    let pending = device.mark_all().map_err(Error::from);
    let drained = pending.and_then(|mut it| wait(team, &mut *it, "the job's own work on the GPU"));
    team.vote(drained).map_err(|error| {
        error.and("NCCL needs an idle GPU, and an exchange through the host does not")
    })
}

/// Polls until `pending` is done, while it shows that this rank lives. Not collective.
pub(super) fn wait(team: &mut Team<'_>, pending: &mut dyn Pending, what: &str) -> Result<()> {
    let (since, timeout, mut backoff) = (Instant::now(), team.options.timeout, Backoff::default());
    while !pending.is_done()? {
        team.link.poll()?;
        team.link.heartbeat();
        team.link.check_neighbours(since)?;
        // A little longer than a rank may be silent, since that news would name the rank at fault.
        if since.elapsed() > timeout.saturating_add(timeout / 4) {
            return Err(Error::new(
                ErrorKind::Device,
                format!("{what} did not finish in {timeout:?}"),
            ));
        }
        backoff.pause(false);
    }
    Ok(())
}
