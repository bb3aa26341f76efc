//! The training loop's side of a run.

use std::path::{Path, PathBuf};
use std::time::Instant;

use shardkeep_format::Commit;

use super::ballot::{Ballot, Polls};
use super::claim::{Start, check_may_save, claim};
use super::prune::prune_after;
use super::resume::resume;
use super::signals::Listener;
use super::{Retention, Schedule, Step};
use crate::checkpoint::{Folder, Lineage, record_commit, step_name};
use crate::error::ensure;
use crate::options::Choice;
use crate::report::shout;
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
/// # assert_eq!(Vec::from_iter(shardkeep::ls(run)?.iter().map(|it| it.step)), [1500, 2000]);
/// # Ok::<(), shardkeep::Error>(())
/// ```
pub struct Checkpointer {
    options: Options,
    /// As the caller wrote it, which the ranks compare, and as it is used.
    name: PathBuf,
    run: PathBuf,
    schedule: Schedule,
    retention: Retention,
    polls: Polls,
    start: Option<Start>,
    /// The last save's place in the run, once this job has taken the run over.
    last_commit: Option<Commit>,
    last_step: Option<u64>,
    /// The latest step that came with a metric, so that saving it again does not lose that.
    last_metric: Option<(u64, f64)>,
    last_save: Instant,
    is_asked_to_stop: bool,
    listener: Option<Listener>,
    /// Last, so that it outlives the polls.
    comm: Communicator,
}

/// How a checkpointer ended.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Finished {
    /// The job was asked to stop too late for any step to answer. It is the same on all ranks.
    pub stop: bool,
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
    pub fn checkpointer(
        &self,
        comm: &Communicator,
        run: impl AsRef<Path>,
        schedule: Schedule,
        retention: Retention,
    ) -> Result<Checkpointer> {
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
            comm: comm.share(),
            options: self.clone(),
            run: anchored(&crate::checkpoint::expand_home(&mut team, &name)?),
            name,
            schedule,
            retention,
            polls: team.vote(polls)?,
            start: None,
            last_metric: None,
            last_commit: None,
            last_step: None,
            last_save: Instant::now(),
            is_asked_to_stop: false,
            listener,
        })
    }
}

impl Checkpointer {
    /// A checkpointer over the folder `run`, which it leaves alone until its first save.
    pub fn new(
        comm: &Communicator,
        run: impl AsRef<Path>,
        schedule: Schedule,
        retention: Retention,
    ) -> Result<Self> {
        Options::new().checkpointer(comm, run, schedule, retention)
    }

