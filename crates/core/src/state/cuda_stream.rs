//! Ordering a call after the work that the job has queued on its GPUs.
//!
//! The host waits, so every private stream is ordered after that work, and no copy is left queued
//! behind a stream that hangs. A call's own copies are complete when it returns, which orders them
//! before whatever the job queues next.

use std::ptr::addr_eq;
use std::time::{Duration, Instant};

use shardkeep_comm::{Backoff, is_interrupted};
use shardkeep_cuda::Device;

use crate::error::{Error, ErrorExt, ErrorKind, Result, ensure};

/// One of the job's streams, which is live for as long as the buffer that names it.
#[derive(Clone, Copy)]
pub(super) struct CudaStreamHandle {
    pub(super) device: &'static dyn Device,
    pub(super) handle: usize,
}

impl PartialEq for CudaStreamHandle {
    fn eq(&self, other: &Self) -> bool {
        self.handle == other.handle && addr_eq(self.device, other.device)
    }
}

impl CudaStreamHandle {
    pub(super) fn wait(self, since: Instant, timeout: Duration) -> Result<()> {
        // SAFETY: the stream is live.
        let (mut work, mut backoff) =
            (unsafe { self.device.work_in(self.handle) }?, Backoff::default());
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
