//! The boxes of a catalog's arrays that are in this rank's memory.

use std::collections::HashMap;

use shardkeep_layout::Region;

use super::{Block, Scratch, Supply, Want};
use crate::{Error, Result};

#[derive(Default)]
pub(crate) struct Holdings<'a>(HashMap<usize, Vec<Block<'a>>>);

impl<'a> Holdings<'a> {
    pub(crate) fn insert(&mut self, array: usize, mut blocks: Vec<Block<'a>>) {
        blocks.sort_unstable_by(|a, b| a.region().cmp(b.region()));
        self.0.insert(array, blocks);
    }

    /// The block that contains `region`.
    pub(crate) fn find(&self, array: usize, region: &Region) -> Result<&Block<'a>> {
        let blocks = self.0.get(&array).map_or(&[][..], Vec::as_slice);
        let candidates =
            &blocks[..blocks.partition_point(|it| it.region().offset() <= region.offset())];
        let found = candidates.iter().rfind(|block| block.region().contains(region));
        found.ok_or_else(|| {
            Error::invalid(format!("this rank does not hold {region} of array {array}"))
        })
    }
}

impl Supply for Holdings<'_> {
    fn is_memory(&self) -> bool {
        true
    }

    fn fill(&self, wants: Vec<Want<'_>>, _: &mut Scratch) -> Result<()> {
        for Want { array, mut into } in wants {
            into.copy_from(self.find(array, into.region())?);
        }
        Ok(())
    }
}
