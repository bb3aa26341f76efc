//! A state as something to read: what it declares to the other ranks, and its bytes.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardkeep_format::DType;
use shardkeep_layout::{Dims, Kind, Region, Rule};

use super::{Entry, Marks, Role, State, TensorEntry};
use crate::engine::Block;
use crate::{KeyPath, Result};

/// What a rank says about one leaf. Ranks of a regular layout all say the same.
#[derive(Clone, PartialEq)]
pub(crate) struct Declared {
    pub(crate) path: KeyPath,
    pub(crate) form: Form,
    pub(crate) marks: Marks,
}

/// An attribute's place, name and encoded value.
pub(crate) type DeclaredAttribute = (KeyPath, String, Vec<u8>);

#[derive(Clone, PartialEq)]
pub(crate) enum Form {
    Value { is_per_rank: bool },
    Tensor { dtype: DType, shape: Dims, place: Place },
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Place {
    Whole,
    PerRank,
    Rule(Rule),
    Boxes(Vec<Region>),
}

/// A leaf's bytes on this rank.
pub(crate) enum Data<'a> {
    Blocks(Vec<Block<'a>>),
    Value { encoded: Vec<u8>, digest: u128 },
}

impl<'a> Data<'a> {
    /// A value has none.
    pub(crate) fn blocks(&self) -> &[Block<'a>] {
        match self {
            Self::Blocks(blocks) => blocks,
            Self::Value { .. } => &[],
        }
    }
}

/// One rank's checked state. `schema` and `data` run in parallel.
pub(crate) struct Local<'a> {
    pub(crate) schema: Vec<Declared>,
    pub(crate) data: Vec<Data<'a>>,
    pub(crate) attributes: Vec<DeclaredAttribute>,
}

impl State<'_> {
    pub(crate) fn local(
        &self,
        rank: usize,
        world_size: usize,
        timeout: Duration,
    ) -> Result<Local<'_>> {
        self.check()?;
        self.wait_for_streams(timeout)?;
        let mut leaves = self.entries.iter().map(|(path, entry, marks)| {
            let (form, data) = entry.lower(rank, world_size).map_err(|error| error.about(path))?;
            Ok((Declared { path: path.clone(), form, marks: marks.clone() }, data))
        });
        let mut all =
            (Vec::with_capacity(self.entries.len()), Vec::with_capacity(self.entries.len()));
        leaves.try_for_each(|leaf: Result<_>| leaf.map(|leaf| all.extend([leaf])))?;
        let attributes = self.attributes.iter().map(|(path, name, value)| {
            let (encoded, _) = value.encode().map_err(|error| error.about(path))?;
            Ok((path.clone(), name.clone(), encoded))
        });
        Ok(Local { schema: all.0, data: all.1, attributes: attributes.collect::<Result<_>>()? })
    }
}

impl Entry<'_> {
    fn lower(&self, rank: usize, world_size: usize) -> Result<(Form, Data<'_>)> {
        match self {
            Self::Value(value, role) => {
                let ((encoded, digest), is_per_rank) =
                    (value.encode()?, !matches!(role, Role::Shared));
                Ok((Form::Value { is_per_rank }, Data::Value { encoded, digest }))
            }
            Self::Tensor(entry @ TensorEntry { buffer, shape, layout, further }) => {
                let mut blocks = Vec::new();
                for placed in entry.placed(rank, world_size) {
                    let (buffer, shard, _) = placed?;
                    let block = |piece| buffer.memory.block(buffer.dtype, piece);
                    blocks.extend(shard.pieces().iter().map(block));
                }
                let place = match (layout.kind(), further.is_empty()) {
                    (Kind::Whole, true) => Place::Whole,
                    (Kind::PerRank, true) => Place::PerRank,
                    (Kind::Rule(rule) | Kind::Member(rule, _), true) => Place::Rule(rule.clone()),
                    _ => Place::Boxes(blocks.iter().map(|it| it.region().clone()).collect()),
                };
                Ok((
                    Form::Tensor { dtype: buffer.dtype, shape: shape.clone(), place },
                    Data::Blocks(blocks),
                ))
            }
        }
    }
}
