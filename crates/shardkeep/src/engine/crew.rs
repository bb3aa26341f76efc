//! Worker threads for one phase of a call.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crossbeam::channel::{RecvTimeoutError, bounded};
use parking_lot::Mutex;
use shardkeep_comm::Backoff;

use crate::team::Team;
use crate::{Error, ErrorKind, Result};

impl Team<'_> {
    /// Shows all that `work` does as one stretch of progress, of `total` bytes.
    pub fn as_one<T>(&mut self, total: u64, work: impl FnOnce(&mut Self) -> T) -> T {
        self.stretch = Some((0, total));
        let result = work(self);
        self.stretch = None;
        result
    }

    /// Does `jobs` on up to `workers` threads, each with an `S` of its own. A job returns its share
    /// of `total` bytes. Not collective: this thread only tells the others that the rank progresses.
    pub fn work<J: Send, S: Default>(
        &mut self,
        workers: usize,
        total: u64,
        jobs: impl Iterator<Item = J> + Send,
        work: impl Fn(&mut S, J) -> Result<u64> + Sync,
    ) -> Result<()> {
        let started = Instant::now();
        let mut jobs = jobs.fuse().enumerate();
        let first: Vec<_> = jobs.by_ref().take(workers).collect();
        let workers = first.len();
        let jobs = Mutex::new(first.into_iter().chain(jobs));
        let (stop, pulse, bytes_done) =
            (AtomicBool::new(false), self.pulse.clone(), AtomicU64::new(0));
        pulse.store(0, Relaxed);
        let failures = Mutex::new(Vec::new());
        let fail = |number: usize, error: Error| {
            stop.store(true, Relaxed);
            failures.lock().push((number, error));
        };
        let worker = || {
            let mut own = S::default();
            while !stop.load(Relaxed) {
                let Some((number, job)) = jobs.lock().next() else { break };
                match work(&mut own, job) {
                    Ok(bytes) => drop(bytes_done.fetch_add(bytes, Relaxed)),
                    Err(error) => fail(number, error),
                }
                pulse.fetch_add(1, Relaxed);
            }
        };
        std::thread::scope(|scope| {
            let (running, all_ended) = bounded::<()>(0);
            for running in vec![running; workers] {
                let thread = std::thread::Builder::new().name("shardkeep".into());
                if let Err(error) = thread.spawn_scoped(scope, || (worker(), drop(running))) {
                    fail(
                        0,
                        Error::new(ErrorKind::Storage, format!("cannot start a thread: {error}")),
                    );
                }
            }
            let tick = (self.options.timeout / 16).min(Duration::from_millis(100));
            let (mut seen, mut shown, mut backoff) = (0, Instant::now(), Backoff::default());
            let wait = if self.courier.is_some() { Duration::ZERO } else { tick };
            while all_ended.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
                let polled = match &mut self.courier {
                    Some(courier) => courier.pump(&mut self.link),
                    None => self.link.poll().map(|_| true),
                };
                backoff.pause(polled == Ok(true));
                if let Err(error) = polled
                    && !stop.swap(true, Relaxed)
                {
                    fail(0, error.into());
                }
                // A rank whose I/O hangs must fall silent, so that the others give up on it.
                if std::mem::replace(&mut seen, pulse.load(Relaxed)) != seen {
                    self.link.heartbeat();
                }
                if let Some(progress) = self.options.progress.as_ref().filter(|_| total > 0)
                    && shown.elapsed() >= tick
                {
                    shown = Instant::now();
                    let (earlier, total) = self.stretch.unwrap_or((0, total));
                    progress(earlier + bytes_done.load(Relaxed), total);
                }
            }
        });
        self.stretch.iter_mut().for_each(|stretch| stretch.0 += bytes_done.load(Relaxed));
        self.busy += started.elapsed();
        failures.into_inner().into_iter().min_by_key(|it| it.0).map_or(Ok(()), |it| Err(it.1))
    }
}
