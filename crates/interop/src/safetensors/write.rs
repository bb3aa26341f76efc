//! Writing whole tensors to safetensors files, which appear only once they are complete.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};

use serde_json::{Map, json};
use shardkeep::internal::{
    BlockMut, Reader, Scratch, Source, Team, Want, batches, select, some_of,
};
use shardkeep::{DType, Error, Region, Report, Result};
use shardkeep_format::{Catalog, Content, can_cast, printable};
use shardkeep_layout::{Dims, Grid, window_shape};
use shardkeep_store::{FileWriter, Store};

use super::{DTYPES, INDEX_SUFFIX, MAX_HEADER_BYTES, SUFFIX};

/// What to export.
#[derive(Debug, Clone, Default)]
pub struct Export {
    /// Keeps the names below this prefix, and drops the prefix.
    pub only: Option<String>,
    /// Converts floating-point tensors to this type.
    pub dtype: Option<DType>,
    /// Starts another file before this size is passed. A larger tensor gets a file to itself.
    pub max_file_size: Option<u64>,
    /// Replaces an earlier export.
    pub overwrite: bool,
}

struct Item {
    name: String,
    array: usize,
    dtype: DType,
    len: u64,
    /// From the start of the file.
    offset: u64,
}

struct OutputFile {
    name: String,
    /// Everything before the tensors.
    head: Vec<u8>,
    items: Vec<Item>,
}

/// Writes the tensors of `source` to `destination`: a file if it ends in `.safetensors`, and
/// otherwise a folder.
pub fn export(
    team: &mut Team<'_>,
    source: &dyn Source,
    destination: &Path,
    settings: &Export,
) -> Result<Report> {
    let (store, catalog) = (&**team.options.store(), source.catalog());
    let lone_name = destination
        .file_name()
        .and_then(|name| name.to_str())
        .filter(|name| name.ends_with(SUFFIX));
    let folder =
        if lone_name.is_some() { destination.parent().unwrap_or(destination) } else { destination };
    let (items, notes) = choose(catalog, settings)?;
    let raw_bytes = items.iter().map(|item| item.len).sum();
    let files = arrange(catalog, items, lone_name, settings.max_file_size)?;

    let (nonce, is_new) = team.on_first(|| {
        if !settings.overwrite {
            crate::check_vacant(store, destination)?;
        }
        let is_new = store
            .make_folder(folder)
            .map_err(|error| Error::io("create the folder", folder, error))?;
        Ok((RandomState::new().hash_one(std::process::id()) as u32, is_new))
    })?;
    let staging = Staging { store, folder, nonce, files: &files, is_folder: lone_name.is_none() };
    let outcome = team
        .on_first(|| {
            files
                .iter()
                .try_for_each(|file| staging.start(&file.name, &file.head, file.size()).map(drop))
        })
        .and_then(|()| {
            let filled = staging.fill(team, source);
            team.reduce(filled, |(), ()| (), |all| all.and_then(|()| staging.commit()))
        });
    if outcome.is_err() && team.rank() == 0 {
        staging.discard(is_new);
    }
    outcome?;
    let mut report = Report::default();
    (report.path, report.step, report.notes) = (Some(destination.to_owned()), catalog.step, notes);
    (report.raw_bytes, report.stored_bytes) = (raw_bytes, files.iter().map(OutputFile::size).sum());
    Ok(report)
}

/// The tensors to write, and a note on what the format cannot hold.
fn choose(catalog: &Catalog, settings: &Export) -> Result<(Vec<Item>, Vec<String>)> {
    let (mut items, mut left_out, mut names) =
        (Vec::new(), Vec::new(), HashSet::from(["__metadata__".to_owned()]));
    for leaf in select(catalog, settings.only.as_deref(), &[])? {
        let Content::Tensor(array) = leaf.content else {
            left_out.push(leaf.path);
            continue;
        };
        if !names.insert(leaf.path.name()) {
            return Err(Error::invalid(format!(
                "the name {} is taken twice, which safetensors does not allow",
                leaf.path
            )));
        }
        let saved = &catalog.arrays[array];
        let dtype = settings.dtype.filter(|&to| can_cast(saved.dtype, to)).unwrap_or(saved.dtype);
        let len = (saved.byte_len() / saved.dtype.size() * dtype.size()) as u64;
        items.push(Item { name: leaf.path.name(), array, dtype, len, offset: 0 });
    }
    let note = format!("left out, being values or per-rank state: {}", some_of(&left_out, ", "));
    Ok((items, Some(note).into_iter().filter(|_| !left_out.is_empty()).collect()))
}

fn arrange(
    catalog: &Catalog,
    items: Vec<Item>,
    lone_name: Option<&str>,
    max_size: Option<u64>,
) -> Result<Vec<OutputFile>> {
    let mut metadata = catalog.metadata.clone();
    if let Some(name) = lone_name {
        if max_size.is_some() {
            return Err(Error::invalid(format!(
                "{name} is one file; to use --max-file-size, export to a folder"
            )));
        }
        return Ok(vec![OutputFile::new(name.to_owned(), items, catalog, &metadata)?]);
    }
    // Hugging Face's loaders look for this entry.
    metadata.entry("format".into()).or_insert_with(|| "pt".into());
    let room = max_size.map_or(usize::MAX / 2, |size| {
        (size as usize).saturating_sub(json!(metadata).to_string().len() + 32)
    });
    let weight = |item: &Item| {
        item.len as usize
            + json!(item.name).to_string().len()
            + 100
            + 21 * catalog.arrays[item.array].shape.len()
    };
    let mut groups: Vec<_> = batches(items.into_iter(), room, weight).collect();
    groups.resize_with(groups.len().max(1), Vec::new);
    let count = groups.len();
    let file = |(number, items)| match count {
        1 => OutputFile::new(format!("model{SUFFIX}"), items, catalog, &metadata),
        _ => OutputFile::new(
            format!("model-{number:05}-of-{count:05}{SUFFIX}"),
            items,
            catalog,
            &metadata,
        ),
    };
    (1..).zip(groups).map(file).collect()
}

