//! The commands on run folders: ls and prune.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::json;
use shardkeep::internal::{self, Pruned, Team};
use shardkeep::{Result, Retention, Saved};

use crate::arguments::Prune;
use crate::output::{Output, bytes, counted, table};

pub(crate) fn ls(team: &mut Team<'_>, run: &Path, as_json: bool) -> Result<Output> {
    let checkpoints = if team.rank() == 0 { team.options.ls(run) } else { Ok(Vec::new()) };
    let checkpoints = team.vote(checkpoints)?;
    let entry = |saved: &Saved| {
        json!({
            "step": saved.step,
            "path": saved.path.to_string_lossy(),
            "time": saved.time.and_then(timestamp),
            "metric": saved.metric,
            "world_size": saved.world_size,
            "stored_bytes": saved.stored_bytes,
            "is_newest": saved.is_newest,
            "is_best": saved.is_best,
            "problem": saved.problem,
        })
    };
    let row = |saved: &Saved| {
        let marks = [
            saved.is_newest.then_some("newest"),
            saved.is_best.then_some("best"),
            saved.problem.as_deref(),
        ];
        let cells = [
            Some(saved.step.to_string()),
            saved.time.and_then(timestamp),
            saved.world_size.map(|size| size.to_string()),
            saved.stored_bytes.map(bytes),
            saved.metric.map(|metric| format!("{:?}", metric as f32)),
            Some(Vec::from_iter(marks.into_iter().flatten()).join(", ")),
        ];
        cells.map(|cell| cell.unwrap_or_else(|| "-".into()))
    };
    let text = match (as_json, checkpoints.is_empty()) {
        (true, _) => {
            format!("{:#}", json!({"checkpoints": Vec::from_iter(checkpoints.iter().map(entry))}))
        }
        (false, true) => format!("{} has no checkpoints", run.display()),
        (false, false) => {
            table(["STEP", "COMMITTED", "RANKS", "SIZE", "METRIC", ""], checkpoints.iter().map(row))
                .trim_start()
                .to_owned()
        }
    };
    Ok(Output { text, ..Output::default() })
}

/// RFC 3339, which ends with the year 9999.
fn timestamp(time: SystemTime) -> Option<String> {
    (time < UNIX_EPOCH + Duration::from_secs(253_402_300_800))
        .then(|| humantime::format_rfc3339_seconds(time).to_string())
}

pub(crate) fn prune(team: &mut Team<'_>, arguments: &Prune) -> Result<Output> {
    let mut retention = Retention::new();
    retention =
        arguments.keep_last.iter().fold(retention, |it, &count| it.keep_last(count as usize));
    retention = arguments.keep_seconds.into_iter().fold(retention, Retention::keep_younger_than);
    retention = arguments.keep_every.into_iter().fold(retention, Retention::keep_every);
    retention =
        arguments.keep_best.iter().fold(retention, |it, &count| it.keep_best(count as usize));
    let pruned = match team.rank() {
        0 => internal::prune(team, &arguments.run, &retention, arguments.dry_run),
        _ => Ok(Pruned::default()),
    };
    let Pruned { removed, cleaned, kept } = team.vote(pruned)?;
    let [remove, keep] =
        if arguments.dry_run { ["would remove", "would keep"] } else { ["removed", "kept"] };
    let lines = |what: &str, paths: &[PathBuf]| {
        String::from_iter(paths.iter().map(|path| format!("{remove} {what}{}\n", path.display())))
    };
    let text = lines("", &removed)
        + &lines("leftovers in ", &cleaned)
        + &format!("{keep} {}", counted(kept, "checkpoint"));
    Ok(Output { text, ..Output::default() })
}
