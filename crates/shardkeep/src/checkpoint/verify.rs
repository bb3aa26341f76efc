//! Reading and checking every byte of a checkpoint.

use std::collections::BTreeSet;
use std::path::Path;

use parking_lot::Mutex;
use shardkeep_format::{Catalog, Commit, DataFile, Manifest};
use shardkeep_store::{in_parallel, is_absent};

use super::find::manifest_of;
use super::{Checkpoint, Folder, MANIFEST};
use crate::engine::{Need, Reader, Source, batches, files_of};
use crate::team::Team;
use crate::{Error, ErrorKind, Result};

/// Past this many findings on one rank, more would tell nothing new.
const MOST_FINDINGS: usize = 20;

/// The damage that the ranks find, sharing the work. Collective. A failure that is not damage is an error.
pub fn verify(team: &mut Team<'_>, checkpoint: &Checkpoint) -> Result<Vec<Error>> {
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
    let files = (team.rank()..checkpoint.manifest.files.len()).step_by(team.size());
    let indexed = team.work(team.workers(), 0, files, |(), file| {
        note(checkpoint.index(file).map(drop)).map(|()| 0)
    });
    let checked =
        indexed.and_then(|()| check_chunks(team, checkpoint, (team.rank(), team.size()), &note));
    let all = team.collect(checked.map(|()| found.into_inner()))?;
    let distinct: BTreeSet<_> = all.iter().map(Error::to_string).collect();
    Ok(distinct.into_iter().map(|message| Error::new(ErrorKind::Corrupt, message)).collect())
}

/// Checks the files that this rank has just written, past this host's cache. Not collective.
pub(super) fn read_back(
    team: &mut Team<'_>,
    folder: &Path,
    catalog: &Catalog,
    files: &[DataFile],
) -> Result<()> {
    let manifest =
        Manifest { commit: Commit::default(), catalog: catalog.clone(), files: files.to_vec() };
    let written = Checkpoint::new(team, folder.to_owned(), manifest);
    let evict = |(): &mut (), file| written.open(file).map(|file| file.evict()).map(|()| 0);
    let evicted = team.work(1, 0, 0..files.len(), evict);
    evicted
        .and_then(|()| check_chunks(team, &written, (team.rank(), team.size()), &|outcome| outcome))
        .map_err(|error| match error.kind() {
            ErrorKind::Corrupt => {
                Error::new(ErrorKind::Storage, "the save reads back wrong, so it was not committed")
                    .and(error)
            }
            _ => error,
        })
}

/// Fails if a checkpoint lacks some of its data, as one does that is still being copied.
pub(crate) fn check_files_exist(folder: Folder<'_>) -> Result<()> {
    let Some(bytes) = folder.read(MANIFEST)? else { return Ok(()) };
    let files = Manifest::decode(&bytes).map_err(|error| folder.unreadable(error))?.files;
    let check = |DataFile { name, size, .. }| match folder.store.open(&folder.path.join(&name)) {
        Ok(file) if file.size() == size => Ok(()),
        // Its job has replaced or pruned it meanwhile.
        _ if folder.read(MANIFEST)?.as_ref() != Some(&bytes) => Ok(()),
        Err(error) if !is_absent(&error) => Err(Error::io("open", &folder.path.join(name), error)),
        _ => Err(Error::damaged(folder.path, format!("{name} is missing or cut short"))),
    };
    in_parallel(files, check).map(drop)
}

/// Checks all of a checkpoint on this rank, as far as its first damage. Not collective.
pub(crate) fn is_whole(team: &mut Team<'_>, folder: Folder<'_>) -> Result<bool> {
    let checkpoint = manifest_of(folder)
        .and_then(|bytes| Checkpoint::decode(team, folder.path.to_owned(), &bytes));
    match checkpoint
        .and_then(|checkpoint| check_chunks(team, &checkpoint, (0, 1), &|outcome| outcome))
    {
        Err(error) if error.kind() == ErrorKind::Corrupt => Ok(false),
        // Another pruner has removed it.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Superseded) => {
            Ok(false)
        }
        outcome => outcome.map(|()| true),
    }
}

/// Checks the chunks that `process` would write, and passes each batch's outcome through `judge`.
fn check_chunks(
    team: &mut Team<'_>,
    checkpoint: &Checkpoint,
    (process, processes): (usize, usize),
    judge: &(dyn Fn(Result<()>) -> Result<()> + Sync),
) -> Result<()> {
    let (reader, catalog, limit) =
        (Reader::new(checkpoint, team), checkpoint.catalog(), team.batch_bytes());
    let bytes = |need: &Need<'_>| reader.bytes(need.array, &need.tile);
    let jobs = files_of(catalog, process, processes).flat_map(|plan| {
        let holder = plan.rank;
        batches(
            plan.into_tiles().map(move |(array, tile)| Need { array, tile, holder, into: None }),
            limit,
            bytes,
        )
    });
    team.work(team.workers(), catalog.raw_bytes() / processes as u64, jobs, |scratch, needs| {
        let done = needs.iter().map(bytes).sum::<usize>() as u64;
        judge(reader.fetch(needs, scratch)).map(|()| done)
    })
}
