//! The commands that judge: verify and diff.

use std::path::Path;

use serde_json::json;
use shardkeep::internal::{self, Checkpoint, Team};
use shardkeep::{Error, ErrorKind, Result};
use shardkeep_interop::{Difference, Stored};

use crate::output::{Output, bytes, counted};

/// How often `verify` starts again because a job has replaced what it was reading.
const ATTEMPTS: usize = 10;

/// The damage that was found, and what was checked.
type Verdict = (Vec<Error>, String);

pub(crate) fn verify(team: &mut Team<'_>, path: &Path, as_json: bool) -> Result<Output> {
    let (mut output, mut entries) = (Output::default(), Vec::new());
    // A job that keeps few checkpoints may prune all that were listed, and then has newer ones.
    for _ in 0..ATTEMPTS {
        for found in Stored::all_in(team, path)? {
            let verdict = match path.starts_with(&found) {
                true => Some(verify_stored(team, &found)?),
                false => verify_step(team, &found)?,
            };
            let Some((problems, checked)) = verdict else {
                output.notes.push(format!(
                    "skipped {}, which a job has removed or replaced",
                    found.display()
                ));
                continue;
            };
            let problems: Vec<_> = problems.iter().map(Error::to_string).collect();
            output.status |= u8::from(!problems.is_empty());
            output.text += &match problems.is_empty() {
                true => format!("{} is whole: checked {checked}\n", found.display()),
                false => problems.join("\n") + "\n",
            };
            entries.push(json!({"path": found.to_string_lossy(), "ok": problems.is_empty(), "problems": problems}));
        }
        if !entries.is_empty() {
            // A run whose steps are all whole may still have lost its last one.
            let notes = Stored::open(team, path).map(|it| it.notes().to_vec());
            output.notes.extend(notes.into_iter().flatten().filter(|_| output.status == 0));
            if as_json {
                let all = json!({"ok": output.status == 0, "checkpoints": entries});
                output.text = format!("{all:#}");
            }
            return Ok(output);
        }
    }
    let message =
        format!("each checkpoint of {} was pruned before it could be checked", path.display());
    Err(Error::new(ErrorKind::Superseded, message))
}

fn verify_stored(team: &mut Team<'_>, path: &Path) -> Result<Verdict> {
    damage_as_verdict(Stored::open(team, path).and_then(|stored| match stored {
        Stored::Checkpoint(checkpoint) => verify_checkpoint(team, &checkpoint),
        Stored::Foreign(foreign) => foreign.check(team).map(|checked| match checked {
            0 => (Vec::new(), "its structure only, since it has no checksums".into()),
            _ => (Vec::new(), format!("its structure, and the CRCs of {}", bytes(checked))),
        }),
    }))
}

/// `None` if the run's job removes the step meanwhile, or keeps replacing it.
fn verify_step(team: &mut Team<'_>, path: &Path) -> Result<Option<Verdict>> {
    let store = team.options.store().clone();
    for _ in 0..ATTEMPTS {
        let checked = Checkpoint::open(team, path).and_then(|it| verify_checkpoint(team, &it));
        match checked.as_ref().map_err(Error::kind) {
            Ok((problems, _)) if problems.is_empty() => return checked.map(Some),
            Err(ErrorKind::Communication) => return checked.map(Some),
            Err(ErrorKind::Superseded) => continue,
            Err(ErrorKind::NotFound) => break,
            _ => {}
        }
        // File systems differ in how they fail a read of a file that has been removed.
        return match team.on_first(|| internal::checkpoints_in(&*store, path).map(drop)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            _ => damage_as_verdict(checked).map(Some),
        };
    }
    Ok(None)
}

fn verify_checkpoint(team: &mut Team<'_>, checkpoint: &Checkpoint) -> Result<Verdict> {
    let files = counted(checkpoint.manifest.files.len(), "data file");
    let checked = format!("{} in {files}", bytes(checkpoint.manifest.stored_bytes()));
    Ok((internal::verify(team, checkpoint)?, checked))
}

fn damage_as_verdict(outcome: Result<Verdict>) -> Result<Verdict> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::Corrupt => Ok((vec![error], String::new())),
        outcome => outcome,
    }
}

pub(crate) fn diff(
    team: &mut Team<'_>,
    [a, b]: [&Path; 2],
    only: &[String],
    as_json: bool,
) -> Result<Output> {
    let (a, b) = (Stored::open_checked(team, a)?, Stored::open_checked(team, b)?);
    let (differences, compared) = shardkeep_interop::diff(team, [a.source(), b.source()], only)?;
    let paths = [&a, &b].map(|stored| stored.source().path().to_string_lossy());
    let text = if as_json {
        let entries: Vec<_> = differences.iter().map(to_json).collect();
        let identical = differences.is_empty();
        format!(
            "{:#}",
            json!({"identical": identical, "a": paths[0], "b": paths[1], "compared": compared, "differences": entries})
        )
    } else if differences.is_empty() {
        format!(
            "identical: {} and {} agree bit for bit in {}",
            paths[0],
            paths[1],
            counted(compared, "name")
        )
    } else {
        let lines: String = differences.iter().map(to_text).collect();
        let count = differences.chunk_by(|a, b| a.path == b.path).count();
        format!(
            "A: {}\nB: {}\n{lines}different: {count} of {}",
            paths[0],
            paths[1],
            counted(compared, "name")
        )
    };
    Ok(Output {
        text,
        notes: [a.notes(), b.notes()].concat(),
        status: u8::from(!differences.is_empty()),
    })
}

fn to_json(Difference { path, what, statistics }: &Difference) -> serde_json::Value {
    let mut entry = json!({"name": path.name(), "what": what});
    for (key, value) in json!(statistics).as_object().into_iter().flatten() {
        entry[key] = value.clone();
    }
    entry
}

fn to_text(Difference { path, what, statistics }: &Difference) -> String {
    let Some(found) = statistics else { return format!("{path}: {what}\n") };
    let indices: Vec<_> = found.first_indices.iter().map(|index| format!("{index:?}")).collect();
    let ([nan_a, nan_b], [inf_a, inf_b]) = (found.nan, found.inf);
    format!(
        "{path}: {what}, first at {}\n  largest difference {:.3e}; NaN: {nan_a} in A, {nan_b} in B; Inf: {inf_a} in A, {inf_b} in B\n",
        indices.join(", "),
        found.max_difference
    )
}
