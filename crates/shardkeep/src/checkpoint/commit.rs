//! The commit protocol: claim the folder, make the data durable, publish the manifest, and sweep.
//!
//! A claim is an empty file that later becomes the manifest. A newer writer revokes older claims, so
//! a writer that has been superseded has nothing left to promote.

use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use shardkeep_format::{Catalog, Commit, DataFile, Manifest, SaveId};
use shardkeep_store::{in_parallel, is_absent};

use super::folder::Folder;
use super::generation::Lineage;
use super::names::{MANIFEST, Marker, data_id, data_name, nonce, save_id};
use super::sight::{Patience, unshared};
use super::survey::{Condition, Entry};
use super::verify::read_back;
use crate::engine::{Supply, files_of, write};
use crate::error::ensure;
use crate::message::joined;
use crate::team::Team;
use crate::{Error, ErrorKind, Report, Result};

const CLAIM_ATTEMPTS: usize = 16;

/// Writes the arrays of `catalog` from `supply`, and commits them in `path`. Collective.
pub fn publish(
    team: &mut Team<'_>,
    path: &Path,
    catalog: &Catalog,
    supply: &dyn Supply,
    lineage: Lineage,
) -> Result<Report> {
    let folder = Folder { store: &*team.options.store, path };
    let timeout = team.options.timeout;
    let (id, is_new, first_path) = team.on_first(|| {
        let claim =
            Claim::take(folder, lineage, timeout).map_err(|it| lineage.explain(folder, it))?;
        Ok((claim.id, claim.is_new, path.as_os_str().to_owned()))
    })?;
    // A relative path may have been anchored in another working folder on each rank.
    let path = if team.options.shared.through_first { Path::new(&first_path) } else { path };
    let claim = Claim { folder, lineage, id, is_new };
    claim.check_seen(team)?;
    team.reach(path);
    team.phase("claim");

    let plans = files_of(catalog, team.rank(), team.size());
    let mut files =
        write(team, catalog, supply, plans, path, |rank, part| data_name(rank, id, part));
    team.phase("write");
    if team.options.verify == Some(true) {
        files = files.and_then(|files| read_back(team, path, catalog, &files).map(|()| files));
        team.phase("verify");
    }

    team.aftermath = Some("the folder holds either the new checkpoint or the earlier one, whole");
    let (mut is_settled, is_alone) = (team.rank() != 0, team.size() == 1);
    let committed = team.reduce(files, joined, |files| {
        is_settled = true;
        files
            .and_then(|files| claim.commit(catalog, files, timeout))
            .map_err(|error| claim.give_up(error))
    });
    let (stored_bytes, stale): (u64, Vec<String>) = committed
        .map_err(|error| if is_settled { error } else { claim.abandon(error, is_alone) })?;
    team.phase("commit");
    team.aftermath = Some("the new checkpoint is in place, and durable");

    // The checkpoint stands whatever happens here, and the next save sweeps what this one leaves.
    let sweepers = if team.options.shared.through_first { 1 } else { team.size() };
    let mine = stale.iter().skip(team.rank()).step_by(sweepers).filter(|_| team.rank() < sweepers);
    let mine = Vec::from_iter(mine).into_iter();
    let swept = team.work(team.workers(), 0, mine, |(), name| folder.remove(name).map(|()| 0));
    let note = swept.err().map(|error| format!("old files remain: {error}"));
    let notes = team.reduce(Ok(note), Option::or, |note| note)?.into_iter().collect();
    team.phase("sweep");
    let (path, raw_bytes) = (Some(path.to_owned()), catalog.raw_bytes());
    Ok(Report { path, step: catalog.step, raw_bytes, stored_bytes, notes, ..Report::default() })
}

pub(crate) fn now_ms() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |it| it.as_millis() as u64)
}

/// The id of the committed save, and the folder's names. A damaged manifest of ours has no id, and
/// may be replaced.
fn committed(folder: Folder<'_>) -> Result<(Option<SaveId>, Vec<String>)> {
    match folder.reexamine()? {
        (Condition::Committed { summary, .. }, names) => Ok((Some(summary.commit.id), names)),
        (Condition::Unreadable(error), _) if error.kind() != ErrorKind::Corrupt => Err(error),
        (Condition::Foreign, _) => Err(Error::invalid(format!(
            "{} is not a shardkeep manifest, so it will not be replaced",
            folder.path.join(MANIFEST).display()
        ))),
        (_, names) => Ok((None, names)),
    }
}

struct Claim<'a> {
    folder: Folder<'a>,
    lineage: Lineage,
    id: SaveId,
    /// Whether the folder was made for this save.
    is_new: bool,
}

impl<'a> Claim<'a> {
    /// Takes the folder's next generation, and fences off older writers.
    fn take(folder: Folder<'a>, lineage: Lineage, timeout: Duration) -> Result<Self> {
        ensure!(!folder.path.as_os_str().is_empty(), "the checkpoint's path is empty");
        let is_run = folder.survey(&folder.relist()?)?.iter().any(Entry::is_checkpoint);
        ensure!(
            !is_run,
            "{} is a run folder, whose checkpoints one of its own would hide",
            folder.path.display()
        );
        let is_hidden = folder.is_step() && folder.parent().summary().is_ok_and(|it| it.is_some());
        ensure!(
            !is_hidden,
            "{} is a checkpoint, which would hide steps saved in it",
            folder.parent().path.display()
        );
        lineage.check(folder)?;
        let (is_new, patience) =
            (folder.make()?, Patience::new(folder.store, folder.path, timeout));
        for _ in 0..CLAIM_ATTEMPTS {
            let (committed, names) = committed(folder)?;
            let latest = names
                .iter()
                .filter_map(|name| save_id(name))
                .chain(committed)
                .max()
                .unwrap_or_default();
            let id = SaveId { generation: latest.generation.saturating_add(1), nonce: nonce() };
            let claim = Self { folder, lineage, id, is_new };
            if !patience.create(folder, &Marker::Pending.name(id), &[])? {
                continue;
            }
            if claim.fence().map_err(|error| claim.give_up(error))? {
                return Ok(claim);
            }
            folder.remove(&Marker::Pending.name(id))?;
        }
        Err(superseded(folder))
    }

