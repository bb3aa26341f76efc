//! Which job owns a run folder, and where a commit stands in the run's order.
//!
//! A job creates its generation's file and then drops the claims that it finds. A writer creates its
//! claim and then looks for a higher generation. So one of the two always sees the other.

use shardkeep_format::{Commit, Manifest};
use shardkeep_store::in_parallel;

use super::folder::Folder;
use super::names::{MANIFEST, Marker, generation_name, generation_of, step_of};
use super::survey::Entry;
use crate::error::ensure;
use crate::{Error, ErrorKind, Result};

/// How a commit gets its place among a run's.
#[derive(Debug, Clone, Copy)]
pub enum Lineage {
    /// After all others, if the folder is a step of a run.
    Latest,
    /// That of the checkpoint which this one is a copy of.
    Kept(Commit),
    /// As given by the job that owns the run. The commit fails if another job has taken over.
    Owner(Commit),
}

impl Lineage {
    /// Fails if the writer into `folder` has lost its run.
    pub(super) fn check(&self, folder: Folder<'_>) -> Result<()> {
        match self {
            Self::Owner(commit) => {
                ensure!(
                    !folder.store.is_link(folder.path),
                    "{} is a link, perhaps into another run, so it will not be replaced",
                    folder.path.display()
                );
                check_owner(folder.parent(), commit.run_generation)
            }
            _ => Ok(()),
        }
    }

    /// The commit for `folder`, without its id.
    pub(super) fn commit(&self, folder: Folder<'_>, time_ms: u64) -> Result<Commit> {
        match *self {
            Self::Kept(commit) if commit.sequence > 0 => Ok(commit),
            Self::Owner(commit) => {
                // Plain saves into the run count on from the owner's, so the owner counts on from them.
                let (generation, last) = latest_in(folder.parent())?;
                let next =
                    if generation == commit.run_generation { last.saturating_add(1) } else { 0 };
                Ok(Commit { time_ms, sequence: commit.sequence.max(next), ..commit })
            }
            _ if folder.is_step() => {
                let (run_generation, last) = latest_in(folder.parent())?;
                Ok(Commit {
                    time_ms,
                    run_generation,
                    sequence: last.saturating_add(1),
                    ..Commit::default()
                })
            }
            _ => Ok(Commit { time_ms, ..Commit::default() }),
        }
    }
}

/// The highest generation and sequence in a run. It reads only the start of each manifest, since a
/// run may have thousands; a damaged number can only put the next commit further ahead.
fn latest_in(run: Folder<'_>) -> Result<(u64, u64)> {
    let steps = run.list()?.into_iter().filter(|name| step_of(name).is_some());
    let places = in_parallel(steps.collect(), |name| {
        let start = run.at(&run.path.join(name)).read_start(MANIFEST, 256)?;
        let commit = start.and_then(|start| Manifest::peek_commit(&start)).unwrap_or_default();
        Ok((commit.run_generation, commit.sequence))
    });
    places.map(|all| all.into_iter().max().unwrap_or_default())
}

fn generations(run: Folder<'_>) -> Result<Vec<u64>> {
    Ok(run.list()?.iter().filter_map(|name| generation_of(name)).collect())
}

pub(crate) fn check_owner(run: Folder<'_>, generation: u64) -> Result<()> {
    match generations(run)?.into_iter().all(|other| other <= generation) {
        true => Ok(()),
        false => Err(Error::new(
            ErrorKind::Superseded,
            format!("another job has taken over {}, so this one should end", run.path.display()),
        )),
    }
}

/// The latest generation, and the step that its job resumed from, which its file has as text.
pub(crate) fn latest_start(run: Folder<'_>) -> Result<Option<(u64, u64)>> {
    let Some(generation) = generations(run)?.into_iter().max() else { return Ok(None) };
    let text = run.read_start(&generation_name(generation), 32)?.unwrap_or_default();
    let step = str::from_utf8(&text).ok().and_then(|text| text.strip_suffix('\n')?.parse().ok());
    Ok(step.map(|step| (generation, step)))
}

/// Takes the run's next generation, for a job that continues from `step`. No save of an earlier
/// generation can commit after this. `surveyed` is what the caller has just found in the run.
pub(crate) fn take_over(run: Folder<'_>, surveyed: &[Entry], step: u64) -> Result<u64> {
    run.make()?;
    let known = generations(run)?;
    let latest = known.iter().copied().chain(surveyed.iter().map(Entry::generation)).max();
    let mut generation = latest.unwrap_or(0).saturating_add(1);
    while !run.create(&generation_name(generation), format!("{step}\n").as_bytes())? {
        generation = generation
            .checked_add(1)
            .ok_or_else(|| Error::damaged(run.path, "it has no generation left"))?;
    }
    run.sync()?;
    let entries = run.survey()?;
    // Checked after the listing, so that none of the listed claims is a newer job's.
    check_owner(run, generation)?;
    for entry in entries.iter().filter(|entry| !entry.is_link) {
        for id in entry.names.iter().filter_map(|name| Marker::Pending.id(name)) {
            run.at(&entry.path).fence_off(id)?;
        }
    }
    run.remove_all(known.into_iter().map(generation_name))?;
    Ok(generation)
}
