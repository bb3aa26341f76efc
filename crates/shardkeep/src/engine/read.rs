//! From chunks in files to memory.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use shardkeep_format::{DType, Decoder, Value};
use shardkeep_layout::Region;
use shardkeep_store::{AlignedBuffer, FileReader, Medium};

use super::mover::{Mover, moving};
use super::plan::{Locator, Need, batches};
use super::{Block, BlockMut, Extent, Source, Supply, Want};
use crate::team::Team;
use crate::{Error, Result};

/// Shorter stretches are read whole, without asking whether they are cached.
const SHORT_SPAN: usize = 64 << 10;
/// Chunks that are shorter on average are not worth a read each, even from the cache.
const SHORT_CHUNK: usize = 16 << 10;
/// The batches in one request to a bucket, whose reply is decoded as it arrives and takes no memory.
const STREAMED_BATCHES: usize = 16;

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
    medium: Medium,
    decoded: AtomicU64,
    pulse: Arc<AtomicU64>,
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
            medium: team.files.medium(source.path()),
            decoded: AtomicU64::new(0),
            pulse: team.pulse.clone(),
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
        let total: u64 =
            wants.iter().map(|want| self.bytes(want.array, want.into.region()) as u64).sum();
        let readers = team.readers(wants.iter().any(|want| want.into.device().is_some()));
        let most = if self.medium == Medium::Bucket { STREAMED_BATCHES } else { 1 };
        // Each reader gets a few jobs, so that none is left to work alone for long.
        let count = (total / (2 * readers * self.batch_bytes) as u64).clamp(1, most as u64);
        team.work(
            readers,
            total,
            self.jobs(wants.iter_mut().map(Want::reborrow).collect(), count as usize),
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

    /// Jobs of `count` batches each.
    pub(super) fn jobs<'w>(
        &self,
        wants: Vec<Want<'w>>,
        count: usize,
    ) -> impl Iterator<Item = Vec<Need<'w>>> {
        let needs = wants.into_iter().flat_map(|want| self.locator.needs(want));
        batches(needs, count * self.batch_bytes, |need| self.bytes(need.array, &need.tile))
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
            let opened = self.source.open(file)?;
            // Other tools' tiles may overlap, and a stream would fetch them over and over.
            let stream = opened.stream().filter(|_| first.encoding.is_some());
            // Padding may take a batch a little past its limit.
            let most = if stream.is_some() { u64::MAX } else { self.batch_bytes as u64 + 4096 };
            let joins = |(next, _): &&Located<'_>| {
                let next_end = end.max(next.offset + next.len as u64);
                let fits = next_end == end || next_end - start <= most;
                let joins =
                    next.file == file && next.offset <= end + self.medium.gap_bytes() && fits;
                end = if joins { next_end } else { end };
                joins
            };
            let count = rest.iter().take_while(joins).count();
            let span;
            (span, rest) = rest.split_at_mut(count);
            match stream {
                Some(mut stream) => {
                    let read_at = |offset, bytes: &mut [u8]| stream.read_at(offset, bytes, end);
                    self.read_each(read_at, span, scratch, mover)?;
                }
                None => {
                    self.read_span(&*opened, start, (end - start) as usize, span, scratch, mover)?
                }
            }
        }
        Ok(())
    }

    fn read_span<'w>(
        &self,
        file: &dyn FileReader,
        start: u64,
        len: usize,
        span: &mut [Located<'w>],
        scratch: &mut Scratch,
        mover: &mut Mover<'w>,
    ) -> Result<()> {
        let is_cached = len > SHORT_SPAN && file.is_cached(start, len);
        if is_cached && len / span.len() >= SHORT_CHUNK {
            return self.read_each(
                |offset, bytes| file.read_at(offset, bytes),
                span,
                scratch,
                mover,
            );
        }
        let is_shared = {
            let shared = self.shared.lock();
            span.iter().any(|(_, need)| shared.contains(&need.array))
        };
        let stored = match is_shared || is_cached {
            true => scratch
                .stored
                .first(len)
                .and_then(|bytes| file.read_at(start, bytes).map(|()| &*bytes)),
            false => file.read_span(start, len, &mut scratch.stored),
        };
        let stored = stored.map_err(|error| self.read_error(span[0].0.file, error))?;
        span.chunk_by_mut(is_same_chunk).try_for_each(|chunk| {
            let stored = &stored[(chunk[0].0.offset - start) as usize..][..chunk[0].0.len];
            self.deliver(stored, chunk, &mut scratch.decoder, mover)
        })
    }

    /// One chunk at a time, which stays in the CPU's cache until it is checked.
    fn read_each<'w>(
        &self,
        mut read_at: impl FnMut(u64, &mut [u8]) -> io::Result<()>,
        span: &mut [Located<'w>],
        scratch: &mut Scratch,
        mover: &mut Mover<'w>,
    ) -> Result<()> {
        for chunk in span.chunk_by_mut(is_same_chunk) {
            let Extent { file, offset, len, .. } = chunk[0].0;
            let mut read = |bytes: &mut [u8]| {
                read_at(offset, bytes).map_err(|error| self.read_error(file, error))
            };
            if !self.land(&mut read, chunk)? {
                let stored = scratch.stored.first(len).map_err(Error::out_of_memory)?;
                read(stored)?;
                self.deliver(stored, chunk, &mut scratch.decoder, mover)?;
            }
            self.pulse.fetch_add(1, Relaxed);
        }
        Ok(())
    }

    /// Reads a raw chunk straight into its target, if it has one that takes all of it as it is.
    fn land(
        &self,
        read: impl FnOnce(&mut [u8]) -> Result<()>,
        chunk: &mut [Located<'_>],
    ) -> Result<bool> {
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
        read(bytes)?;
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
