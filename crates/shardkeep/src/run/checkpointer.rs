//! The training loop's side of a run.

use std::path::{Path, PathBuf};
use std::time::Instant;

use shardkeep_format::Commit;

use super::ballot::{Ballot, Polls};
use super::prune::prune_after;
use super::resume::resume;
use super::signals::Listener;
use super::{Best, Retention, Schedule, Step};
use crate::checkpoint::{Entry, Folder, Lineage, step_name, take_over};
use crate::error::ensure;
use crate::save::{anchored, describe, save};
use crate::state::Local;
use crate::team::Team;
use crate::{Communicator, Options, PendingSave, Report, Result, State};

/// Keeps a run folder: resumes from it, saves to it on a schedule, and prunes it. Every method but
/// `fence` and `request_stop` is collective.
///
/// ```
/// use shardkeep::{Checkpointer, Communicator, Layout, Retention, Schedule, State};
/// # let folder = tempfile::tempdir().unwrap();
/// # let (comm, run) = (Communicator::solo(), folder.path());
///
/// fn state(weight: &mut [f32]) -> State<'_> {
///     let mut state = State::new();
///     state.tensor("weight", weight, [4], Layout::whole());
///     state
/// }
///
/// let (schedule, retention) = (Schedule::new().every_steps(500), Retention::new().keep_last(2));
/// let mut checkpointer = Checkpointer::new(&comm, run, schedule, retention)?;
/// let mut weight = [0.0; 4];
/// let resumed = checkpointer.resume(&mut state(&mut weight))?;
/// for step in resumed.step + 1..=2000 {
///     weight[0] += 1.0;
///     if checkpointer.step(step, || state(&mut weight))?.stop {
///         break;
///     }
/// }
/// checkpointer.finish()?;
/// # assert_eq!(Vec::from_iter(shardkeep::list(run)?.iter().map(|it| it.step)), [1500, 2000]);
/// # Ok::<(), shardkeep::Error>(())
/// ```
pub struct Checkpointer<'a> {
    comm: &'a Communicator,
    options: Options,
    /// As the caller wrote it, which the ranks compare, and as it is used.
    name: PathBuf,
    run: PathBuf,
    schedule: Schedule,
    retention: Retention,
    polls: Polls,
    /// Whether this job may save here: it has loaded one of the run's checkpoints.
    has_resumed: bool,
    /// The last save's place in the run, once this job has taken the run over.
    last_commit: Option<Commit>,
    last_step: Option<u64>,
    last_save: Instant,
    is_asked_to_stop: bool,
    listener: Option<Listener>,
}

/// Where a run continues.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Resumed {
    /// The step that was loaded, or 0 in a new run.
    pub step: u64,
    /// The load's report, or `None` in a new run.
    pub report: Option<Report>,
}

/// What a step did.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
#[must_use = "the loop should end if `stop` is set"]
pub struct Stepped {
    /// The job was asked to stop, and this step is durable. It is the same on all ranks.
    pub stop: bool,
    /// The save that this step began.
    pub save: Option<PendingSave>,
}

impl Options {
    /// [`Checkpointer::new`] with these settings for all its saves and loads.
    pub fn checkpointer<'a>(
        &self,
        comm: &'a Communicator,
        run: impl AsRef<Path>,
        schedule: Schedule,
        retention: Retention,
    ) -> Result<Checkpointer<'a>> {
        let (name, listener) =
            (run.as_ref().to_owned(), (!schedule.ignores_signals).then(Listener::new));
        let mut team = Team::open(
            comm,
            self,
            &format!("a checkpointer for {} with {schedule:?} and {retention:?}", name.display()),
        )?;
        ensure!(!name.as_os_str().is_empty(), "the run's path is empty");
        schedule.check().and(retention.check())?;
        let polls = Polls::new(team.link.fork("steps"), self);
        Ok(Checkpointer {
            comm,
            options: self.clone(),
            run: anchored(&name),
            name,
            schedule,
            retention,
            polls: team.vote(polls)?,
            has_resumed: false,
            last_commit: None,
            last_step: None,
            last_save: Instant::now(),
            is_asked_to_stop: false,
            listener,
        })
    }
}

