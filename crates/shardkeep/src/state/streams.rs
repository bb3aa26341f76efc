//! Ordering a call after the work that the job has queued on its GPUs.
//!
//! The host waits, so every private stream is ordered after that work, and no copy is left queued
//! behind a stream that hangs. A call's own copies are complete when it returns, which orders them
//! before whatever the job queues next.

use std::ptr::addr_eq;
use std::time::{Duration, Instant};

use shardkeep_comm::{Backoff, is_interrupted};
use shardkeep_cuda::Device;

use super::{Entry, State};
use crate::error::ensure;
use crate::{Error, ErrorKind, Result};

/// One of the job's streams, which is live for as long as the buffer that names it.
#[derive(Clone, Copy)]
pub(super) struct Stream {
    pub(super) device: &'static dyn Device,
    pub(super) handle: usize,
}

impl State<'_> {
    /// Call it on the caller's thread, since a default stream may be that thread's own.
    pub(super) fn wait_for_streams(&self, timeout: Duration) -> Result<()> {
        let (mut waited, since) = (Vec::<Stream>::new(), Instant::now());
        for (path, entry, _) in &self.entries {
            let Entry::Tensor(tensor) = entry else { continue };
            for (buffer, _) in tensor.buffers() {
                let Some(Ok(stream)) = buffer.stream else { continue };
                if !waited
                    .iter()
                    .any(|it| it.handle == stream.handle && addr_eq(it.device, stream.device))
                {
                    stream.wait(since, timeout).map_err(|error| error.about(path))?;
                    waited.push(stream);
                }
            }
        }
        Ok(())
    }
}

impl Stream {
    fn wait(self, since: Instant, timeout: Duration) -> Result<()> {
        // SAFETY: the stream is live.
        let (mut work, mut backoff) =
            (unsafe { self.device.mark(self.handle) }?, Backoff::default());
        while !work.is_done()? {
            ensure!(!is_interrupted(), "the wait for its stream was interrupted");
            if since.elapsed() > timeout {
                let gpu = self.device.ordinal();
                let message =
                    format!("the work in its stream on GPU {gpu} did not finish in {timeout:?}");
                return Err(Error::new(ErrorKind::Device, message)
                    .and("one of the job's own collectives may be waiting for a lost rank"));
            }
            backoff.pause(false);
        }
        Ok(())
    }
}
