//! One rank's part of the benchmark's state.

use std::path::Path;

use shardkeep::internal::Team;
use shardkeep::{Buffer, Communicator, DType, KeyPath, Layout, Mesh, Options, Result, State};
use shardkeep_format::checksum;
use shardkeep_interop::Stored;
use shardkeep_store::AlignedBuffer;

/// Every tensor split by rows, in one page-aligned buffer so that raw I/O can use the same bytes.
pub struct Shards {
    tensors: Vec<(KeyPath, DType, Vec<usize>, Layout, usize)>,
    memory: AlignedBuffer,
    len: usize,
    checksum: u128,
    /// Over all ranks.
    pub total_bytes: usize,
}

impl Shards {
    pub fn load(comm: &Communicator, path: &Path) -> Result<Self> {
        let stored =
            Stored::open(&mut Team::open(comm, &Options::new(), "a look at the state")?, path)?;
        let (catalog, all) =
            (stored.source().catalog(), Layout::on(&Mesh::new([("dp", comm.size())])));
        let mut tensors = Vec::new();
        for leaf in &catalog.leaves {
            let array = &catalog.arrays[leaf.content.arrays()[0]];
            let layout =
                if array.shape.is_empty() { all.clone() } else { all.clone().split("dp", 0) };
            let len = layout.shard(&array.shape, comm.rank())?.len() * array.dtype.size();
            tensors.push((leaf.path.clone(), array.dtype, array.shape.to_vec(), layout, len));
        }
        let len = tensors.iter().map(|tensor| tensor.4).sum::<usize>().next_multiple_of(4096);
        let mut shards = Self {
            tensors,
            memory: AlignedBuffer::default(),
            len,
            checksum: 0,
            total_bytes: catalog.raw_bytes() as usize,
        };
        shards.memory = AlignedBuffer::zeroed(len).map_err(shardkeep::Error::out_of_memory)?;
        shardkeep::load(comm, &mut shards.state(), path)?;
        shards.checksum = checksum(shards.bytes());
        Ok(shards)
    }

    pub fn clear(&mut self) {
        self.memory.bytes_mut().fill(0);
    }

    /// Fails unless the bytes are those that were first loaded.
    pub fn check(&self) -> crate::Outcome {
        if checksum(self.bytes()) == self.checksum {
            Ok(())
        } else {
            Err("the state came back changed".into())
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.memory.bytes()[..self.len]
    }

    pub fn state(&mut self) -> State<'_> {
        let (mut state, mut rest) = (State::new(), self.memory.bytes_mut());
        for (path, dtype, shape, layout, len) in &self.tensors {
            let bytes = rest.split_off_mut(..*len).expect("the buffer fits the tensors");
            state.tensor(path, Buffer::from(bytes).with_dtype(*dtype), shape, layout);
        }
        state
    }
}
