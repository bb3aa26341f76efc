//! The commit protocol: claim the folder, make the data durable, publish the manifest, and sweep.
//!
//! A claim is an empty file that later becomes the manifest by a rename. A newer writer removes
//! older claims, so a writer that has been superseded has nothing left to rename.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use shardkeep_format::{Catalog, Commit, DataFile, Manifest, SaveId};
use shardkeep_store::Store;

use super::find::{has_manifest, is_absent, read_commit, read_manifest, step_folders};
use super::names::{MANIFEST, claim_id, claim_name, data_id, data_name};
use crate::engine::{Supply, files_of, write};
use crate::error::ensure;
use crate::team::{Team, joined};
use crate::{Error, ErrorKind, Report, Result};

const CLAIM_ATTEMPTS: usize = 16;

/// Writes the arrays of `catalog` from `supply`, and commits them in `folder`. Collective.
pub fn publish(
    team: &mut Team<'_>,
    folder: &Path,
    catalog: &Catalog,
    supply: &dyn Supply,
) -> Result<Report> {
    let store = &*team.options.store;
    let (id, is_new) = team.on_first(|| Folder { store, path: folder }.claim())?;
    let claim = Claim { folder: Folder { store, path: folder }, id, is_new };
    team.phase("claim");

    let plans = files_of(catalog, team.rank(), team.size());
    let files = write(team, catalog, supply, plans, folder, |rank, part| data_name(rank, id, part));
    team.phase("write");

    let mut is_settled = team.rank() != 0;
    let committed = team.reduce(files, joined, |files| {
        is_settled = true;
        files.and_then(|files| claim.commit(catalog, files)).map_err(|error| claim.give_up(error))
    });
    let (stored_bytes, stale): (u64, Vec<String>) =
        committed.map_err(|error| if is_settled { error } else { claim.give_up(error) })?;
    team.phase("commit");

    // The checkpoint stands whatever happens here, and the next save sweeps what this one leaves.
    let mine = stale.iter().skip(team.rank()).step_by(team.size());
    let swept = team.work(team.workers(), 0, mine, |(), name| claim.folder.remove(name).map(|_| 0));
    let mut notes = team.collect(Ok(swept
        .err()
        .into_iter()
        .map(|error| format!("old files remain: {error}"))
        .collect()))?;
    notes.truncate(1);
    team.phase("sweep");
    let (path, raw_bytes) = (Some(folder.to_owned()), catalog.raw_bytes());
    Ok(Report { path, step: catalog.step, raw_bytes, stored_bytes, notes, ..Report::default() })
}

#[derive(Clone, Copy)]
struct Folder<'a> {
    store: &'a dyn Store,
    path: &'a Path,
}

