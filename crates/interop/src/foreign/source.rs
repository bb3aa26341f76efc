//! Reading an open checkpoint of another tool.

use std::io::Result as IoResult;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;
use shardkeep_core::{Call, Error, ErrorExt, Extent, Result, Source};
use shardkeep_format::Catalog;
use shardkeep_layout::Region;
use shardkeep_store::{FileReader, Medium, Store};

use super::crc::{ByteRange, crcs};
use super::tensor::{Piece, is_row_major, span};

pub(super) const OPEN_FILES: NonZero<usize> = NonZero::new(64).unwrap();
/// The file number for bytes that are kept in memory, such as those that were inside a pickle.
pub(super) const IN_MEMORY: usize = usize::MAX;

/// An open checkpoint of another tool.
pub struct Foreign {
    /// The name of its format.
    pub format: &'static str,
    /// What a user should know about how it was read.
    pub notes: Vec<String>,
    pub(super) path: PathBuf,
    pub(super) catalog: Catalog,
    /// Each array's pieces, sorted by their offset in the tensor.
    pub(super) pieces: Vec<Vec<Piece>>,
    pub(super) store: Arc<dyn Store>,
    /// Each file's path and size.
    pub(super) files: Vec<(PathBuf, u64)>,
    pub(super) open: Mutex<LruCache<usize, Arc<dyn FileReader>>>,
    pub(super) memory: Arc<InMemory>,
    /// The byte ranges that have a stored CRC, each with that CRC and its zip record's name.
    pub(super) records: Vec<(ByteRange, u32, String)>,
}

impl Foreign {
    /// The size of all its files.
    pub fn stored_bytes(&self) -> u64 {
        self.files.iter().map(|file| file.1).sum()
    }

    /// Checks all stored CRCs, and returns the bytes that they cover. Collective.
    pub fn check(&self, call: &mut Call<'_>) -> Result<u64> {
        let ranges = Vec::from_iter(self.records.iter().map(|it| it.0));
        let found = crcs(call, &ranges, |file| Ok((self.open(file)?, self.file_path(file))))?;
        let mismatch = self.records.iter().zip(found).find(|(record, crc)| record.1 != *crc);
        let Some(((range, _, name), _)) = mismatch else {
            return Ok(ranges.iter().map(|it| it.len).sum());
        };
        let offsets = range.offset..range.offset + range.len;
        let within = |piece: &Piece| piece.file == range.file && offsets.contains(&piece.offset);
        let array = self.pieces.iter().position(|it| it.iter().any(within));
        let leaf = array.and_then(|array| self.catalog.leaf_of(array));
        let what = format!("CRC mismatch in its record {name}");
        let error = Error::damaged(&self.file_path(range.file), what);
        Err(leaf.iter().fold(error, |error, leaf| error.and(format!("tensor {}", leaf.path))))
    }
}

impl Source for Foreign {
    fn path(&self) -> &Path {
        &self.path
    }

    fn medium(&self) -> Medium {
        self.store.medium(&self.path)
    }

    fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    fn locate(&self, array: usize, tile: &Region, _: usize) -> Result<Extent> {
        let (pieces, size) = (&self.pieces[array], self.catalog.arrays[array].dtype.size());
        let candidates =
            &pieces[..pieces.partition_point(|it| it.region.offset() <= tile.offset())];
        let piece =
            candidates.iter().rfind(|it| it.region.contains(tile)).expect("a tile lies in a piece");
        let steps = tile.offset().iter().zip(piece.region.offset()).zip(&piece.strides);
        let skipped: usize = steps.map(|((inner, outer), stride)| (inner - outer) * stride).sum();
        Ok(Extent {
            file: piece.file,
            offset: piece.offset + (skipped * size) as u64,
            len: span(tile.shape(), &piece.strides) * size,
            encoding: None,
            strides: (!is_row_major(tile.shape(), &piece.strides)).then(|| piece.strides.clone()),
        })
    }

    fn open(&self, file: usize) -> Result<Arc<dyn FileReader>> {
        let Some((path, size)) = self.files.get(file) else { return Ok(self.memory.clone()) };
        let open = || match self.store.open(path).map_err(|error| Error::io("open", path, error))? {
            file if file.size() == *size => Ok(file.into()),
            _ => Err(Error::damaged(path, "it changed while it was being read")),
        };
        self.open.lock().try_get_or_insert(file, open).cloned()
    }

    fn file_path(&self, file: usize) -> PathBuf {
        self.files.get(file).map_or(&self.path, |it| &it.0).clone()
    }
}

pub(super) struct InMemory(pub(super) Vec<u8>);

impl FileReader for InMemory {
    fn size(&self) -> u64 {
        self.0.len() as u64
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> IoResult<()> {
        std::io::Read::read_exact(&mut &self.0[offset as usize..], bytes)
    }

    fn is_cached(&self, _: u64, _: usize) -> bool {
        true
    }
}
