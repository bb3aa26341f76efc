//! Checking memory that has just been loaded against the source, once more.

use shardkeep_format::{DType, checksum};

use super::{BlockMut, Need, Reader, Scratch, Want};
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
        team.work(team.workers(), 0, self.jobs(wants), |buffers, needs| {
            needs.into_iter().try_for_each(|need| self.confirm_one(need, buffers)).map(|()| 0)
        })
    }

    /// A whole chunk is hashed where it lies. A part of one, or a cast, is read again to compare.
    fn confirm_one(&self, need: Need<'_>, buffers: &mut Buffers) -> Result<()> {
        let Need { array, tile, holder, into: Some(target) } = need else { return Ok(()) };
        let (block, catalog) = (target.as_block(), self.source.catalog());
        let (dtype, region) = (block.dtype(), block.region());
        let loaded = block.packed(region.clone(), &mut buffers.loaded);
        let stored = self.source.locate(array, &tile, holder)?.encoding;
        if *region == tile && stored.is_some_and(|it| it.checksum() == checksum(loaded)) {
            return Ok(());
        }
        buffers.expected.resize(loaded.len(), 0);
        let into = Some(BlockMut::dense(dtype, region.clone(), &mut buffers.expected));
        self.fetch(vec![Need { array, tile, holder, into }], &mut buffers.reading)?;
        let same_truths =
            || loaded.iter().zip(&buffers.expected).all(|(a, b)| (*a == 0) == (*b == 0));
        if loaded == buffers.expected || dtype == DType::Bool && same_truths() {
            return Ok(());
        }
        let name = catalog.leaf_of(array).map_or("a tensor".into(), |leaf| leaf.path.to_string());
        Err(Error::new(
            ErrorKind::Io,
            format!("elements {region} of {name} changed in memory after they were loaded"),
        )
        .and("the checkpoint is whole; the memory is faulty, or something else writes to it"))
    }
}
