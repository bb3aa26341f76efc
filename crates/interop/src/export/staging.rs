//! Filling an export's files under temporary names, and publishing them once they are complete.

use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;

use shardkeep::internal::{Reader, Source, Team, batches};
use shardkeep::{Error, Result};
use shardkeep_store::is_absent;

use super::Item;
use super::destination::Destination;
use super::windows::{Window, copy, windows};
use crate::foreign::{Stretch, crcs};

/// The files under their temporary names.
struct Staging<'a> {
    to: &'a Destination<'a>,
    nonce: u32,
}

/// Collective. The ranks share each file.
pub(super) fn stage(team: &mut Team<'_>, source: &dyn Source, to: &Destination<'_>) -> Result<()> {
    let (nonce, is_new) = team.on_first(|| {
        let made = to.store.make_folder(to.folder);
        let is_new = made.map_err(|error| Error::io("create the folder", to.folder, error))?;
        Ok((RandomState::new().hash_one(std::process::id()) as u32, is_new))
    })?;
    let staging = Staging { to, nonce };
    let outcome = team.on_first(|| staging.start()).and_then(|()| {
        let share = to.files.iter().map(|file| file.size).sum::<u64>() / team.size() as u64;
        let filled = team.as_one(share, |team| staging.fill(team, source));
        team.vote(filled)?;
        let crcs = staging.crcs(team)?;
        team.on_first(|| staging.commit(&crcs))
    });
    if outcome.is_err() && team.rank() == 0 {
        staging.discard(is_new);
    }
    outcome
}

/// For one of our temporary names, the file that it was to become and its export's nonce.
pub(crate) fn partial_of(name: &str) -> Option<(&str, u32)> {
    let (of, nonce) = name.strip_prefix('.')?.strip_suffix(".partial")?.rsplit_once('.')?;
    // A temporary name starts with a dot, so macOS's companion of one starts with "._.".
    let is_ours = nonce.len() == 8 && !name.starts_with("._.");
    Some((of, u32::from_str_radix(nonce, 16).ok()?)).filter(|_| is_ours)
}

impl Staging<'_> {
    fn temporary(&self, name: &str) -> PathBuf {
        self.to.folder.join(format!(".{name}.{:08x}.partial", self.nonce))
    }

    /// Creates the files, with all but their tensors.
    fn start(&self) -> Result<()> {
        self.to.files.iter().try_for_each(|file| {
            let writer = self.to.store.create(&self.temporary(&file.name), file.size);
            let written = writer.and_then(|writer| {
                file.frames.iter().try_for_each(|(offset, bytes)| writer.write_at(*offset, bytes))
            });
            written.map_err(self.to.failed(&file.name))
        })
    }

    /// Writes and syncs this rank's share of each file.
    fn fill(&self, team: &mut Team<'_>, source: &dyn Source) -> Result<()> {
        let (reader, catalog, limit) =
            (Reader::new(source, team), source.catalog(), team.batch_bytes());
        for file in self.to.files {
            let (path, failed) = (self.temporary(&file.name), self.to.failed(&file.name));
            self.to.store.refresh(&path);
            let writer = self.to.store.reopen(&path).map_err(|error| {
                match is_absent(&error) && team.rank() > 0 {
                    true => failed(error)
                        .and("the ranks do not share the folder; run the export as one process"),
                    false => failed(error),
                }
            })?;
            let windows =
                file.items.iter().flat_map(|item| windows(catalog, item, limit, usize::MAX));
            let jobs =
                batches(windows, limit, Window::bytes).skip(team.rank()).step_by(team.size());
            let write =
                |_: &Item, offset, bytes: &[u8]| writer.write_at(offset, bytes).map_err(&failed);
            team.work(team.workers(), file.size / team.size() as u64, jobs, |buffers, batch| {
                copy((&reader, catalog), &batch, buffers, write)
            })?;
            // Rank 0 syncs a file that has CRCs once they are in it, which covers only its own writes.
            let is_complete =
                team.rank() > 0 || file.items.iter().all(|it| it.crc_places.is_empty());
            is_complete.then(|| writer.finish(file.size)).transpose().map_err(failed)?;
        }
        Ok(())
    }

    /// The items that need a CRC, each with the number of its file.
    fn with_crcs(&self) -> impl Iterator<Item = (usize, &Item)> {
        let all = self
            .to
            .files
            .iter()
            .enumerate()
            .flat_map(|(at, file)| file.items.iter().map(move |item| (at, item)));
        all.filter(|it| !it.1.crc_places.is_empty())
    }

    /// Ranks fill an item in no order, so its CRC is taken from the file afterwards. Collective.
    fn crcs(&self, team: &mut Team<'_>) -> Result<Vec<u32>> {
        let stretches = Vec::from_iter(self.with_crcs().map(|(file, item)| Stretch {
            file,
            offset: item.offset,
            len: item.bytes(),
        }));
        crcs(team, &stretches, |file| {
            let path = self.temporary(&self.to.files[file].name);
            Ok((
                self.to.store.open(&path).map_err(|error| Error::io("open", &path, error))?.into(),
                path,
            ))
        })
    }

    fn commit(&self, crcs: &[u32]) -> Result<()> {
        let all = Vec::from_iter(self.with_crcs().zip(crcs));
        for of_file in all.chunk_by(|a, b| a.0.0 == b.0.0) {
            let file = &self.to.files[of_file[0].0.0];
            let patched = self.to.store.reopen(&self.temporary(&file.name)).and_then(|writer| {
                for ((_, item), crc) in of_file {
                    item.crc_places
                        .iter()
                        .try_for_each(|&place| writer.write_at(place, &crc.to_le_bytes()))?;
                }
                writer.finish(file.size)
            });
            patched.map_err(self.to.failed(&file.name))?;
        }
        self.publish()
    }

    fn publish(&self) -> Result<()> {
        let stale = self.to.make_way(|name| {
            partial_of(name).is_some_and(|(of, nonce)| {
                nonce != self.nonce && (self.to.folder_format.is_some() || self.to.has(of))
            })
        })?;
        for file in self.to.files {
            let renamed =
                self.to.store.rename(&self.temporary(&file.name), &self.to.folder.join(&file.name));
            renamed.map_err(self.to.failed(&file.name))?;
        }
        self.to
            .store
            .sync_folder(self.to.folder)
            .map_err(|error| Error::io("sync", self.to.folder, error))?;
        self.to.remove(&stale)
    }

    fn discard(&self, is_new: bool) {
        for file in self.to.files {
            self.to.store.remove(&self.temporary(&file.name)).ok();
        }
        if is_new {
            self.to.store.remove_folder(self.to.folder).ok();
        }
    }
}
