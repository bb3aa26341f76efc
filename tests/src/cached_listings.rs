//! One host's view of a simulated store, whose cached listings never expire by themselves.

use std::collections::{BTreeSet, HashMap};
use std::io::Result;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use crate::simulated::SimulatedStore;
use shardkeep::Options;
use shardkeep_store::{FileReader, FileWriter, Files, Medium, Store};

/// A folder is listed once. After that, the host knows only of its own changes to it.
#[derive(Debug)]
pub struct Host {
    server: SimulatedStore,
    listings: Mutex<HashMap<PathBuf, BTreeSet<String>>>,
    /// Whether `relist` gets past the cache, as it does on sshfs unless the mount is read-only.
    can_expire: bool,
}

impl Host {
    pub fn options(server: &SimulatedStore, can_expire: bool) -> Options {
        let host = Self { server: server.clone(), listings: Mutex::default(), can_expire };
        crate::below::options_on(Arc::new(host))
    }

    fn learn(&self, path: &Path, exists: bool) {
        let name = path.file_name().unwrap().to_str().unwrap();
        if let Some(names) = self.listings.lock().unwrap().get_mut(path.parent().unwrap()) {
            _ = if exists { names.insert(name.to_owned()) } else { names.remove(name) };
        }
    }
}

impl Files for Host {
    fn medium(&self, _: &Path) -> Medium {
        Medium::Network
    }

    fn create(&self, path: &Path, size_hint: u64) -> Result<Box<dyn FileWriter>> {
        self.server.create(path, size_hint).inspect(|_| self.learn(path, true))
    }

    fn open(&self, path: &Path) -> Result<Box<dyn FileReader>> {
        self.server.open(path)
    }
}

impl Store for Host {
    fn list(&self, folder: &Path) -> Result<Vec<String>> {
        if let Some(names) = self.listings.lock().unwrap().get(folder) {
            return Ok(names.iter().cloned().collect());
        }
        let names = self.server.list(folder)?;
        self.listings.lock().unwrap().insert(folder.to_owned(), names.iter().cloned().collect());
        Ok(names)
    }

    fn relist(&self, folder: &Path) -> Result<Vec<String>> {
        if self.can_expire {
            self.listings.lock().unwrap().remove(folder);
        }
        self.list(folder)
    }

    fn remove(&self, path: &Path) -> Result<()> {
        self.server.remove(path).inspect(|()| self.learn(path, false))
    }

    fn make_folder(&self, folder: &Path) -> Result<bool> {
        self.server.make_folder(folder).inspect(|_| self.learn(folder, true))
    }

    fn sync_folder(&self, folder: &Path) -> Result<()> {
        self.server.sync_folder(folder)
    }

    fn remove_folder(&self, folder: &Path) -> Result<()> {
        self.server.remove_folder(folder).inspect(|()| self.learn(folder, false))
    }

    fn reopen(&self, path: &Path) -> Result<Box<dyn FileWriter>> {
        self.server.reopen(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.server.rename(from, to)?;
        self.learn(from, false);
        self.learn(to, true);
        Ok(())
    }
}