impl<'a> Checkpointer<'a> {
    /// A checkpointer over the folder `run`, which it leaves alone until its first save.
    pub fn new(
        comm: &'a Communicator,
        run: impl AsRef<Path>,
        schedule: Schedule,
        retention: Retention,
    ) -> Result<Self> {
        Options::new().checkpointer(comm, run, schedule, retention)
    }

    /// Loads the checkpoint that was committed last. In a new run it leaves the state as it is.
    ///
    /// If that checkpoint is damaged, all ranks fall back to the one before, with a warning. Any
    /// other failure is an error, and so is a run in which every checkpoint is damaged.
    pub fn resume(&mut self, state: &mut State<'_>) -> Result<Resumed> {
        self.load(None, state)
    }

    /// Like [`resume`](Self::resume), from the checkpoint of `step`, which must exist.
    pub fn resume_at(&mut self, step: u64, state: &mut State<'_>) -> Result<Resumed> {
        self.load(Some(step), state)
    }

    /// Call after each training step. If a save is due, it calls `state` and begins one.
    ///
    /// A failure of an earlier save is returned here, within two steps of it.
    pub fn step<'s>(
        &mut self,
        step: impl Into<Step>,
        state: impl FnOnce() -> State<'s>,
    ) -> Result<Stepped> {
        let (step, vote) = (step.into(), self.polls.read()?);
        if self.last_step.is_none() && self.last_commit.is_none() {
            self.on_run("a first step", |this, run| this.check_may_save(run))?;
        }
        if vote.has_failed {
            self.comm.background.settle(&self.options)?;
        }
        let before = self.last_step.replace(step.number).unwrap_or(0);
        let is_due = self.schedule.is_due(before, step) || vote.is_time;
        let save = (is_due || vote.is_stopping)
            .then(|| self.begin(step, &state(), vote.is_stopping))
            .transpose()?;
        if vote.is_stopping {
            self.is_asked_to_stop = false;
            self.listener.iter_mut().for_each(Listener::answer);
            return Ok(Stepped { stop: true, save });
        }
        let is_late = |interval| self.comm.rank() == 0 && self.last_save.elapsed() >= interval;
        self.polls.cast(Ballot {
            is_time: self.schedule.interval.is_some_and(is_late),
            is_stopping: self.is_asked_to_stop
                || self.listener.as_ref().is_some_and(Listener::is_signalled),
            has_failed: self.comm.background.has_unseen_failure(),
            places: [(step.number, step.is_epoch_end, self.comm.rank()); 2],
        });
        Ok(Stepped { stop: false, save })
    }

    /// Begins a save, whatever the schedule says.
    pub fn save(&mut self, step: impl Into<Step>, state: &State<'_>) -> Result<PendingSave> {
        self.begin(step.into(), state, false)
    }

    /// Waits until the latest save has let go of its [deferred](crate::Buffer::deferred) tensors.
    pub fn fence(&self) {
        self.comm.background.latest().iter().for_each(PendingSave::fence);
    }

    /// Does what a signal to this rank would: all ranks save and stop, within two steps.
    pub fn request_stop(&mut self) {
        self.is_asked_to_stop = true;
    }

    /// Waits for the latest save, and returns its failure. Dropping the checkpointer waits too, but
    /// can only leave a failure for the communicator's next save or load, or for the exit.
    pub fn finish(mut self) -> Result<()> {
        let vote = self.polls.read();
        // Ranks that are out of step may have saves in flight that the others never began.
        vote.and_then(|_| self.comm.background.settle(&self.options))
    }

    fn load(&mut self, step: Option<u64>, state: &mut State<'_>) -> Result<Resumed> {
        self.comm.background.settle(&self.options)?;
        let call = format!("a resume of {} at step {step:?}", self.name.display());
        let mut team = Team::open(self.comm, &self.options, &call)?;
        let report = resume(&mut team, &self.run, step, state)?
            .map(|report| team.close("resumed", report))
            .transpose()?;
        let step = report.as_ref().and_then(|report| report.step);
        (self.has_resumed, self.last_step, self.last_save) = (step.is_some(), step, Instant::now());
        Ok(Resumed { step: step.unwrap_or(0), report })
    }

    /// Does `work` on rank 0, for all.
    fn on_run<T: serde::Serialize + serde::de::DeserializeOwned>(
        &self,
        call: &str,
        work: impl FnOnce(&Self, Folder<'_>) -> Result<T>,
    ) -> Result<T> {
        let run = Folder { store: &*self.options.store, path: &self.run };
        Team::open(self.comm, &self.options, call)?.on_first(|| work(self, run))
    }

    fn check_may_save(&self, run: Folder<'_>) -> Result<()> {
        ensure!(run.summary()?.is_none(), "{} is one checkpoint, not a run", self.name.display());
        ensure!(
            self.has_resumed || !run.survey()?.iter().any(Entry::is_checkpoint),
            "{} has checkpoints that this job did not resume from; resume first, or use another folder",
            self.name.display()
        );
        Ok(())
    }

    /// Takes the run over, and returns the place in it that comes before this job's first save.
    fn claim(&self, run: Folder<'_>) -> Result<Commit> {
        self.check_may_save(run)?;
        let scored = run
            .survey()?
            .into_iter()
            .filter(|entry| entry.summary().is_some_and(|it| it.commit.metric.is_some()));
        let recorded = scored
            .max_by_key(Entry::order)
            .and_then(|entry| Some(entry.summary()?.commit.higher_is_better));
        let higher_is_better =
            self.retention.direction.map(|it| it == Best::Highest).or(recorded).unwrap_or(false);
        Ok(Commit { run_generation: take_over(run)?, higher_is_better, ..Commit::default() })
    }

    /// A save that the loop would wait for anyway needs no copy, so `at_once` makes it without one.
    fn begin(&mut self, step: Step, state: &State<'_>, at_once: bool) -> Result<PendingSave> {
        let last = self.last_commit.map_or_else(|| self.on_run("a first save", Self::claim), Ok)?;
        let commit = Commit { sequence: last.sequence + 1, metric: step.metric, ..last };
        self.last_commit = Some(commit);
        let (name, retention) = (step_name(step.number), self.retention.clone());
        let (call, path) = (describe(&self.name.join(&name)), self.run.join(name));
        let job = move |team: &mut Team<'_>, local: &Result<Local<'_>>| {
            let mut report = save(team, local, &path, Lineage::Owner(commit))?;
            // Leftovers come from earlier jobs, so with nothing to expire one pass is enough.
            let prunes = team.rank() == 0 && (!retention.keeps_all() || commit.sequence == 1);
            let failure = prunes
                .then(|| prune_after(team, &path, commit.run_generation, &retention).err())
                .flatten();
            report.notes.extend(team.collect(Ok(Vec::from_iter(
                failure.map(|error| format!("old checkpoints remain: {error}")),
            )))?);
            team.phase("prune");
            Ok(report)
        };
        let mut options = self.options.clone().step(step.number);
        (options.shared.only, options.shared.subtree) = (Vec::new(), None);
        let save = self.comm.background.start(
            &options,
            state,
            call,
            at_once || self.schedule.is_foreground,
            job,
        );
        self.last_save = Instant::now();
        save
    }
}

impl Drop for Checkpointer<'_> {
    fn drop(&mut self) {
        // After a failed vote, the save may be waiting for ranks that will only ever say goodbye.
        if self.polls.read().is_ok() {
            self.comm.background.latest().iter().for_each(PendingSave::wait_quietly);
        }
    }
}

impl std::fmt::Debug for Checkpointer<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Checkpointer")
            .field("run", &self.run)
            .field("schedule", &self.schedule)
            .field("retention", &self.retention)
            .finish_non_exhaustive()
    }
}
