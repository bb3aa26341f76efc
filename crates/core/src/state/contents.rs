//! A state as something to read: its schema, and its bytes.

use std::time::Duration;

use shardkeep_format::DType;
use shardkeep_layout::{Kind, Region};

use super::leaves::{Entry, Scope, State, StateOrError};
use super::value::Encoded;
use crate::error::{ErrorExt, Result};
use crate::memory::Block;
use crate::plan::{Form, LeafSchema, Place, Schema};

/// One rank's checked state. `data` runs parallel to the schema's leaves.
#[derive(Default)]
pub struct Contents<'a> {
    pub schema: Schema,
    pub data: Vec<Data<'a>>,
    pub(crate) metadata: Vec<(String, String)>,
    pub(crate) notes: Vec<String>,
}

/// A leaf's bytes on this rank.
pub enum Data<'a> {
    Blocks(Vec<Block<'a>>),
    Value(Encoded),
}

impl Data<'_> {
    /// A value is one block of bytes.
    pub fn blocks(&self) -> Vec<Block<'_>> {
        match self {
            Self::Blocks(blocks) => blocks.clone(),
            Self::Value((bytes, _)) => {
                vec![Block::dense(DType::U8, Region::whole([bytes.len()]), bytes)]
            }
        }
    }

    pub fn value(&self) -> Option<&Encoded> {
        if let Self::Value(value) = self { Some(value) } else { None }
    }
}

impl State<'_> {
    pub fn contents(&self, rank: usize, size: usize, timeout: Duration) -> Result<Contents<'_>> {
        self.prepare(timeout)?;
        let count = self.entries.len();
        let (mut leaves, mut data) = (Vec::with_capacity(count), Vec::with_capacity(count));
        for (path, entry, hints) in &self.entries {
            let (form, bytes) = read(entry, rank, size).map_err(|error| error.about(path))?;
            leaves.push(LeafSchema { path: path.clone(), form, hints: hints.clone() });
            data.push(bytes);
        }
        let attributes = self.attributes.iter().map(|(path, name, value)| {
            Ok((
                path.clone(),
                name.clone(),
                value.encoded().map_err(|error| error.about(path))?.0.to_vec(),
            ))
        });
        let schema = Schema { leaves, attributes: attributes.collect::<Result<_>>()? };
        Ok(Contents { schema, data, metadata: self.metadata.clone(), notes: self.notes.clone() })
    }
}

fn read<'a>(entry: &'a Entry<'_>, rank: usize, size: usize) -> Result<(Form, Data<'a>)> {
    let tensor = match entry {
        Entry::Tensor(tensor) => tensor,
        Entry::Value(value, scope) => {
            let is_per_rank = !matches!(scope, Scope::Shared);
            return Ok((Form::Value { is_per_rank }, Data::Value(value.encode()?)));
        }
    };
    let (dtype, mut blocks) = (tensor.dtype(), Vec::new());
    for placed in tensor.placed(rank, size) {
        let (buffer, shard, _) = placed?;
        blocks.extend(shard.pieces().iter().map(|piece| buffer.memory.block(dtype, piece)));
    }
    let place = match (tensor.shards[0].1.kind(), tensor.shards.len()) {
        (Kind::Whole, 1) => Place::Whole,
        (Kind::PerRank, 1) => Place::PerRank,
        (Kind::Rule(rule) | Kind::Member(rule, _), 1) => Place::Rule(rule.clone()),
        _ => Place::Boxes(blocks.iter().map(|it| it.region().clone()).collect()),
    };
    Ok((Form::Tensor { dtype, shape: tensor.shape.clone(), place }, Data::Blocks(blocks)))
}

pub(crate) fn contents_of<'r>(
    state: StateOrError<'r, '_>,
    rank: usize,
    size: usize,
    timeout: Duration,
) -> Result<Contents<'r>> {
    state.map_err(Clone::clone)?.contents(rank, size, timeout)
}
