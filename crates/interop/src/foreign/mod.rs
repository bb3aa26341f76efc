//! Another tool's files as a source: each tensor is some strided pieces of them.

mod build;
mod crc;
mod find;
mod window;

use std::io::Result as IoResult;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;
use shardkeep::internal::{Extent, Source, Team};
use shardkeep::{DType, Error, Region, Result};
use shardkeep_format::Catalog;
use shardkeep_layout::{Dims, row_major_strides};
use shardkeep_store::{FileReader, Store};

pub(crate) use build::Builder;
pub(crate) use crc::{Stretch, crcs};
pub(crate) use find::{find, read_text};
pub(crate) use window::Window;

const OPEN_FILES: NonZero<usize> = NonZero::new(64).unwrap();
/// The number of the "file" that has what was inside pickles.
const IN_MEMORY: usize = usize::MAX;

/// A tensor where it lies.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Tensor {
    pub(crate) dtype: DType,
    pub(crate) shape: Dims,
    pub(crate) is_numpy: bool,
    /// None is empty, and each lies within its file.
    pub(crate) pieces: Vec<Piece>,
}

/// A box of a tensor.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Piece {
    pub(crate) region: Region,
    /// The rank that wrote it.
    pub(crate) rank: usize,
    pub(crate) file: usize,
    /// Of its first element, in bytes.
    pub(crate) offset: u64,
    /// In elements, and 0 along a dimension of length 1.
    pub(crate) strides: Dims,
}

/// The elements from the first of a box to its last.
fn span(shape: &[usize], strides: &[usize]) -> usize {
    let steps = shape
        .iter()
        .zip(strides)
        .map(|(len, stride)| len.saturating_sub(1).saturating_mul(*stride));
    steps.fold(1, usize::saturating_add)
}

fn is_row_major(shape: &[usize], strides: &[usize]) -> bool {
    shape
        .iter()
        .zip(strides)
        .zip(row_major_strides(shape))
        .all(|((&len, &stride), dense)| len == 1 || stride == dense)
}

impl Tensor {
    /// A whole tensor in `bytes`, whose first element is at `start`. `None` if it does not fit.
    pub(crate) fn within(
        bytes: &Stretch,
        start: usize,
        dtype: DType,
        shape: Dims,
        strides: &[usize],
    ) -> Option<Self> {
        let count = shardkeep_layout::element_count(&shape)
            .ok()
            .filter(|_| strides.len() == shape.len())?;
        let mut tensor = Self { dtype, shape, is_numpy: false, pieces: Vec::new() };
        if count > 0 {
            let end = start.checked_add(span(&tensor.shape, strides))?.checked_mul(dtype.size())?;
            let offset =
                (end as u64 <= bytes.len).then(|| bytes.offset + (start * dtype.size()) as u64)?;
            let strides = strides
                .iter()
                .zip(&tensor.shape)
                .map(|(&stride, &len)| if len > 1 { stride } else { 0 });
            let (region, strides) = (Region::whole(&tensor.shape), strides.collect());
            tensor.pieces.push(Piece { region, rank: 0, file: bytes.file, offset, strides });
        }
        Some(tensor)
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Its dimensions from the largest stride to the smallest, unless that is their own order. Those
    /// of length 1 and expanded ones have no stride to go by, and keep their places.
    fn dim_order(&self) -> Option<Vec<usize>> {
        let strided = |piece: &Piece| {
            Vec::from_iter((0..self.shape.len()).filter(|&dim| piece.strides[dim] > 0))
        };
        let piece = self.pieces.iter().max_by_key(|piece| strided(piece).len())?;
        let (places, mut order) = (strided(piece), Vec::from_iter(0..self.shape.len()));
        let mut sorted = places.clone();
        sorted.sort_by_key(|&dim| std::cmp::Reverse(piece.strides[dim]));
        places.into_iter().zip(sorted).for_each(|(place, dim)| order[place] = dim);
        (!order.is_sorted()).then_some(order)
    }

    /// Its one piece, if it is whole and row-major.
    pub(crate) fn dense(&self) -> Option<&Piece> {
        self.pieces
            .first()
            .filter(|it| self.pieces.len() == 1 && is_row_major(&self.shape, &it.strides))
    }
}

/// An open checkpoint of another tool.
pub struct Foreign {
    /// The name of its format.
    pub format: &'static str,
    /// What a user should know about how it was read.
    pub notes: Vec<String>,
    path: PathBuf,
    catalog: Catalog,
    /// For each array, by offset in the tensor.
    pieces: Vec<Vec<Piece>>,
    store: Arc<dyn Store>,
    /// Each with its size.
    files: Vec<(PathBuf, u64)>,
    open: Mutex<LruCache<usize, Arc<dyn FileReader>>>,
    memory: Arc<InMemory>,
    /// Stretches that have a CRC, each with it and with its name.
    records: Vec<(Stretch, u32, String)>,
}

impl Foreign {
    /// The size of all its files.
    pub fn stored_bytes(&self) -> u64 {
        self.files.iter().map(|file| file.1).sum()
    }

    /// Checks all stored CRCs, and returns the bytes that they cover. Collective.
    pub fn check(&self, team: &mut Team<'_>) -> Result<u64> {
        let stretches = Vec::from_iter(self.records.iter().map(|it| it.0));
        let found = crcs(team, &stretches, |file| Ok((self.open(file)?, self.file_path(file))))?;
        let Some(((stretch, _, name), _)) =
            self.records.iter().zip(found).find(|(record, crc)| record.1 != *crc)
        else {
            return Ok(stretches.iter().map(|it| it.len).sum());
        };
        let within = |piece: &Piece| {
            piece.file == stretch.file
                && (stretch.offset..stretch.offset + stretch.len).contains(&piece.offset)
        };
        let leaf = self
            .pieces
            .iter()
            .position(|it| it.iter().any(within))
            .and_then(|array| self.catalog.leaf_of(array));
        let error = Error::damaged(
            &self.file_path(stretch.file),
            format!("CRC mismatch in its record {name}"),
        );
        Err(leaf.iter().fold(error, |error, leaf| error.and(format!("tensor {}", leaf.path))))
    }
}

impl Source for Foreign {
    fn path(&self) -> &Path {
        &self.path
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

struct InMemory(Vec<u8>);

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
