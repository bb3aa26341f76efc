//! Checking memory that has just been loaded against the source, once more.

use shardkeep_format::{DType, checksum};
use shardkeep_layout::unravel;

use super::{Block, BlockMut, Need, Reader, Scratch, Want, packed};
use crate::team::Team;
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
struct Buffers {
    reading: Scratch,
    loaded: Vec<u8>,
    expected: Vec<u8>,
}

impl Reader<'_> {
    /// Checks that `wants` hold what they were filled with. Not collective.
    pub(crate) fn confirm(&self, team: &mut Team<'_>, wants: Vec<Want<'_>>) -> Result<()> {
        team.work(team.workers(), 0, self.jobs(wants, 1), |buffers, needs| {
            self.confirm_batch(&needs, buffers).map(|()| 0)
        })
    }

    /// A whole chunk is hashed. A part of one, or a cast, is read again to compare.
    fn confirm_batch(&self, needs: &[Need<'_>], buffers: &mut Buffers) -> Result<()> {
        let blocks =
            Vec::from_iter(needs.iter().flat_map(|need| &need.into).map(BlockMut::as_block));
        let mut doubtful = Vec::new();
        for ((need, block), loaded) in
            needs.iter().zip(&blocks).zip(packed(&blocks, &mut buffers.loaded)?)
        {
            let stored = self.source.locate(need.array, &need.tile, need.holder)?.encoding;
            if *block.region() != need.tile
                || stored.is_none_or(|it| it.checksum() != checksum(loaded))
            {
                doubtful.push((need, block, loaded));
            }
        }
        buffers.expected.resize(doubtful.iter().map(|it| it.2.len()).sum(), 0);
        let mut rest = &mut buffers.expected[..];
        let again = doubtful.iter().map(|&(need, block, loaded)| {
            let bytes = rest.split_off_mut(..loaded.len());
            let into =
                bytes.map(|bytes| BlockMut::dense(block.dtype(), block.region().clone(), bytes));
            Need { tile: need.tile.clone(), into, ..*need }
        });
        self.fetch(again.collect(), &mut buffers.reading)?;
        let mut rest = &buffers.expected[..];
        doubtful.into_iter().try_for_each(|(need, block, loaded)| {
            let expected = rest.split_off(..loaded.len()).expect("it was sized for them");
            if loaded == expected {
                Ok(())
            } else {
                self.compare(need.array, block, loaded, expected)
            }
        })
    }

    fn compare(
        &self,
        array: usize,
        block: &Block<'_>,
        loaded: &[u8],
        expected: &[u8],
    ) -> Result<()> {
        let (dtype, region) = (block.dtype(), block.region());
        let pairs = loaded.chunks(dtype.size()).zip(expected.chunks(dtype.size())).enumerate();
        let differs = |a: &[u8], b: &[u8]| {
            if dtype == DType::Bool { (a == [0]) != (b == [0]) } else { a != b }
        };
        let wrong =
            Vec::from_iter(pairs.filter(|(_, (a, b))| differs(a, b)).map(|(at, (a, _))| (at, a)));
        let Some(&(first, _)) = wrong.first() else { return Ok(()) };
        let index = unravel(first, region.shape());
        let index =
            Vec::from_iter(index.iter().zip(region.offset()).map(|(at, offset)| at + offset));
        let name = self
            .source
            .catalog()
            .leaf_of(array)
            .map_or("a tensor".into(), |leaf| leaf.path.to_string());
        let memory = block
            .device()
            .map_or("memory".into(), |it| format!("the memory of GPU {}", it.ordinal()));
        let are_zero = wrong.iter().all(|(_, bytes)| bytes.iter().all(|&byte| byte == 0));
        let how = if are_zero { "are zero" } else { "differ" };
        Err(Error::new(
            ErrorKind::Storage,
            format!("elements {region} of {name} changed in {memory} after they were loaded"),
        )
        .and(format!("{} of them {how}, the first at {index:?}", wrong.len()))
        .and("the checkpoint is whole; the memory is faulty, or something else writes to it"))
    }
}
