//! Collecting the ranks' schemas, of which equal ones are sent only once.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use shardkeep_format::{DType, KeyPath};
use shardkeep_layout::Dims;

use crate::encoding::{decode, encode};
use crate::error::{Error, ErrorExt, Result};
use crate::plan::schema::{Form, Hints, LeafSchema, Place, Schema};

/// Each distinct encoded schema, with the ranks that have it. Equal ones merge on the way to rank
/// 0, so a regular layout costs the same at any world size.
#[derive(Serialize, Deserialize)]
pub struct Schemas(Vec<(Vec<u8>, Vec<usize>)>);

pub(super) struct DistinctSchema {
    /// The ranks that have it, ascending.
    pub(super) ranks: Vec<usize>,
    pub(super) schema: Schema,
}

/// A form whose place is a position in a table, since a place may list thousands of ranks.
#[derive(Serialize, Deserialize)]
enum ShortForm {
    Value { is_per_rank: bool },
    Tensor(DType, Dims, usize),
}

impl Schemas {
    pub fn of(Schema { leaves, attributes }: &Schema, rank: usize) -> Self {
        let (mut places, mut positions, mut last) = (Vec::<&Place>::new(), HashMap::new(), 0);
        let leaves = Vec::from_iter(leaves.iter().map(|LeafSchema { path, form, hints }| {
            let form = match form {
                &Form::Value { is_per_rank } => ShortForm::Value { is_per_rank },
                Form::Tensor { dtype, shape, place } => {
                    if places.get(last) != Some(&place) {
                        last = *positions.entry(place).or_insert(places.len());
                        places.extend((last == places.len()).then_some(place));
                    }
                    ShortForm::Tensor(*dtype, shape.clone(), last)
                }
            };
            (path, form, hints)
        }));
        Self(vec![(encode(&(places, leaves, attributes)), vec![rank])])
    }

    pub fn merge(mut self, other: Self) -> Self {
        // A job has few regular schemas. With explicit boxes each rank has its own, and searching is a waste.
        const SEARCHED: usize = 256;
        for (schema, ranks) in other.0 {
            match self.0.iter_mut().take(SEARCHED).find(|distinct| distinct.0 == schema) {
                Some(distinct) => distinct.1.extend(ranks),
                None => self.0.push((schema, ranks)),
            }
        }
        self
    }

    /// By their lowest ranks.
    pub(super) fn decode(self) -> Result<Vec<DistinctSchema>> {
        let distinct = |(schema, mut ranks): (Vec<u8>, Vec<usize>)| {
            ranks.sort_unstable();
            let (places, leaves, attributes): (Vec<Place>, Vec<(KeyPath, ShortForm, Hints)>, _) =
                decode(&schema)?;
            let declared = |(path, form, hints)| {
                let form = match form {
                    ShortForm::Value { is_per_rank } => Form::Value { is_per_rank },
                    ShortForm::Tensor(dtype, shape, at) => {
                        Form::Tensor { dtype, shape, place: places.get(at)?.clone() }
                    }
                };
                Some(LeafSchema { path, form, hints })
            };
            let leaves = leaves.into_iter().map(declared).collect::<Option<_>>();
            let leaves = leaves.ok_or_else(|| Error::invalid("a rank's schema is malformed"))?;
            Ok(DistinctSchema { ranks, schema: Schema { leaves, attributes } })
        };
        let mut schemas =
            self.0.into_iter().map(distinct).collect::<Result<Vec<DistinctSchema>>>()?;
        schemas.sort_by_key(|distinct| distinct.ranks[0]);
        Ok(schemas)
    }
}
