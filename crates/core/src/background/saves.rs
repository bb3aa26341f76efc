//! Saving in the background: one save at a time, on a channel of its own.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shardkeep_comm::Channel;

use super::arena::Arena;
use super::exit::finish_at_exit;
use super::pending::{PendingSave, PendingSaveExt};
use super::snapshot::Snapshot;
use crate::call::Call;
use crate::collective::Collective;
use crate::error::{Error, ErrorExt, ErrorKind, Result};
use crate::report::Report;
use crate::settings::Settings;
use crate::state::{Contents, StateOrError, contents_of};
use crate::workers::spawn_background;

const FOREGROUND_NOTE: &str =
    "saved in the foreground, because MPI was not started with MPI_THREAD_MULTIPLE";

/// The work of a save after the ranks have met. In place of contents it may get this rank's error.
pub(crate) trait Job:
    FnOnce(&mut Call<'_>, &Result<Contents<'_>>) -> Result<Report> + Send + 'static
{
}

impl<F: FnOnce(&mut Call<'_>, &Result<Contents<'_>>) -> Result<Report> + Send + 'static> Job for F {}

/// One communicator's background saves.
pub(crate) struct Background {
    channel: Arc<Channel>,
    /// The latest save until it is settled, with its thread if it has one.
    latest: Mutex<Option<(PendingSave, Option<JoinHandle<()>>)>>,
    spare: Arc<Mutex<Spare>>,
}

/// What one background save keeps for the next.
#[derive(Default)]
struct Spare {
    arena: Arena,
    /// This rank's share of the cores, which is known only after the ranks have met.
    cores: Option<usize>,
}

impl Background {
    pub(crate) fn new(channel: Channel) -> Self {
        Self { channel: Arc::new(channel), latest: Mutex::default(), spare: Arc::default() }
    }

    pub(crate) fn latest(&self) -> Option<PendingSave> {
        self.latest.lock().as_ref().map(|latest| latest.0.clone())
    }

    /// Whether the latest save has failed, and this rank's caller does not know yet.
    pub(crate) fn has_unseen_failure(&self) -> bool {
        self.latest().is_some_and(|save| save.unseen_failure().is_some())
    }

    /// Waits for the latest save, and returns its failure unless every rank has seen that already.
    /// Collective, but it sends messages only after a failure, which all ranks share.
    pub(crate) fn settle(&self, settings: &Settings) -> Result<()> {
        self.latest().iter().try_for_each(PendingSave::wait_quietly)?;
        let Some((save, thread)) = self.latest.lock().take() else { return Ok(()) };
        thread.map(JoinHandle::join);
        let unseen = save.unseen_failure();
        match save.wait() {
            Ok(_) => Ok(()),
            Err(error) if error.kind() == ErrorKind::Communication => Err(error),
            // A rank that has seen the failure may have left, and that must not hide the cause.
            Err(_) => Collective::new(&self.channel, settings.timeout)?
                .reduce(Ok(unseen.clone()), Option::or, |unseen| unseen?.map_or(Ok(()), Err))
                .map_err(|error| unseen.unwrap_or(error)),
        }
    }

    /// Copies `state`, and runs `job` on the copy. With `at_once`, runs it on `state` and waits.
    pub(crate) fn start(
        &self,
        settings: &Settings,
        state: StateOrError<'_, '_>,
        name: String,
        at_once: bool,
        job: impl Job,
    ) -> Result<PendingSave> {
        let (started, pending) = (Instant::now(), PendingSave::new());
        self.settle(settings)?;
        let settling = started.elapsed();
        let (rank, size) = (self.channel.rank(), self.channel.size());
        let contents = contents_of(state, rank, size, settings.timeout);
        let mut thread = None;
        if at_once || !self.channel.allows_threads() {
            let mut call = Call::open(&self.channel, settings, &name)?;
            let mut report = job(&mut call, &contents)?;
            report.notes.extend((!at_once).then(|| FOREGROUND_NOTE.to_owned()));
            call.recorder.began_earlier("previous", settling);
            pending.set_outcome(Ok(call.close("saved", report)?));
        } else {
            let Spare { arena, cores } = std::mem::take(&mut *self.spare.lock());
            let all_cores = || std::thread::available_parallelism().map_or(1, usize::from);
            let cores = settings.threads.or(cores).unwrap_or_else(all_cores);
            let snapshot = contents.and_then(|it| {
                Snapshot::take(it, state.map_or(Vec::new(), |it| it.owners()), arena, cores)
            });
            let (channel, spare, settings) =
                (self.channel.clone(), self.spare.clone(), settings.clone());
            let save = pending.clone();
            let work =
                SaveThread { channel, spare, settings, name, cores, save, started, settling };
            let spawned = spawn_background("shardkeep-save", || work.run(snapshot, job));
            thread =
                Some(spawned.map_err(|error| {
                    self.channel.abort(format!("cannot start a thread: {error}"))
                })?);
            finish_at_exit(&pending);
        }
        pending.add_stall(started.elapsed());
        *self.latest.lock() = Some((pending.clone(), thread));
        Ok(pending)
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.latest.get_mut().take().and_then(|latest| latest.1).map(JoinHandle::join);
    }
}

/// What a background thread needs for one save.
struct SaveThread {
    channel: Arc<Channel>,
    spare: Arc<Mutex<Spare>>,
    settings: Settings,
    name: String,
    cores: usize,
    save: PendingSave,
    started: Instant,
    /// The wait for the save before.
    settling: Duration,
}

impl SaveThread {
    fn run(self, mut snapshot: Result<Snapshot>, job: impl Job) {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.save_from(&mut snapshot, job)));
        let outcome =
            outcome.unwrap_or_else(|_| Err(self.channel.abort("its save panicked".into()).into()));
        if let Ok(snapshot) = snapshot {
            self.spare.lock().arena = snapshot.arena;
        }
        let failed = |error: Error| {
            let error = error.about(format!("{} failed in the background", self.name));
            tracing::error!(target: "shardkeep", "{error}");
            error
        };
        self.save.set_outcome(outcome.map_err(failed));
    }

    fn save_from(&self, snapshot: &mut Result<Snapshot>, job: impl Job) -> Result<Report> {
        let snapshot = snapshot.as_mut().map_err(|error| error.clone());
        let snapshot = snapshot.and_then(|it| it.complete(self.cores).map(|()| it));
        self.save.set_copied();
        let copying = self.started.elapsed();
        let mut call = Call::open(&self.channel, &self.settings, &self.name)?;
        call.recorder.began_earlier("copy", copying - self.settling);
        call.recorder.began_earlier("previous", self.settling);
        self.spare.lock().cores = Some(call.budget.cores);
        let report = job(&mut call, &snapshot.map(Snapshot::contents))?;
        call.recorder.stall = Some(self.save.add_stall(Duration::ZERO));
        call.close("saved", report)
    }
}
