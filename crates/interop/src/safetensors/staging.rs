//! Filling an export's files under temporary names, and publishing them once they are complete.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use serde_json::json;
use shardkeep::internal::{BlockMut, Reader, Scratch, Source, Team, Want, batches};
use shardkeep::{Error, Region, Result};
use shardkeep_format::Catalog;
use shardkeep_layout::{Dims, Grid, window_shape};
use shardkeep_store::{FileWriter, Store};

use super::files::{Item, OutputFile};
use super::read::read_index;
use super::{INDEX_SUFFIX, SUFFIX};

/// The files under their temporary names.
pub(super) struct Staging<'a> {
    pub(super) store: &'a dyn Store,
    pub(super) folder: &'a Path,
    pub(super) nonce: u32,
    pub(super) files: &'a [OutputFile],
    pub(super) is_folder: bool,
}

/// A part of a tensor that is read at once, and the shape of its stretches in the file.
struct Window<'a> {
    item: &'a Item,
    region: Region,
    stretch: Dims,
}

/// For one of our temporary names, the file that it was to become and its export's nonce.
pub(crate) fn partial_of(name: &str) -> Option<(&str, u32)> {
    let (of, nonce) = name.strip_prefix('.')?.strip_suffix(".partial")?.rsplit_once('.')?;
    Some((of, u32::from_str_radix(nonce, 16).ok()?))
        .filter(|_| nonce.len() == 8 && of.contains(SUFFIX))
}

impl Staging<'_> {
    fn temporary(&self, name: &str) -> PathBuf {
        self.folder.join(format!(".{name}.{:08x}.partial", self.nonce))
    }

    fn failed(&self, name: &str) -> impl Fn(io::Error) -> Error + use<> {
        let path = self.folder.join(name);
        move |error| Error::io("write", &path, error)
    }

    pub(super) fn start(&self, name: &str, head: &[u8], size: u64) -> Result<Box<dyn FileWriter>> {
        let file = self.store.create(&self.temporary(name), size).map_err(self.failed(name))?;
        file.write_at(0, head).map(|()| file).map_err(self.failed(name))
    }

    /// Writes and syncs this rank's share of each file.
    pub(super) fn fill(&self, team: &mut Team<'_>, source: &dyn Source) -> Result<()> {
        let (reader, catalog, limit) =
            (Reader::new(source, team), source.catalog(), team.batch_bytes());
        let bytes = |window: &Window<'_>| window.region.len() * window.item.dtype.size();
        for file in self.files {
            let writer =
                self.store.reopen(&self.temporary(&file.name)).map_err(self.failed(&file.name))?;
            let windows = file.items.iter().flat_map(|item| windows(catalog, item, limit));
            let jobs = batches(windows, limit, bytes).skip(team.rank()).step_by(team.size());
            let share = file.size() / team.size() as u64;
            team.work(
                team.workers(),
                share,
                jobs,
                |(buffer, scratch): &mut (Vec<u8>, Scratch), batch| {
                    buffer.resize(batch.iter().map(bytes).sum(), 0);
                    let mut rest = &mut buffer[..];
                    let wants = batch.iter().map(|window| {
                        let place =
                            rest.split_off_mut(..bytes(window)).expect("the buffer fits the batch");
                        Want {
                            array: window.item.array,
                            into: BlockMut::dense(window.item.dtype, window.region.clone(), place),
                        }
                    });
                    reader.fill(wants.collect(), scratch)?;
                    let mut rest = &buffer[..];
                    for Window { item, region, stretch } in &batch {
                        let shape = &catalog.arrays[item.array].shape;
                        for stretch in Grid::new(region, stretch).into_tiles() {
                            let offset = (stretch.start_in(shape) - item.region.start_in(shape))
                                * item.dtype.size();
                            let bytes = rest
                                .split_off(..stretch.len() * item.dtype.size())
                                .expect("stretches fill their window");
                            writer
                                .write_at(item.offset + offset as u64, bytes)
                                .map_err(self.failed(&file.name))?;
                        }
                    }
                    Ok(buffer.len() as u64)
                },
            )?;
            writer.finish(file.size()).map_err(self.failed(&file.name))?;
        }
        Ok(())
    }

    /// An index goes first and comes last, so that it never names a mix of two exports.
    pub(super) fn commit(&self) -> Result<()> {
        let (index, mut names) =
            (format!("model{INDEX_SUFFIX}"), Vec::from_iter(self.files.iter().map(|it| &it.name)));
        if self.files.len() > 1 {
            let items = || {
                self.files
                    .iter()
                    .flat_map(|file| file.items.iter().map(move |item| (item, &file.name)))
            };
            let total: u64 = items().map(|it| it.0.len).sum();
            let weight_map: BTreeMap<_, _> =
                items().map(|(item, file)| (&item.name, file)).collect();
            let text = format!(
                "{:#}\n",
                json!({"metadata": {"total_size": total}, "weight_map": weight_map})
            );
            self.start(&index, text.as_bytes(), 0)?
                .finish(text.len() as u64)
                .map_err(self.failed(&index))?;
            names.push(&index);
        }
        let publish = || -> io::Result<()> {
            let before = self.store.list(self.folder)?;
            let mut replaced = Vec::new();
            if self.is_folder {
                replaced.push(format!("model{SUFFIX}"));
                if before.contains(&index) {
                    replaced.extend(
                        read_index(self.store, &self.folder.join(&index))
                            .unwrap_or_default()
                            .into_values(),
                    );
                    self.store.remove(&self.folder.join(&index))?;
                }
            }
            for name in &names {
                self.store.rename(&self.temporary(name), &self.folder.join(name))?;
            }
            self.store.sync_folder(self.folder)?;
            let is_abandoned = |name: &String| {
                partial_of(name).is_some_and(|(of, nonce)| {
                    nonce != self.nonce && (self.is_folder || of == names[0])
                })
            };
            let is_replaced = |name: &String| {
                name.ends_with(SUFFIX) && replaced.contains(name) && !names.contains(&name)
            };
            let mut stale = before.iter().filter(|name| is_abandoned(name) || is_replaced(name));
            stale.try_for_each(|name| self.store.remove(&self.folder.join(name)))
        };
        publish().map_err(self.failed(names[0]))
    }

    pub(super) fn discard(&self, is_new: bool) {
        for name in
            self.files.iter().map(|file| file.name.clone()).chain([format!("model{INDEX_SUFFIX}")])
        {
            self.store.remove(&self.temporary(&name)).ok();
        }
        if is_new {
            self.store.remove_folder(self.folder).ok();
        }
    }
}

fn windows<'a>(
    catalog: &Catalog,
    item: &'a Item,
    limit: usize,
) -> impl Iterator<Item = Window<'a>> + use<'a> {
    let array = &catalog.arrays[item.array];
    let window = window_shape(
        item.region.shape(),
        &array.tile,
        limit / item.dtype.size().max(array.dtype.size()),
    );
    let mut stretch = window.clone();
    let last_cut = window.iter().zip(&array.shape).rposition(|(window, len)| window < len);
    stretch[..last_cut.unwrap_or(0)].fill(1);
    let regions = Grid::new(&item.region, &window).into_tiles();
    regions.map(move |region| Window { item, region, stretch: stretch.clone() })
}
