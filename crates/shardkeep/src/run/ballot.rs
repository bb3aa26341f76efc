//! The vote that ranks cast at one step and read at the next, so that neither step waits for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, bounded};
use serde::{Deserialize, Serialize};
use shardkeep_comm::Communicator as Channel;

use crate::error::ensure;
use crate::team::Team;
use crate::threads::spawn_beside;
use crate::threads::wait_for;
use crate::{Error, ErrorKind, Options, Result};

/// What one rank saw at a step, and then what any rank saw.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Ballot {
    pub(super) is_time: bool,
    pub(super) is_stopping: bool,
    pub(super) has_failed: bool,
    /// The lowest and highest (step, whether an epoch ends, rank), which must agree.
    pub(super) places: [(u64, bool, usize); 2],
}

impl Ballot {
    fn merge(self, other: Self) -> Self {
        Self {
            is_time: self.is_time || other.is_time,
            is_stopping: self.is_stopping || other.is_stopping,
            has_failed: self.has_failed || other.has_failed,
            places: [self.places[0].min(other.places[0]), self.places[1].max(other.places[1])],
        }
    }

    fn check(self) -> Result<Self> {
        let [low, high] = self.places;
        let say = |(step, is_end, rank): (u64, bool, usize)| {
            format!(
                "rank {rank} was at step {step}{}",
                if is_end { ", an epoch's end" } else { "" }
            )
        };
        ensure!(
            (low.0, low.1) == (high.0, high.1),
            "the ranks are out of step: {}, and {}",
            say(low),
            say(high)
        );
        Ok(self)
    }
}

pub(super) struct Polls {
    counter: Arc<Counter>,
    /// Absent where votes have to be counted on the caller's thread.
    thread: Option<Thread>,
    open: Option<Open>,
}

enum Open {
    Counted(Result<Ballot>),
    WithThread,
}

struct Thread {
    ballots: Sender<Ballot>,
    results: Receiver<Result<Ballot>>,
    handle: JoinHandle<()>,
}

struct Counter {
    channel: Channel,
    options: Options,
    /// A step may take any time, so the deadline runs only while the caller waits.
    is_awaited: AtomicBool,
}

impl Counter {
    fn count(&self, ballot: Ballot) -> Result<Ballot> {
        Team::join(&self.channel, &self.options)?.reduce_serving(
            Ok(ballot),
            Ballot::merge,
            |all| all?.check(),
            &mut |link| {
                if !self.is_awaited.load(Relaxed) {
                    link.renew();
                }
                Ok(false)
            },
        )
    }
}

impl Polls {
    pub(super) fn new(channel: Channel, options: &Options) -> Result<Self> {
        let has_thread = channel.size() > 1 && channel.allows_threads();
        let counter = Arc::new(Counter {
            channel,
            options: options.clone(),
            is_awaited: AtomicBool::new(!has_thread),
        });
        let spawn = || {
            let ((ballots, inbox), (outbox, results), counter) =
                (bounded(1), bounded(1), counter.clone());
            let serve =
                move || inbox.iter().for_each(|ballot| _ = outbox.send(counter.count(ballot)));
            spawn_beside("shardkeep-vote", serve).map(|handle| Thread { ballots, results, handle })
        };
        let failed =
            |error| Error::new(ErrorKind::Storage, format!("cannot start a thread: {error}"));
        let thread = has_thread.then(spawn).transpose().map_err(failed)?;
        Ok(Self { counter, thread, open: None })
    }

    /// The last vote must have been read.
    pub(super) fn cast(&mut self, ballot: Ballot) {
        self.open = Some(match &self.thread {
            Some(thread) => {
                self.counter.is_awaited.store(false, Relaxed);
                thread.ballots.send(ballot).ok();
                Open::WithThread
            }
            None => Open::Counted(self.counter.count(ballot)),
        });
    }

    /// The result of the open vote, or a blank one. It waits only for a rank that is a step behind.
    pub(super) fn read(&mut self) -> Result<Ballot> {
        self.counter.is_awaited.store(true, Relaxed);
        match (self.open.take(), &self.thread) {
            (Some(Open::Counted(result)), _) => result,
            (Some(Open::WithThread), Some(thread)) => {
                let result = wait_for(|tick| match thread.results.recv_timeout(tick) {
                    Err(RecvTimeoutError::Timeout) => None,
                    other => Some(other),
                });
                result.inspect_err(|_| self.open = Some(Open::WithThread))?.unwrap_or_else(|_| {
                    Err(self.counter.channel.abort("its vote panicked".into()).into())
                })
            }
            _ => Ok(Ballot::default()),
        }
    }
}

/// Sees the open vote through, since leaving in the middle of it would fail the other ranks.
impl Drop for Polls {
    fn drop(&mut self) {
        self.read().ok();
        // A vote is still open only after an interruption, and its thread then ends by itself.
        if let (None, Some(Thread { ballots, handle, .. })) = (&self.open, self.thread.take()) {
            drop(ballots);
            handle.join().ok();
        }
    }
}
