//! Waiting for a GPU, while this rank stays in touch with the others.

use std::time::Instant;

use shardkeep_comm::Backoff;
use shardkeep_cuda::{Device, Pending};

use crate::collective::Collective;
use crate::error::{Error, ErrorExt, ErrorKind, Result};

/// Waits until every rank's GPU is idle. Two NCCL communicators that run at once can deadlock, and
/// all ranks are in this call, so none will start another of the job's collectives. Collective.
pub(super) fn wait_until_idle(
    ranks: &mut Collective<'_>,
    device: &'static dyn Device,
) -> Result<()> {
    let pending = device.all_work().map_err(Error::from);
    let idle =
        pending.and_then(|mut it| wait_for_gpu(ranks, &mut *it, "the job's own work on the GPU"));
    let hint = "NCCL needs an idle GPU, and an exchange through the host does not";
    ranks.vote(idle).map_err(|error| error.and(hint))
}

/// Polls until `pending` is done, and sends heartbeats meanwhile. Not collective.
pub(super) fn wait_for_gpu(
    ranks: &mut Collective<'_>,
    pending: &mut dyn Pending,
    what: &str,
) -> Result<()> {
    let (since, timeout, mut backoff) = (Instant::now(), ranks.timeout, Backoff::default());
    while !pending.is_done()? {
        ranks.link.poll()?;
        ranks.link.heartbeat();
        ranks.link.check_neighbours(since)?;
        // A little longer than a rank may be silent, since that error would name the rank at fault.
        if since.elapsed() > timeout.saturating_add(timeout / 4) {
            let message = format!("{what} did not finish in {timeout:?}");
            return Err(Error::new(ErrorKind::Device, message));
        }
        backoff.pause(false);
    }
    Ok(())
}
