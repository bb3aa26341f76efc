//! The boxes of a catalog's arrays that are in this rank's memory.

use std::collections::HashMap;

use shardkeep_cuda::Device;
use shardkeep_layout::Region;

use super::block::Block;
use super::copier::copying;
use super::want::Want;
use crate::error::{Error, ErrorExt, Result};

#[derive(Default)]
pub(crate) struct Holdings<'a> {
    blocks: HashMap<usize, Vec<Block<'a>>>,
    /// The first GPU that has any of them.
    pub(crate) device: Option<&'static dyn Device>,
}

impl<'a> Holdings<'a> {
    pub(crate) fn insert(&mut self, array: usize, mut blocks: Vec<Block<'a>>) {
        blocks.sort_unstable_by(|a, b| a.region().cmp(b.region()));
        self.device = self.device.or_else(|| blocks.first()?.device());
        self.blocks.insert(array, blocks);
    }

    /// Fills wants that each lie in one block.
    pub(crate) fn copy_to(&self, wants: Vec<Want<'_>>) -> Result<()> {
        copying(|copier| {
            wants.into_iter().try_for_each(|Want { array, into }| {
                copier.copy(&self.block(array, into.region())?, into)
            })
        })
    }

    /// `region` of an array, which must lie in one block.
    pub(crate) fn block(&self, array: usize, region: &Region) -> Result<Block<'a>> {
        let blocks = self.blocks.get(&array).map_or(&[][..], Vec::as_slice);
        let candidates =
            &blocks[..blocks.partition_point(|it| it.region().offset() <= region.offset())];
        let found = candidates.iter().rfind(|block| block.region().contains(region));
        found.map(|block| block.narrow(region.clone())).ok_or_else(|| {
            Error::invalid(format!("this rank does not hold {region} of array {array}"))
        })
    }
}
