//! From chunks in files to memory.

use std::collections::HashSet;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use shardkeep_format::{Catalog, DType, Decoder, Encoding, Value};
use shardkeep_layout::{Dims, Region};
use shardkeep_store::{AlignedBuffer, FileReader};

use super::mover::{Mover, moving};
use super::plan::{Locator, Need, batches};
use super::{Block, BlockMut, Supply, Want};
use crate::team::Team;
use crate::{Error, Result};

/// Shorter stretches are read whole, without asking whether they are cached.
const SHORT_SPAN: usize = 64 << 10;
/// Chunks that are shorter on average are not worth a read each, even from the cache.
const SHORT_CHUNK: usize = 16 << 10;

/// Stored arrays: a checkpoint, or a foreign file described as one.
pub trait Source: Sync {
    /// What the user named.
    fn path(&self) -> &Path;

    /// Its checked catalog.
    fn catalog(&self) -> &Catalog;

    /// Finds one of the tiles that the catalog assigns to `holder`.
    fn locate(&self, array: usize, tile: &Region, holder: usize) -> Result<Extent>;

    /// Opens the file of an extent.
    fn open(&self, file: usize) -> Result<Arc<dyn FileReader>>;

    /// That file's path.
    fn file_path(&self, file: usize) -> std::path::PathBuf;

    /// The error for a file that cannot be read.
    fn unreadable(&self, file: usize, error: io::Error) -> Error {
        Error::io("read", &self.file_path(file), error)
    }
}

/// Where a tile is stored.
#[derive(Debug)]
pub struct Extent {
    /// The source's number for the file.
    pub file: usize,
    /// Where the tile starts.
    pub offset: u64,
    /// The bytes that it takes.
    pub len: usize,
    /// `None` for raw bytes with no checksum.
    pub encoding: Option<Encoding>,
    /// For raw bytes that are not row-major, their strides in elements. `len` then includes the gaps.
    pub strides: Option<Dims>,
}

/// A worker's buffers for reading.
#[derive(Default)]
pub struct Scratch {
    stored: AlignedBuffer,
    decoder: Decoder,
}

/// Reads boxes from a source.
pub struct Reader<'a> {
    pub(super) source: &'a dyn Source,
    locator: Locator<'a>,
    batch_bytes: usize,
    /// Stretches that are no further apart are read together.
    gap_bytes: u64,
    decoded: AtomicU64,
    /// The arrays of which other ranks of this host read the same parts.
    shared: Mutex<HashSet<usize>>,
}

type Located<'w> = (Extent, Need<'w>);

fn is_same_chunk((a, of_a): &Located<'_>, (b, of_b): &Located<'_>) -> bool {
    (a.file, a.offset, of_a.array) == (b.file, b.offset, of_b.array) && of_a.tile == of_b.tile
}

impl<'a> Reader<'a> {
    /// A reader within the team's memory budget.
    pub fn new(source: &'a dyn Source, team: &Team<'_>) -> Self {
        Self {
            source,
            locator: Locator::new(source.catalog()),
            batch_bytes: team.batch_bytes(),
            gap_bytes: team.files.medium(source.path()).gap_bytes(),
            decoded: AtomicU64::new(0),
            shared: Mutex::default(),
        }
    }

    /// Reads these arrays through the page cache, so that a host fetches them once for all its ranks.
    pub(super) fn share(&self, arrays: HashSet<usize>) {
        *self.shared.lock() = arrays;
    }

    /// The raw size of the chunks that it has read so far.
    pub(crate) fn decoded_bytes(&self) -> u64 {
        self.decoded.load(Relaxed)
    }

    /// Fills `wants` on this thread.
    pub fn fill(&self, wants: Vec<Want<'_>>, scratch: &mut Scratch) -> Result<()> {
        const MOST_NEEDS: usize = 8192;
        let needs = wants.into_iter().flat_map(|want| self.locator.needs(want));
        batches(needs, MOST_NEEDS << 10, |_| 1 << 10)
            .try_for_each(|needs| self.fetch(needs, scratch))
    }

    /// The value that is encoded in a box of an array of bytes.
    pub fn value(&self, array: usize, region: Region) -> Result<Value> {
        let mut bytes = vec![0; region.len()];
        let into = BlockMut::dense(DType::U8, region, &mut bytes);
        self.fill(vec![Want { array, into }], &mut Scratch::default())?;
        Ok(Value::decode(&bytes)?)
    }

