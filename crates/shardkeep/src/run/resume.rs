//! Loading the newest checkpoint of a run that is whole.

use std::cmp::Reverse;
use std::ffi::OsString;
use std::io::Write;
use std::path::Path;

use serde::{Deserialize, Serialize};
use shardkeep_format::SaveId;

use crate::checkpoint::{Condition, Entry, Folder, Marker, passed_over};
use crate::load::load;
use crate::report::some_of;
use crate::team::Team;
use crate::{Error, ErrorKind, Report, Result, State};

/// A job that is being replaced may remove the checkpoint that its successor has chosen.
const ATTEMPTS: usize = 4;

#[derive(Serialize, Deserialize)]
struct Candidate {
    step: u64,
    path: OsString,
    /// Its save, or why its manifest cannot be read.
    id: Result<SaveId>,
    note: Option<String>,
}

/// `None` if the run has no checkpoint. Collective.
pub(super) fn resume(
    team: &mut Team<'_>,
    run: &Path,
    step: Option<u64>,
    state: &mut State<'_>,
) -> Result<Option<Report>> {
    let mut outcome = try_each(team, run, step, state);
    for _ in 1..ATTEMPTS {
        let Err(error) = &outcome else { break };
        if !matches!(error.kind(), ErrorKind::Superseded | ErrorKind::NotFound) {
            break;
        }
        // A run that had a checkpoint a moment ago is not a new run.
        outcome =
            try_each(team, run, step, state).transpose().unwrap_or(Err(error.clone())).map(Some);
    }
    outcome
}

fn try_each(
    team: &mut Team<'_>,
    run: &Path,
    step: Option<u64>,
    state: &mut State<'_>,
) -> Result<Option<Report>> {
    let (run, is_first) = (Folder { store: &*team.options.store, path: run }, team.rank() == 0);
    let mut damage = Vec::new();
    for Candidate { step, path, id, note } in team.on_first(|| candidates(run, step))? {
        let folder = run.at(path.as_ref());
        let marker = id.as_ref().ok().filter(|_| is_first).map(|id| Marker::Damaged.name(*id));
        // A marker only steers retention, so a run that cannot be written to resumes without it.
        match id.and_then(|_| load(team, state, folder.path)) {
            Ok(mut report) => {
                marker.map(|marker| folder.remove(&marker));
                report.notes.extend(note);
                if !damage.is_empty() {
                    let note = fallback_note(step, &damage, &report);
                    is_first.then(|| writeln!(std::io::stderr(), "shardkeep: warning: {note}"));
                    report.notes.insert(0, note);
                }
                return Ok(Some(Report { step: report.step.or(Some(step)), ..report }));
            }
            Err(error) if error.kind() == ErrorKind::Corrupt => {
                marker.map(|marker| folder.create(&marker).and_then(|_| folder.sync()));
                damage.push(error.to_string().lines().next().unwrap_or_default().to_owned());
            }
            Err(error) => {
                return Err(damage
                    .iter()
                    .fold(error, |error, line| error.and(format!("tried before it: {line}"))));
            }
        }
    }
    let all_damaged = Error::new(
        ErrorKind::Corrupt,
        format!("every checkpoint to resume from in {} is damaged", run.path.display()),
    );
    if damage.is_empty() { Ok(None) } else { Err(all_damaged.and(some_of(damage, "\n  "))) }
}

fn fallback_note(step: u64, damage: &[String], report: &Report) -> String {
    let mut note = format!("fell back to step {step}, because {}", some_of(damage, ", and "));
    if !report.missing.is_empty() {
        note +=
            &format!("; {} may hold parts of a damaged checkpoint", some_of(&report.missing, ", "));
    }
    note
}

/// The checkpoints to try, in order.
fn candidates(run: Folder<'_>, step: Option<u64>) -> Result<Vec<Candidate>> {
    if run.summary()?.is_some() {
        return Err(Error::invalid(format!(
            "{} is one checkpoint, not a run; load it, or name its parent",
            run.path.display()
        )));
    }
    let (mut entries, unreadable): (Vec<_>, Vec<_>) =
        run.survey()?.into_iter().filter(Entry::is_checkpoint).partition(|it| it.order().is_some());
    entries.sort_by_key(|entry| Reverse(entry.order()));
    // Their places in the order are lost, so each goes before the first checkpoint of a lower step.
    for entry in unreadable {
        entries.insert(
            entries.iter().position(|other| other.step <= entry.step).unwrap_or(entries.len()),
            entry,
        );
    }
    let mut note =
        entries.first().filter(|_| step.is_none()).and_then(|first| passed_over(&entries, first));
    if let Some(step) = step {
        let Some(at) = entries.iter().position(|entry| entry.step == step) else {
            let steps = some_of(entries.iter().map(|entry| entry.step), ", ");
            let others =
                if entries.is_empty() { "none at all".into() } else { format!("steps {steps}") };
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("{} has no checkpoint of step {step}; it has {others}", run.path.display()),
            ));
        };
        entries.drain(..at);
        entries.retain(|entry| entry.step <= step);
    }
    let candidate = |Entry { step, path, condition, .. }| match condition {
        Condition::Committed { summary, .. } => Some(Candidate {
            step,
            path: path.into(),
            id: Ok(summary.commit.id),
            note: note.take(),
        }),
        Condition::Unreadable(error) => {
            Some(Candidate { step, path: path.into(), id: Err(error), note: note.take() })
        }
        Condition::Foreign | Condition::Vacant => None,
    };
    Ok(entries.into_iter().filter_map(candidate).collect())
}