impl OutputFile {
    fn new(
        name: String,
        mut items: Vec<Item>,
        catalog: &Catalog,
        metadata: &BTreeMap<String, String>,
    ) -> Result<Self> {
        // Wider types first, so that every tensor is aligned for readers that map the file.
        items.sort_by_key(|item| std::cmp::Reverse(item.dtype.size()));
        let (mut header, mut end) = (Map::new(), 0);
        header.extend((!metadata.is_empty()).then(|| ("__metadata__".to_owned(), json!(metadata))));
        for item in &mut items {
            let Some((_, dtype)) = DTYPES.iter().find(|it| it.0 == item.dtype) else {
                return Err(Error::invalid(format!(
                    "{} is {}, which safetensors lacks",
                    printable(&item.name),
                    item.dtype
                )));
            };
            (item.offset, end) = (end, end + item.len);
            let shape = &catalog.arrays[item.array].shape[..];
            header.insert(
                item.name.clone(),
                json!({"dtype": dtype, "shape": shape, "data_offsets": [item.offset, end]}),
            );
        }
        let mut text = json!(header).to_string().into_bytes();
        text.resize(text.len().next_multiple_of(8), b' ');
        if text.len() > MAX_HEADER_BYTES {
            return Err(Error::invalid(
                "there are too many tensors for one safetensors file; use --max-file-size",
            ));
        }
        let head = [&text.len().to_le_bytes(), &text[..]].concat();
        items.iter_mut().for_each(|item| item.offset += head.len() as u64);
        Ok(Self { name, head, items })
    }

    fn size(&self) -> u64 {
        self.head.len() as u64 + self.items.iter().map(|item| item.len).sum::<u64>()
    }
}

/// The files under their temporary names.
struct Staging<'a> {
    store: &'a dyn Store,
    folder: &'a Path,
    nonce: u32,
    files: &'a [OutputFile],
    is_folder: bool,
}

/// A part of a tensor that is read at once, and the shape of its stretches in the file.
struct Window<'a> {
    item: &'a Item,
    region: Region,
    stretch: Dims,
}

impl Staging<'_> {
    fn temporary(&self, name: &str) -> PathBuf {
        self.folder.join(format!(".{name}.{:08x}.partial", self.nonce))
    }

    fn failed(&self, name: &str) -> impl Fn(io::Error) -> Error + use<> {
        let path = self.folder.join(name);
        move |error| Error::io("write", &path, error)
    }

    fn start(&self, name: &str, head: &[u8], size: u64) -> Result<Box<dyn FileWriter>> {
        let file = self.store.create(&self.temporary(name), size).map_err(self.failed(name))?;
        file.write_at(0, head).map(|()| file).map_err(self.failed(name))
    }

    /// Writes and syncs this rank's share of each file.
    fn fill(&self, team: &mut Team<'_>, source: &dyn Source) -> Result<()> {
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
                        for stretch in Grid::new(region, stretch).into_tiles() {
                            let offset = stretch.start_in(&catalog.arrays[item.array].shape)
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
    fn commit(&self) -> Result<()> {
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
            let before = if self.is_folder { self.store.list(self.folder)? } else { Vec::new() };
            if before.contains(&index) {
                self.store.remove(&self.folder.join(&index))?;
            }
            for name in &names {
                self.store.rename(&self.temporary(name), &self.folder.join(name))?;
            }
            self.store.sync_folder(self.folder)?;
            let mut replaced =
                before.iter().filter(|name| is_weights(name) && !names.contains(name));
            replaced.try_for_each(|name| self.store.remove(&self.folder.join(name)))
        };
        publish().map_err(self.failed(names[0]))
    }

    fn discard(&self, is_new: bool) {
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

/// Whether an export to a folder could have given a file this name.
fn is_weights(name: &str) -> bool {
    let shape = name.replace(|c: char| c.is_ascii_digit(), "0");
    matches!(shape.strip_suffix(SUFFIX), Some("model" | "model-00000-of-00000"))
}

fn windows<'a>(
    catalog: &Catalog,
    item: &'a Item,
    limit: usize,
) -> impl Iterator<Item = Window<'a>> + use<'a> {
    let array = &catalog.arrays[item.array];
    let window =
        window_shape(&array.shape, &array.tile, limit / item.dtype.size().max(array.dtype.size()));
    let mut stretch = window.clone();
    let last_cut = window.iter().zip(&array.shape).rposition(|(window, len)| window < len);
    stretch[..last_cut.unwrap_or(0)].fill(1);
    let regions = Grid::new(&Region::whole(&array.shape), &window).into_tiles();
    regions.map(move |region| Window { item, region, stretch: stretch.clone() })
}