impl Folder<'_> {
    fn list(&self) -> Result<Vec<String>> {
        self.store.list(self.path).map_err(|error| Error::io("list", self.path, error))
    }

    /// Returns whether the file was there.
    fn remove(&self, name: &str) -> Result<bool> {
        let path = self.path.join(name);
        match self.store.remove(&path) {
            Err(error) if is_absent(&error) => Ok(false),
            outcome => outcome.map(|()| true).map_err(|error| Error::io("remove", &path, error)),
        }
    }

    fn sync(&self) -> Result<()> {
        self.store.sync_folder(self.path).map_err(|error| Error::io("sync", self.path, error))
    }

    /// The id of the committed save. A damaged manifest of ours has none, and may be replaced.
    fn committed(&self, names: &[String]) -> Result<Option<SaveId>> {
        match read_commit(self.store, self.path) {
            Err(error) if error.kind() == ErrorKind::Corrupt => {
                let has_magic = || {
                    read_manifest(self.store, self.path)
                        .is_ok_and(|it| it.is_some_and(|it| Manifest::has_magic(&it)))
                };
                ensure!(
                    names.iter().any(|name| data_id(name).is_some()) || has_magic(),
                    "{} is not a shardkeep manifest, so it will not be replaced",
                    self.path.join(MANIFEST).display()
                );
                Ok(None)
            }
            commit => Ok(commit?.map(|commit| commit.id)),
        }
    }

    /// Takes the next generation, and fences off older writers. Returns whether the folder is new.
    fn claim(&self) -> Result<(SaveId, bool)> {
        ensure!(!self.path.as_os_str().is_empty(), "the checkpoint's path is empty");
        let is_run =
            step_folders(self.store, self.path)?.iter().any(|it| has_manifest(self.store, &it.1));
        ensure!(
            !is_run,
            "{} is a run folder, whose checkpoints one of its own would hide",
            self.path.display()
        );
        let is_new = self
            .store
            .make_folder(self.path)
            .map_err(|error| Error::io("create the folder", self.path, error))?;
        for _ in 0..CLAIM_ATTEMPTS {
            let names = self.list()?;
            let ids = names.iter().filter_map(|name| data_id(name).or(claim_id(name)));
            let latest = ids.chain(self.committed(&names)?).max().unwrap_or_default();
            let nonce = RandomState::new().hash_one(std::process::id()) as u32;
            let id = SaveId { generation: latest.generation.saturating_add(1), nonce };
            let path = self.path.join(claim_name(id));
            self.store.create(&path, 0).map_err(|error| Error::io("create", &path, error))?;
            match self.fence(id) {
                Ok(true) => return Ok((id, is_new)),
                outcome => outcome.and(self.remove(&claim_name(id)))?,
            };
        }
        Err(self.superseded())
    }

    /// Removes older claims. Returns false if a newer writer has come meanwhile.
    fn fence(&self, id: SaveId) -> Result<bool> {
        let names = self.list()?;
        let claims: Vec<_> = names.iter().filter_map(|name| claim_id(name)).collect();
        for &older in claims.iter().filter(|&&other| other < id) {
            self.remove(&claim_name(older))?;
        }
        // Read after the listing, in which a claim that was being renamed may not appear.
        Ok(claims.into_iter().chain(self.committed(&names)?).all(|other| other <= id))
    }

    fn superseded(&self) -> Error {
        Error::new(
            ErrorKind::Superseded,
            format!("another job has begun saving to {}", self.path.display()),
        )
    }
}

struct Claim<'a> {
    folder: Folder<'a>,
    id: SaveId,
    is_new: bool,
}

impl Claim<'_> {
    /// Returns the size of the data, and the files of older saves.
    fn commit(&self, catalog: &Catalog, mut files: Vec<DataFile>) -> Result<(u64, Vec<String>)> {
        let Folder { store, path: folder } = self.folder;
        let mut names = self.folder.list()?;
        names.sort_unstable();
        // A listing on a network file system may lag, and opening by name does not.
        let is_unseen = |file: &&DataFile| {
            names.binary_search(&file.name).is_err()
                && store.open(&folder.join(&file.name)).is_err()
        };
        if let Some(file) = files.iter().find(is_unseen) {
            let message = format!(
                "rank 0 cannot see {}; all ranks must share the folder",
                folder.join(&file.name).display()
            );
            return Err(Error::new(ErrorKind::Io, message));
        }
        files.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        let time_ms =
            SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |it| it.as_millis() as u64);
        let commit = Commit { id: self.id, time_ms, ..Commit::default() };
        let manifest = Manifest { commit, catalog: catalog.clone(), files };
        let (bytes, pending) = (manifest.encode()?, folder.join(claim_name(self.id)));

        // The data files' names must be durable before a manifest that lists them can be.
        self.folder.sync()?;
        let publish = || -> io::Result<()> {
            let file = store.reopen(&pending)?;
            file.write_at(0, &bytes)?;
            file.finish(bytes.len() as u64)?;
            store.rename(&pending, &folder.join(MANIFEST))
        };
        publish().map_err(|error| Error::io("write", &folder.join(MANIFEST), error))?;
        self.folder.sync()?;
        names.retain(|name| data_id(name).is_some_and(|id| id < self.id));
        Ok((manifest.stored_bytes(), names))
    }

    /// Removes this save's files, if it is certain that no manifest names them.
    fn give_up(&self, error: Error) -> Error {
        let Folder { store, path } = self.folder;
        let error = match self.folder.remove(&claim_name(self.id)) {
            Ok(true) => error,
            // The claim has become the manifest, or another writer has removed it.
            Ok(false) => match read_commit(store, path) {
                Ok(commit) if commit.is_none_or(|commit| commit.id != self.id) => {
                    self.folder.superseded()
                }
                _ => return error.and("the new checkpoint is in place, but may not be durable"),
            },
            Err(_) => return error,
        };
        for name in self.folder.list().unwrap_or_default() {
            if data_id(&name) == Some(self.id) {
                self.folder.remove(&name).ok();
            }
        }
        if self.is_new {
            store.remove_folder(path).ok();
        }
        error
    }
}