    /// Drops older claims. Returns false if a newer writer has come meanwhile.
    fn fence(&self) -> Result<bool> {
        let claims: Vec<_> =
            self.folder.relist()?.iter().filter_map(|name| Marker::Pending.id(name)).collect();
        self.lineage.check(self.folder)?;
        for &older in claims.iter().filter(|&&other| other < self.id) {
            self.folder.fence_off(older)?;
        }
        // Data files must never outlast a power cut without the claim that explains them.
        self.folder.sync()?;
        // Read after the listing, in which a claim that was being renamed may not appear.
        Ok(claims.into_iter().chain(committed(self.folder)?.0).all(|other| other <= self.id))
    }

    /// Refuses the save, before anything is written, unless every rank sees the claim. Collective.
    fn check_seen(&self, team: &mut Team<'_>) -> Result<()> {
        if team.size() == 1 || team.options.shared.through_first {
            return Ok(());
        }
        let (Folder { store, path }, rank) = (self.folder, team.rank());
        let claim = path.join(Marker::Pending.name(self.id));
        let patience = Patience::new(store, path, team.options.timeout);
        let is_dropped =
            || rank == 0 || store.open(&path.join(Marker::Dropped.name(self.id))).is_ok();
        let unseen = match patience.open(store, &claim, None, is_dropped) {
            Err(error) if is_absent(&error) => Ok(Some(rank)),
            opened => opened.map(|_| None).map_err(|error| Error::io("open", &claim, error)),
        };
        team.reduce(unseen, Option::or, |unseen| {
            let seen = unseen.and_then(|it| it.map_or(Ok(()), |rank| Err(unshared(rank, &claim))));
            seen.map_err(|error| self.give_up(error))
        })
    }

    /// Returns the size of the data, and the files of older saves.
    fn commit(
        &self,
        catalog: &Catalog,
        mut files: Vec<DataFile>,
        timeout: Duration,
    ) -> Result<(u64, Vec<String>)> {
        let Folder { store, path } = self.folder;
        let mut names = self.folder.relist()?;
        names.sort_unstable();
        // A listing on a network file system may lag more than opening by name does.
        let unlisted = files.iter().filter(|file| names.binary_search(&file.name).is_err());
        let patience = Patience::new(store, path, timeout);
        let pending = path.join(Marker::Pending.name(self.id));
        let is_dropped = || store.open(&pending).is_err_and(|error| is_absent(&error));
        in_parallel(unlisted.map(|file| path.join(&file.name)).collect(), |file| {
            patience.open(store, &file, None, is_dropped).map(drop).map_err(
                |error| match is_absent(&error) {
                    true => unshared(0, &file),
                    false => Error::io("open", &file, error),
                },
            )
        })?;
        files.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        let commit = Commit { id: self.id, ..self.lineage.commit(self.folder, now_ms())? };
        let manifest = Manifest { commit, catalog: catalog.clone(), files };
        let bytes = manifest.encode()?;

        // The data files' names must be durable before a manifest that lists them can be.
        self.folder.sync()?;
        let target = path.join(MANIFEST);
        store.promote(&pending, &target, &bytes).map_err(|error| match is_absent(&error) {
            true => superseded(self.folder),
            false => Error::io("write", &target, error),
        })?;
        self.folder.sync()?;
        names.retain(|name| save_id(name).is_some_and(|id| id < self.id));
        Ok((manifest.stored_bytes(), names))
    }

    /// For when no rank is writing.
    fn give_up(&self, error: Error) -> Error {
        self.lineage.explain(self.folder, self.abandon(error, true))
    }

    /// Removes this save's files, if it is certain that no manifest names them. Unless all ranks
    /// `have_stopped`, the marker stays, so that files which come late do not look like damage.
    fn abandon(&self, error: Error, have_stopped: bool) -> Error {
        let (folder, dropped) = (self.folder, Marker::Dropped.name(self.id));
        let error = match folder.revoke(self.id) {
            Ok(true) => error,
            // The claim has become the manifest, or another writer has dropped it.
            Ok(false) => match folder.summary() {
                Ok(summary) if summary.is_none_or(|it| it.commit.id != self.id) => {
                    superseded(folder)
                }
                _ => return error.and("the new checkpoint is in place, but may not be durable"),
            },
            Err(_) => {
                return error
                    .and("the folder holds either the new checkpoint or the earlier one, whole");
            }
        };
        let clean = || {
            if !have_stopped {
                folder.abort_uploads(self.id);
            }
            let names = folder.relist()?;
            // A power cut must not bring back the claim, or lose its marker, before the data has gone.
            folder.sync()?;
            folder.remove_all(names.iter().filter(|name| data_id(name) == Some(self.id)))?;
            folder.sync()?;
            if have_stopped { folder.remove(&dropped) } else { Ok(()) }
        };
        if clean().is_ok() && self.is_new {
            folder.store.remove_folder(folder.path).ok();
        }
        error
    }
}

fn superseded(folder: Folder<'_>) -> Error {
    Error::new(
        ErrorKind::Superseded,
        format!("another job has begun saving to {}", folder.path.display()),
    )
}
