//! Giving up on a system call that does not return.
//!
//! A call on a dead mount can be neither cancelled nor interrupted. So it runs on a helper thread,
//! which owns all that the call touches, and which can be left behind.

use std::cell::{Cell, RefCell};
use std::io::{Error, ErrorKind, Result};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use crate::waiting::{TICK, is_cancelled};

/// A healthy file system may take this long, however short the timeout is.
const LEAST_TIMEOUT: Duration = Duration::from_secs(5);
/// The time that a call has once it is cancelled, or just after another was given up. That keeps the
/// cleanup after a failure from taking a whole timeout for each of its steps.
const GRACE: Duration = Duration::from_secs(1);

/// Shared by all calls on one store, since any that finishes shows that the others are only queued.
#[derive(Debug)]
pub(super) struct Deadline {
    /// How long the file system may go without finishing any call.
    timeout: Duration,
    history: Mutex<History>,
}

#[derive(Debug, Default, Clone, Copy)]
struct History {
    last_finished: Option<Instant>,
    last_given_up: Option<Instant>,
}

type Job = Box<dyn FnOnce() + Send>;

thread_local! {
    /// This thread's helper, with its process, since a forked child has no threads.
    static HELPER: RefCell<Option<(u32, Sender<Job>)>> = const { RefCell::new(None) };
    static HELPERS_TIME: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// The CPU time that this thread has used, with that of the calls that were made for it.
pub fn cpu_time() -> Duration {
    let own = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    own + HELPERS_TIME.get()
}

fn take_helper() -> Option<Sender<Job>> {
    match HELPER.try_with(RefCell::take).ok()? {
        Some((process, helper)) if process == std::process::id() => return Some(helper),
        inherited => std::mem::forget(inherited),
    }
    let (helper, jobs) = channel::<Job>();
    let thread = std::thread::Builder::new().name("shardkeep-io".into()).stack_size(256 << 10);
    thread.spawn(|| jobs.into_iter().for_each(|job| job())).ok().map(|_| helper)
}

impl Deadline {
    pub(super) fn new(timeout: Duration) -> Self {
        Self { timeout: timeout.max(LEAST_TIMEOUT), history: Mutex::default() }
    }

    /// The result of `call`, unless it takes too long. It may then still take effect later.
    pub(super) fn run<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let Some(helper) = take_helper() else { return call() };
        let (started, (reply, result)) = (Instant::now(), channel());
        let job = move || {
            let (before, outcome) = (cpu_time(), call());
            reply.send((outcome, cpu_time() - before)).ok();
        };
        helper.send(Box::new(job)).ok();
        let history = || self.history.lock().unwrap_or_else(PoisonError::into_inner);
        let (mut silence, mut looked) = (Duration::ZERO, started);
        loop {
            match result.recv_timeout(TICK) {
                Ok((outcome, time)) => {
                    HELPERS_TIME.set(HELPERS_TIME.get() + time);
                    history().last_finished = Some(Instant::now());
                    HELPER.try_with(|own| own.replace(Some((std::process::id(), helper)))).ok();
                    return outcome;
                }
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(Error::other("the call panicked"));
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
            let History { last_finished, last_given_up } = *history();
            // Counted in ticks, so that the time for which the process was suspended is left out.
            silence = if last_finished > Some(looked) { TICK } else { silence + TICK };
            looked = Instant::now();
            let has_just_failed = last_given_up.is_some_and(|it| {
                it > started || Some(it) > last_finished && it.elapsed() < LEAST_TIMEOUT
            });
            let is_hopeless = is_cancelled() || has_just_failed;
            if silence > if is_hopeless { GRACE } else { self.timeout } {
                history().last_given_up = Some(looked);
                let why = format!("the file system has not answered for {:.0?}", started.elapsed());
                return Err(Error::new(ErrorKind::TimedOut, why));
            }
        }
    }
}
