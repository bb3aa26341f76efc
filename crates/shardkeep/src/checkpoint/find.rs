//! From a path to a manifest: in that folder, or in the newest checkpoint of a run.

use std::io;
use std::path::{Path, PathBuf};

use shardkeep_format::{Commit, FormatError, MAX_MANIFEST_BYTES, Manifest};
use shardkeep_store::Store;

use super::names::{MANIFEST, is_ours, step_of};
use crate::{Error, ErrorKind, Result};

/// Whether an error says that there is nothing at a path.
pub(crate) fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

/// The bytes of the manifest in `folder`, if it has one.
pub(crate) fn read_manifest(store: &dyn Store, folder: &Path) -> Result<Option<Vec<u8>>> {
    let path = folder.join(MANIFEST);
    let read = || {
        if store.open(&path)?.size() > MAX_MANIFEST_BYTES as u64 {
            return Ok(Err(Error::damaged(
                folder,
                format!("{MANIFEST} exceeds the limit of 1 GiB"),
            )));
        }
        store.read(&path, MAX_MANIFEST_BYTES).map(Ok)
    };
    match read() {
        Ok(bytes) => bytes.map(Some),
        Err(error) if is_absent(&error) => Ok(None),
        Err(error) => Err(Error::io("read", &path, error)),
    }
}

/// The commit of the manifest in `folder`, if it has one.
pub(crate) fn read_commit(store: &dyn Store, folder: &Path) -> Result<Option<Commit>> {
    let decode = |bytes: Vec<u8>| {
        Manifest::decode_commit(&bytes).map_err(|error| manifest_error(folder, error))
    };
    read_manifest(store, folder)?.map(decode).transpose()
}

pub(crate) fn manifest_error(folder: &Path, error: FormatError) -> Error {
    match error {
        FormatError::Invalid(why) => Error::damaged(folder, format!("{MANIFEST}: {why}")),
        FormatError::Unsupported(why) => {
            Error::new(ErrorKind::Unsupported, format!("cannot open {}: {why}", folder.display()))
        }
    }
}

/// A run's folders that are named for a step, in the order of their steps.
pub(crate) fn step_folders(store: &dyn Store, run: &Path) -> Result<Vec<(u64, PathBuf)>> {
    let names = match store.list(run) {
        Err(error) if is_absent(&error) => Vec::new(),
        names => names.map_err(|error| Error::io("list", run, error))?,
    };
    let mut folders: Vec<_> =
        names.iter().filter_map(|name| Some((step_of(name)?, run.join(name)))).collect();
    folders.sort();
    Ok(folders)
}

pub(crate) fn has_manifest(store: &dyn Store, folder: &Path) -> bool {
    !store.open(&folder.join(MANIFEST)).is_err_and(|error| is_absent(&error))
}

/// `path` if it is a checkpoint, and otherwise the checkpoints of the run there, by step.
pub fn checkpoints_in(store: &dyn Store, path: &Path) -> Result<Vec<PathBuf>> {
    if has_manifest(store, path) {
        return Ok(vec![path.to_owned()]);
    }
    let folders = step_folders(store, path)?.into_iter().map(|it| it.1);
    let folders: Vec<_> = folders.filter(|folder| has_manifest(store, folder)).collect();
    if folders.is_empty() { Err(not_found(store, path)) } else { Ok(folders) }
}

/// The checkpoint that `path` stands for, and notes on any that had to be passed over.
pub(crate) fn newest(store: &dyn Store, path: &Path) -> Result<(PathBuf, Vec<String>)> {
    let mut folders = checkpoints_in(store, path)?;
    if folders.len() == 1 {
        return Ok((folders.remove(0), Vec::new()));
    }
    let (mut readable, mut notes) = (Vec::new(), Vec::new());
    for (position, folder) in folders.iter().enumerate() {
        match read_commit(store, folder) {
            Ok(commit) => {
                readable.extend(commit.map(|it| (it.run_generation, it.sequence, position)))
            }
            // Its place in the order is lost, so its step has to tell whether it was the newest.
            Err(error) if error.kind() == ErrorKind::Corrupt && position + 1 < folders.len() => {
                notes.push(error.to_string())
            }
            Err(error) => return Err(error),
        }
    }
    let (.., position) = readable.into_iter().max().ok_or_else(|| not_found(store, path))?;
    Ok((folders.swap_remove(position), notes))
}

pub(crate) fn not_found(store: &dyn Store, path: &Path) -> Error {
    let why = match store.list(path) {
        Ok(names) if names.iter().any(|name| is_ours(name)) => {
            format!("it has data files but no {MANIFEST}, so the save or the copy did not finish")
        }
        Ok(_) => format!("it has no {MANIFEST}, and no step-* folder with one"),
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => {
            "it is a file, and a checkpoint is a folder".into()
        }
        Err(_) => "it does not exist".into(),
    };
    Error::new(ErrorKind::NotFound, format!("no checkpoint at {}: {why}", path.display()))
}