    /// Loads the checkpoint that was committed last. In a new run it leaves the state as it is.
    ///
    /// If that checkpoint is damaged, all ranks fall back to the one before, with a warning. Any
    /// other failure is an error, and so is a run that has committed and has nothing whole left.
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
        self.step_with_late_metric(step.into(), || (state(), None))
    }

    /// As [`step`](Self::step), for a metric that is costly to read, such as one on a GPU. It comes
    /// with the state, and so only if a save is due.
    #[doc(hidden)]
    pub fn step_with_late_metric<'s>(
        &mut self,
        step: Step,
        contents: impl FnOnce() -> (State<'s>, Option<f64>),
    ) -> Result<Stepped> {
        let (step, vote) = (self.with_metric(step), self.polls.read()?);
        let contents = || {
            let (state, metric) = contents();
            (step.metric(metric.or(step.metric)), state)
        };
        if self.last_step.is_none() && self.last_commit.is_none() {
            self.on_run("a first step", |run| check_may_save(run, self.start).map(drop))?;
        }
        let before = self.last_step.unwrap_or(0);
        ensure!(
            step.number >= before,
            "step {} comes after step {before}; continue from the resumed step, or resume from an earlier one",
            step.number
        );
        if vote.is_stopping {
            let (step, state) = contents();
            return self.stop(step, &state);
        }
        if vote.has_failed {
            self.comm.background.settle(&self.options)?;
        }
        let is_due = self.schedule.is_due(before, step) || vote.is_time;
        let save = is_due
            .then(contents)
            .map(|(step, state)| self.begin(step, &state, false))
            .transpose()?;
        // Not before, so that a save which could not begin is still due at the next step.
        self.last_step = Some(step.number);
        self.cast(step);
        Ok(Stepped { stop: false, save })
    }

    /// Begins a save, whatever the schedule says. It becomes the run's newest, whatever its step.
    pub fn save(&mut self, step: impl Into<Step>, state: &State<'_>) -> Result<PendingSave> {
        let step = self.with_metric(step.into());
        self.begin(step, state, false)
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
    pub fn finish(mut self) -> Result<Finished> {
        self.polls.read()?;
        self.comm.background.settle(&self.options)?;
        self.cast(Step::new(self.last_step.unwrap_or(0)));
        Ok(Finished { stop: self.polls.read()?.is_stopping })
    }

    fn with_metric(&mut self, step: Step) -> Step {
        self.last_metric = step.metric.map(|metric| (step.number, metric)).or(self.last_metric);
        step.metric(self.last_metric.filter(|it| it.0 == step.number).map(|it| it.1))
    }

    fn cast(&mut self, step: Step) {
        let is_late = |interval| self.comm.rank() == 0 && self.last_save.elapsed() >= interval;
        self.polls.cast(Ballot {
            is_time: self.schedule.interval.is_some_and(is_late),
            is_stopping: self.is_asked_to_stop
                || self.listener.as_ref().is_some_and(Listener::is_signalled),
            has_failed: self.comm.background.has_unseen_failure(),
            places: [(step.number, step.is_epoch_end, self.comm.rank()); 2],
        });
    }

    fn stop(&mut self, step: Step, state: &State<'_>) -> Result<Stepped> {
        // This is the job's last chance, so an earlier save's failure must not stand in its way.
        if let Err(error) = self.comm.background.settle(&self.options)
            && self.comm.rank() == 0
            && !self.options.is_quiet
        {
            shout("warning", error);
        }
        let save = self.begin(step, state, true)?;
        (self.is_asked_to_stop, self.last_step) = (false, Some(step.number));
        self.listener.iter_mut().for_each(Listener::answer);
        Ok(Stepped { stop: true, save: Some(save) })
    }

    fn load(&mut self, step: Option<u64>, state: &mut State<'_>) -> Result<Resumed> {
        self.comm.background.settle(&self.options)?;
        let call = format!("a resume of {} at step {step:?}", self.name.display());
        let mut team = Team::open(&self.comm, &self.options, &call)?;
        let run = Folder { store: &*self.options.store, path: &self.run };
        let newest = team.on_first(|| Ok(run.scan()?.newest()))?;
        let report = resume(&mut team, &self.run, step, state)?
            .map(|report| team.close("resumed", report))
            .transpose()?;
        let step = report.as_ref().and_then(|report| report.step);
        (self.start, self.last_step) = (step.map(|step| Start { step, newest }), step);
        // A job that goes back takes a new generation, which records where it starts.
        (self.last_commit, self.last_metric, self.last_save) = (None, None, Instant::now());
        Ok(Resumed { step: step.unwrap_or(0), report })
    }

    /// Does `work` on rank 0, for all.
    fn on_run<T: serde::Serialize + serde::de::DeserializeOwned>(
        &self,
        call: &str,
        work: impl FnOnce(Folder<'_>) -> Result<T>,
    ) -> Result<T> {
        let run = Folder { store: &*self.options.store, path: &self.run };
        Team::open(&self.comm, &self.options, call)?.on_first(|| work(run))
    }

    /// A save that the loop would wait for anyway needs no copy, so `at_once` makes it without one.
    fn begin(&mut self, step: Step, state: &State<'_>, at_once: bool) -> Result<PendingSave> {
        let first = || {
            self.on_run("a first save", |run| {
                claim(run, self.start, step.number, &self.retention, self.options.timeout)
            })
        };
        let last = self.last_commit.map_or_else(first, Ok)?;
        let commit = Commit { sequence: last.sequence + 1, metric: step.metric, ..last };
        self.last_commit = Some(commit);
        let (name, retention) = (step_name(step.number), self.retention.clone());
        let (call, path) = (describe(&self.name.join(&name)), self.run.join(name));
        let start = self.start.map_or(0, |it| it.step);
        let job = move |team: &mut Team<'_>, local: &Result<Local<'_>>| {
            let mut report = save(team, local, &path, Lineage::Owner(commit))?;
            let run = Folder { store: &*team.options.store, path: &path }.parent();
            let order = (commit.run_generation, commit.sequence, step.number);
            let unrecorded = (team.rank() == 0).then(|| record_commit(run, start, order).err());
            // Leftovers come from earlier jobs, so with nothing to expire one pass is enough.
            let prunes = team.rank() == 0 && (!retention.keeps_all() || commit.sequence == 1);
            let failure = prunes
                .then(|| prune_after(team, &path, commit.run_generation, &retention).err())
                .flatten();
            let notes = [
                unrecorded
                    .flatten()
                    .map(|error| format!("the run's generation file lacks this step: {error}")),
                failure.map(|error| format!("old checkpoints remain: {error}")),
            ];
            report.notes.extend(team.collect(Ok(notes.into_iter().flatten().collect()))?);
            team.phase("prune");
            Ok(report)
        };
        let mut options = self.options.clone().step(step.number);
        options.shared.choice = Choice::default();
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

impl Drop for Checkpointer {
    fn drop(&mut self) {
        // After a failed vote, the save may be waiting for ranks that will only ever say goodbye.
        if self.polls.read().is_ok() {
            self.comm.background.latest().iter().for_each(|save| _ = save.wait_quietly());
        }
    }
}

impl std::fmt::Debug for Checkpointer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Checkpointer")
            .field("run", &self.run)
            .field("schedule", &self.schedule)
            .field("retention", &self.retention)
            .finish_non_exhaustive()
    }
}
