//! The unit of every read and transfer.

use shardkeep_format::{Catalog, DType};
use shardkeep_layout::Region;

use super::block::BlockMut;

/// A box of an array, and the memory that it is to be copied to.
pub struct Want<'a> {
    /// The array's position in the catalog.
    pub array: usize,
    /// The box and its memory. If its dtype is not the array's, elements are cast.
    pub into: BlockMut<'a>,
}

impl<'a> Want<'a> {
    /// Into `bytes`, in row-major order.
    pub fn dense(array: usize, dtype: DType, region: Region, bytes: &'a mut [u8]) -> Self {
        Self { array, into: BlockMut::dense(dtype, region, bytes) }
    }

    pub(crate) fn reborrow(&mut self) -> Want<'_> {
        Want { array: self.array, into: self.into.reborrow() }
    }

    /// The box's size in the array's own dtype.
    pub(crate) fn stored_bytes(&self, catalog: &Catalog) -> usize {
        self.into.region().len() * catalog.arrays[self.array].dtype.size()
    }
}
