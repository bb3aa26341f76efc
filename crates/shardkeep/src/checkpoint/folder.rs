//! One folder of a store, with errors that name their files.

use std::io;
use std::path::Path;

use shardkeep_format::{FormatError, MAX_MANIFEST_BYTES, Manifest, Summary};
use shardkeep_store::Store;

use super::names::{MANIFEST, step_of};
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Copy)]
pub(crate) struct Folder<'a> {
    pub(crate) store: &'a dyn Store,
    pub(crate) path: &'a Path,
}

/// Whether an error says that there is nothing at a path.
pub(crate) fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

/// `None` if there is nothing at `path`.
fn if_there<T>(outcome: io::Result<T>, action: &str, path: &Path) -> Result<Option<T>> {
    match outcome {
        Err(error) if is_absent(&error) => Ok(None),
        outcome => outcome.map(Some).map_err(|error| Error::io(action, path, error)),
    }
}

impl<'a> Folder<'a> {
    /// Another folder of the same store.
    pub(crate) fn at(&self, path: &'a Path) -> Self {
        Self { store: self.store, path }
    }

    pub(crate) fn parent(&self) -> Self {
        self.at(self.path.parent().unwrap_or(self.path))
    }

    /// Whether it is named as a step of a run.
    pub(crate) fn is_step(&self) -> bool {
        self.path.file_name().and_then(|name| step_of(name.to_str()?)).is_some()
    }

    /// Returns whether it is new.
    pub(crate) fn make(&self) -> Result<bool> {
        self.store
            .make_folder(self.path)
            .map_err(|error| Error::io("create the folder", self.path, error))
    }

    /// A folder that is not there is empty.
    pub(crate) fn list(&self) -> Result<Vec<String>> {
        Ok(if_there(self.store.list(self.path), "list", self.path)?.unwrap_or_default())
    }

    /// Creates an empty file. Returns false if it exists.
    pub(crate) fn create(&self, name: &str) -> Result<bool> {
        let path = self.path.join(name);
        match self.store.create(&path, 0) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            outcome => outcome.map(|_| true).map_err(|error| Error::io("create", &path, error)),
        }
    }

    /// Writes and syncs the content of an empty file, unless the file has gone.
    pub(crate) fn fill(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let path = self.path.join(name);
        let written = self.store.reopen(&path).and_then(|file| {
            file.write_at(0, bytes).and_then(|()| file.finish(bytes.len() as u64))
        });
        if_there(written, "write", &path).map(drop)
    }

    /// Returns whether the file was there.
    pub(crate) fn remove(&self, name: &str) -> Result<bool> {
        let path = self.path.join(name);
        Ok(if_there(self.store.remove(&path), "remove", &path)?.is_some())
    }

    /// Returns whether the file was there.
    pub(crate) fn rename(&self, from: &str, to: &str) -> Result<bool> {
        let path = self.path.join(from);
        Ok(if_there(self.store.rename(&path, &self.path.join(to)), "rename", &path)?.is_some())
    }

    pub(crate) fn sync(&self) -> Result<()> {
        self.store.sync_folder(self.path).map_err(|error| Error::io("sync", self.path, error))
    }

    /// The bytes of the manifest of that name, if there is one.
    pub(crate) fn read(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let path = self.path.join(name);
        let Some(file) = if_there(self.store.open(&path), "open", &path)? else { return Ok(None) };
        if file.size() > MAX_MANIFEST_BYTES as u64 {
            return Err(Error::damaged(self.path, format!("{name} exceeds the limit of 1 GiB")));
        }
        let mut bytes = vec![0; file.size() as usize];
        file.read_at(0, &mut bytes).map_err(|error| Error::io("read", &path, error))?;
        Ok(Some(bytes))
    }

    /// Up to `len` bytes from the start of a file, if it is there.
    pub(crate) fn read_start(&self, name: &str, len: usize) -> Result<Option<Vec<u8>>> {
        let path = self.path.join(name);
        if_there(self.store.read(&path, len), "read", &path)
    }

    /// A summary of the folder's manifest, if it has one.
    pub(crate) fn summary(&self) -> Result<Option<Summary>> {
        let decode =
            |bytes: Vec<u8>| Manifest::summarise(&bytes).map_err(|error| self.unreadable(error));
        self.read(MANIFEST)?.map(decode).transpose()
    }

    /// The error for a manifest that cannot be decoded.
    pub(crate) fn unreadable(&self, error: FormatError) -> Error {
        match error {
            FormatError::Invalid(why) => Error::damaged(self.path, format!("{MANIFEST}: {why}")),
            FormatError::Unsupported(why) => Error::new(
                ErrorKind::Unsupported,
                format!("cannot open {}: {why}", self.path.display()),
            ),
        }
    }
}
