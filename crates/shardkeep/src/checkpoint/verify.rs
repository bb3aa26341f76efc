//! Reading and checking every byte of a checkpoint.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use super::Checkpoint;
use crate::engine::{Need, Reader, Source, batches, files_of};
use crate::team::Team;
use crate::{Error, ErrorKind, Result};

/// Past this many findings on one rank, more would tell nothing new.
const MOST_FINDINGS: usize = 20;

/// The damage that was found. It is empty if the checkpoint is whole.
pub type Verdict = Vec<Error>;

/// Shares the work among the ranks. Collective. A failure that is not damage is an error.
pub fn verify(team: &mut Team<'_>, checkpoint: &Checkpoint) -> Result<Verdict> {
    let (rank, size, catalog) = (team.rank(), team.size(), checkpoint.catalog());
    let found = Mutex::new(Vec::new());
    let note = |outcome: Result<()>| match outcome {
        Err(error) if error.kind() == ErrorKind::Corrupt => {
            let mut found = found.lock();
            if found.len() < MOST_FINDINGS && !found.contains(&error) {
                found.push(error);
            }
            Ok(())
        }
        outcome => outcome,
    };
    let files = (rank..checkpoint.manifest.files.len()).step_by(size);
    let indexed = team.work(team.workers(), 0, files, |(), file| {
        note(checkpoint.index(file).map(drop)).map(|()| 0)
    });

    let reader = Reader::new(checkpoint, team);
    let bytes = |need: &Need<'_>| reader.bytes(need.array, &need.tile);
    let limit = team.batch_bytes();
    let jobs = files_of(catalog, rank, size).flat_map(|plan| {
        let holder = plan.rank;
        batches(
            plan.into_tiles().map(move |(array, tile)| Need { array, tile, holder, into: None }),
            limit,
            bytes,
        )
    });
    let checked = indexed.and_then(|()| {
        team.work(team.workers(), catalog.raw_bytes() / size as u64, jobs, |scratch, needs| {
            let done = needs.iter().map(bytes).sum::<usize>() as u64;
            note(reader.fetch(needs, scratch)).map(|()| done)
        })
    });
    let all = team.collect(checked.map(|()| found.into_inner()))?;
    let distinct: BTreeSet<_> = all.iter().map(Error::to_string).collect();
    Ok(distinct.into_iter().map(|message| Error::new(ErrorKind::Corrupt, message)).collect())
}
