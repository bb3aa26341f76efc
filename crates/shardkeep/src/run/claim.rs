//! Whether a job may begin to save into a run.

use shardkeep_format::Commit;

use super::resume::check_is_run;
use super::{BestMode, Retention};
use crate::checkpoint::{Entry, Folder, take_over};
use crate::error::ensure;
use crate::{Error, ErrorKind, Result};

/// Where a job resumed.
#[derive(Clone, Copy)]
pub(super) struct Start {
    pub(super) step: u64,
    /// The order of the run's newest commit at that moment.
    pub(super) newest: Option<(u64, u64, u64)>,
}

/// Returns the run's entries.
pub(super) fn check_may_save(run: Folder<'_>, start: Option<Start>) -> Result<Vec<Entry>> {
    check_is_run(run)?;
    let entries = run.survey()?;
    ensure!(
        start.is_some() || !entries.iter().any(Entry::is_checkpoint),
        "{} has checkpoints that this job did not resume from; resume first, or use another folder",
        run.path.display()
    );
    Ok(entries)
}

/// Takes the run over for a first save at `step`. Returns the place in the order before that save.
pub(super) fn claim(
    run: Folder<'_>,
    start: Option<Start>,
    step: u64,
    retention: &Retention,
) -> Result<Commit> {
    let entries = check_may_save(run, start)?;
    // A job that is being replaced may still save on its way out, and must not undo its successor.
    let is_ahead =
        |entry: &&Entry| entry.order() > start.and_then(|it| it.newest) && entry.step > step;
    if let Some(ahead) = entries.iter().rfind(is_ahead) {
        let message = format!(
            "another job has reached step {} in {} since this one resumed",
            ahead.step,
            run.path.display()
        );
        return Err(Error::new(ErrorKind::Superseded, message));
    }
    let scored =
        entries.iter().filter(|entry| entry.summary().is_some_and(|it| it.commit.metric.is_some()));
    let recorded = scored
        .max_by_key(|entry| entry.order())
        .and_then(|entry| Some(entry.summary()?.commit.higher_is_better));
    let higher_is_better =
        retention.direction.map(|it| it == BestMode::Max).or(recorded).unwrap_or(false);
    let run_generation = take_over(run, &entries, start.map_or(0, |it| it.step))?;
    Ok(Commit { run_generation, higher_is_better, ..Commit::default() })
}