    /// Fills `wants` on the team's workers. Not collective.
    pub(crate) fn load(&self, team: &mut Team<'_>, wants: &mut [Want<'_>]) -> Result<()> {
        let total =
            wants.iter().map(|want| self.bytes(want.array, want.into.region()) as u64).sum();
        team.work(
            team.readers(wants.iter().any(|want| want.into.device().is_some())),
            total,
            self.jobs(wants.iter_mut().map(Want::reborrow).collect()),
            |scratch, needs| {
                let part = |need: &Need<'_>| {
                    need.into.as_ref().map_or(0, |it| self.bytes(need.array, it.region()))
                };
                let bytes = needs.iter().map(part).sum::<usize>() as u64;
                self.fetch(needs, scratch).map(|()| bytes)
            },
        )
    }

    /// Checks that every file and chunk that `wants` need is there, without reading the chunks.
    pub(crate) fn survey(&self, team: &mut Team<'_>, wants: Vec<Want<'_>>) -> Result<()> {
        let needs = wants.into_iter().flat_map(|want| self.locator.needs(want));
        // Each new holder gets a batch to itself, so that the workers open their files side by side.
        let mut holders = HashSet::new();
        let weighed = needs
            .map(move |need| (if holders.insert(need.holder) { 256 << 10 } else { 1 << 10 }, need));
        team.work(team.readers(false), 0, batches(weighed, 256 << 10, |it| it.0), |(), needs| {
            needs
                .iter()
                .try_for_each(|(_, it)| self.source.locate(it.array, &it.tile, it.holder).map(drop))
                .map(|()| 0)
        })
    }

    pub(super) fn jobs<'w>(&self, wants: Vec<Want<'w>>) -> impl Iterator<Item = Vec<Need<'w>>> {
        let needs = wants.into_iter().flat_map(|want| self.locator.needs(want));
        batches(needs, self.batch_bytes, |need| self.bytes(need.array, &need.tile))
    }

    pub(crate) fn bytes(&self, array: usize, region: &Region) -> usize {
        region.len() * self.locator.catalog.arrays[array].dtype.size()
    }

    fn locate<'w>(&self, needs: Vec<Need<'w>>) -> Result<Vec<Located<'w>>> {
        let locate =
            |need: Need<'w>| Ok((self.source.locate(need.array, &need.tile, need.holder)?, need));
        needs.into_iter().map(locate).collect()
    }

    /// Reads and checks each chunk once, and neighbours together.
    pub(crate) fn fetch(&self, needs: Vec<Need<'_>>, scratch: &mut Scratch) -> Result<()> {
        let mut located = self.locate(needs)?;
        located.sort_by_key(|(extent, _)| (extent.file, extent.offset));
        let raw = located
            .chunk_by(is_same_chunk)
            .map(|it| self.bytes(it[0].1.array, &it[0].1.tile) as u64);
        self.decoded.fetch_add(raw.sum(), Relaxed);
        moving(|mover| self.read_spans(&mut located, scratch, mover))
    }

    fn read_spans<'w>(
        &self,
        mut rest: &mut [Located<'w>],
        scratch: &mut Scratch,
        mover: &mut Mover<'w>,
    ) -> Result<()> {
        while let Some((first, _)) = rest.first() {
            let (file, start, mut end) =
                (first.file, first.offset, first.offset + first.len as u64);
            let joins = |(next, _): &&Located<'_>| {
                let next_end = end.max(next.offset + next.len as u64);
                // Padding may take a batch a little past its limit.
                let fits = next_end == end || next_end - start <= self.batch_bytes as u64 + 4096;
                let joins = next.file == file && next.offset <= end + self.gap_bytes && fits;
                end = if joins { next_end } else { end };
                joins
            };
            let count = rest.iter().take_while(joins).count();
            let span;
            (span, rest) = rest.split_at_mut(count);
            self.read_span(file, start, (end - start) as usize, span, scratch, mover)?;
        }
        Ok(())
    }

    fn read_span<'w>(
        &self,
        number: usize,
        start: u64,
        len: usize,
        span: &mut [Located<'w>],
        scratch: &mut Scratch,
        mover: &mut Mover<'w>,
    ) -> Result<()> {
        let file = self.source.open(number)?;
        let failed = |error| self.read_error(number, error);
        let is_shared = {
            let shared = self.shared.lock();
            span.iter().any(|(_, need)| shared.contains(&need.array))
        };
        let is_cached = len > SHORT_SPAN && file.is_cached(start, len);
        let is_fine = len / span.len() < SHORT_CHUNK;
        let chunks = span.chunk_by_mut(is_same_chunk);
        if !is_cached || is_fine {
            let stored = match is_shared || is_cached {
                true => scratch
                    .stored
                    .first(len)
                    .and_then(|bytes| file.read_at(start, bytes).map(|()| &*bytes)),
                false => file.read_span(start, len, &mut scratch.stored),
            };
            let stored = stored.map_err(failed)?;
            for chunk in chunks {
                let stored = &stored[(chunk[0].0.offset - start) as usize..][..chunk[0].0.len];
                self.deliver(stored, chunk, &mut scratch.decoder, mover)?;
            }
            return Ok(());
        }
        // From the page cache, one chunk at a time stays in the CPU's cache until it is checked.
        for chunk in chunks {
            if !self.land(&*file, chunk)? {
                let stored = scratch.stored.first(chunk[0].0.len).map_err(Error::out_of_memory)?;
                file.read_at(chunk[0].0.offset, stored).map_err(failed)?;
                self.deliver(stored, chunk, &mut scratch.decoder, mover)?;
            }
        }
        Ok(())
    }

    /// Reads a raw chunk straight into its target, if it has one that takes all of it as it is.
    fn land(&self, file: &dyn FileReader, chunk: &mut [Located<'_>]) -> Result<bool> {
        let [(extent, Need { array, tile, into: Some(into), .. })] = chunk else {
            return Ok(false);
        };
        let is_plain = extent.encoding.as_ref().is_none_or(|it| it.is_raw() && it.padding == 0);
        let fits = is_plain
            && extent.strides.is_none()
            && into.region() == tile
            && extent.len == self.bytes(*array, tile);
        let Some(bytes) = into.as_bytes(self.locator.catalog.arrays[*array].dtype).filter(|_| fits)
        else {
            return Ok(false);
        };
        file.read_at(extent.offset, bytes).map_err(|error| self.read_error(extent.file, error))?;
        let checked = extent.encoding.as_ref().map_or(Ok(()), |encoding| encoding.verify(bytes));
        checked.map(|()| true).map_err(|error| self.damage(&error, extent.file, *array, tile))
    }

    /// Decodes one chunk, and copies it to each of its targets.
    fn deliver<'w>(
        &self,
        stored: &[u8],
        chunk: &mut [Located<'w>],
        decoder: &mut Decoder,
        mover: &mut Mover<'w>,
    ) -> Result<()> {
        let (extent, Need { array, tile, .. }) = &chunk[0];
        let dtype = self.locator.catalog.arrays[*array].dtype;
        let raw = match &extent.encoding {
            Some(encoding) => decoder
                .decode(dtype, stored, encoding, self.bytes(*array, tile))
                .map_err(|error| self.damage(&error, extent.file, *array, tile))?,
            None => stored,
        };
        let block = match &extent.strides {
            Some(strides) => Block::strided(dtype, tile.clone(), strides.clone(), raw),
            None => Block::dense(dtype, tile.clone(), raw),
        };
        chunk
            .iter_mut()
            .filter_map(|(_, need)| need.into.take())
            .try_for_each(|into| mover.put(&block, into))
    }

    fn damage(
        &self,
        what: &dyn std::fmt::Display,
        file: usize,
        array: usize,
        tile: &Region,
    ) -> Error {
        let error =
            Error::damaged(self.source.path(), format!("{what} in {}", self.file_name(file)));
        match self.locator.catalog.leaf_of(array) {
            Some(leaf) => error.and(format!("tensor {}, elements {tile}", leaf.path)),
            None => error,
        }
    }

    fn read_error(&self, file: usize, error: io::Error) -> Error {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => {
                Error::damaged(self.source.path(), format!("{} is cut short", self.file_name(file)))
            }
            _ => self.source.unreadable(file, error),
        }
    }

    fn file_name(&self, file: usize) -> String {
        self.source.file_path(file).file_name().unwrap_or_default().to_string_lossy().into_owned()
    }
}

impl Supply for Reader<'_> {
    fn is_host_memory(&self) -> bool {
        false
    }

    fn fill(&self, wants: Vec<Want<'_>>, scratch: &mut Scratch) -> Result<()> {
        Reader::fill(self, wants, scratch)
    }
}
