//! Whether a job may begin to save into a run.

use std::time::Duration;

use shardkeep_format::Commit;

use super::retention::{BestMode, Retention};
use crate::checkpoint::{
    Folder, Position, ScannedRun, StepFolder, VisibilityWait, check_is_run, take_over,
};
use crate::error::{Error, ErrorExt, ErrorKind, Result, ensure};

const ATTEMPTS: usize = 16;

/// Where a job resumed.
#[derive(Clone, Copy)]
pub(super) struct Start {
    pub(super) step: u64,
    /// The order of the run's newest commit at that moment.
    pub(super) newest: Option<Position>,
}

pub(super) fn check_may_save(run: Folder<'_>, start: Option<Start>) -> Result<ScannedRun> {
    check_is_run(run)?;
    let scanned = run.scan()?;
    if start.is_none() {
        ensure!(
            !scanned.has_checkpoints(),
            "{} has checkpoints that this job did not resume from; resume first, or use another folder",
            run.path.display()
        );
        scanned.check_not_emptied(run)?;
    }
    Ok(scanned)
}

/// Takes the run over for a first save at `step`. Returns the place in the order before that save.
pub(super) fn begin_generation(
    run: Folder<'_>,
    start: Option<Start>,
    step: u64,
    retention: &Retention,
    timeout: Duration,
) -> Result<Commit> {
    let visibility = VisibilityWait::new(run.store, run.path, timeout);
    for _ in 0..ATTEMPTS {
        let scanned = check_may_save(run, start)?;
        check_not_behind(run, &scanned, start, step)?;
        let Some(run_generation) = take_over(run, &scanned, start.map(|it| it.step), visibility)?
        else {
            continue;
        };
        // This job may have stalled after the first check, while the owner went on.
        let scanned = run.scan()?;
        check_not_behind(run, &scanned, start, step)?;
        let higher_is_better = (retention.direction.map(|it| it == BestMode::Max))
            .or_else(|| recorded_direction(&scanned.entries))
            .unwrap_or(false);
        return Ok(Commit { run_generation, higher_is_better, ..Commit::default() });
    }
    let message = format!("other jobs keep taking over {}", run.path.display());
    Err(Error::new(ErrorKind::Superseded, message))
}

/// A job that is being replaced may still save as it exits, and must not undo its successor's work.
fn check_not_behind(
    run: Folder<'_>,
    scanned: &ScannedRun,
    start: Option<Start>,
    step: u64,
) -> Result<()> {
    let is_ahead =
        |entry: &&StepFolder| entry.order() > start.and_then(|it| it.newest) && entry.step > step;
    let Some(ahead) = scanned.entries.iter().rfind(is_ahead) else { return Ok(()) };
    let (step, run) = (ahead.step, run.path.display());
    let message = format!("another job has reached step {step} in {run} since this one resumed");
    Err(Error::new(ErrorKind::Superseded, message))
}

/// Whether higher metrics are better, as the newest checkpoint with a metric says.
fn recorded_direction(entries: &[StepFolder]) -> Option<bool> {
    let scored =
        entries.iter().filter(|entry| entry.summary().is_some_and(|it| it.commit.metric.is_some()));
    Some(scored.max_by_key(|entry| entry.order())?.summary()?.commit.higher_is_better)
}
