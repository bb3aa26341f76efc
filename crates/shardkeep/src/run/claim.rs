//! Whether a job may begin to save into a run.

use std::time::Duration;

use shardkeep_format::Commit;

use super::resume::check_is_run;
use super::{BestMode, Retention};
use crate::checkpoint::{Entry, Folder, Order, Patience, Run, take_over};
use crate::error::ensure;
use crate::{Error, ErrorKind, Result};

const ATTEMPTS: usize = 16;

/// Where a job resumed.
#[derive(Clone, Copy)]
pub(super) struct Start {
    pub(super) step: u64,
    /// The order of the run's newest commit at that moment.
    pub(super) newest: Option<Order>,
}

pub(super) fn check_may_save(run: Folder<'_>, start: Option<Start>) -> Result<Run> {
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
pub(super) fn claim(
    run: Folder<'_>,
    start: Option<Start>,
    step: u64,
    retention: &Retention,
    timeout: Duration,
) -> Result<Commit> {
    let patience = Patience::new(run.store, run.path, timeout);
    for _ in 0..ATTEMPTS {
        let scanned = check_may_save(run, start)?;
        check_not_behind(run, &scanned, start, step)?;
        let Some(run_generation) = take_over(run, &scanned, start.map(|it| it.step), patience)?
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

/// A job that is being replaced may still save on its way out, and must not undo its successor.
fn check_not_behind(run: Folder<'_>, scanned: &Run, start: Option<Start>, step: u64) -> Result<()> {
    let is_ahead =
        |entry: &&Entry| entry.order() > start.and_then(|it| it.newest) && entry.step > step;
    let Some(ahead) = scanned.entries.iter().rfind(is_ahead) else { return Ok(()) };
    let message = format!(
        "another job has reached step {} in {} since this one resumed",
        ahead.step,
        run.path.display()
    );
    Err(Error::new(ErrorKind::Superseded, message))
}

/// Whether higher metrics are better, as the newest checkpoint with a metric says.
fn recorded_direction(entries: &[Entry]) -> Option<bool> {
    let scored =
        entries.iter().filter(|entry| entry.summary().is_some_and(|it| it.commit.metric.is_some()));
    Some(scored.max_by_key(|entry| entry.order())?.summary()?.commit.higher_is_better)
}
