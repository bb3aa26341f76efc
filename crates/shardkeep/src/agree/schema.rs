//! The ranks' schemas on their way to one another.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use shardkeep_format::DType;
use shardkeep_layout::Dims;

use crate::message::{decode, encode};
use crate::state::{Declared, DeclaredAttribute, Form, Local, Marks, Place};
use crate::{Error, KeyPath, Result};

/// Each distinct encoded schema, with the ranks that have it. Equal ones merge on the way to rank
/// 0, so a regular layout costs the same at any world size.
#[derive(Serialize, Deserialize)]
pub(super) struct Schemas(Vec<(Vec<u8>, Vec<usize>)>);

/// A distinct schema.
pub(super) struct Kind {
    /// The ranks that have it, ascending.
    pub(super) ranks: Vec<usize>,
    pub(super) schema: Vec<Declared>,
    pub(super) attributes: Vec<DeclaredAttribute>,
}

/// A form whose place is a position in a table, since a place may list thousands of ranks.
#[derive(Serialize, Deserialize)]
enum ShortForm {
    Value { is_per_rank: bool },
    Tensor(DType, Dims, usize),
}

impl Schemas {
    pub(super) fn of(Local { schema, attributes, .. }: &Local<'_>, rank: usize) -> Self {
        let (mut places, mut positions, mut last) = (Vec::<&Place>::new(), HashMap::new(), 0);
        let leaves = Vec::from_iter(schema.iter().map(|Declared { path, form, marks }| {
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
            (path, form, marks)
        }));
        Self(vec![(encode(&(places, leaves, attributes)), vec![rank])])
    }

    pub(super) fn merge(mut self, other: Self) -> Self {
        // A job has few regular kinds. Ranks with explicit boxes are each a kind, and not worth a search.
        const SEARCHED: usize = 256;
        for (schema, ranks) in other.0 {
            match self.0.iter_mut().take(SEARCHED).find(|kind| kind.0 == schema) {
                Some(kind) => kind.1.extend(ranks),
                None => self.0.push((schema, ranks)),
            }
        }
        self
    }

    /// By their lowest ranks.
    pub(super) fn kinds(self) -> Result<Vec<Kind>> {
        let kind = |(schema, mut ranks): (Vec<u8>, Vec<usize>)| {
            ranks.sort_unstable();
            let (places, leaves, attributes): (Vec<Place>, Vec<(KeyPath, ShortForm, Marks)>, _) =
                decode(&schema)?;
            let declared = |(path, form, marks)| {
                let form = match form {
                    ShortForm::Value { is_per_rank } => Form::Value { is_per_rank },
                    ShortForm::Tensor(dtype, shape, at) => {
                        Form::Tensor { dtype, shape, place: places.get(at)?.clone() }
                    }
                };
                Some(Declared { path, form, marks })
            };
            let schema = leaves.into_iter().map(declared).collect::<Option<_>>();
            let schema = schema.ok_or_else(|| Error::invalid("a rank's schema is malformed"))?;
            Ok(Kind { ranks, schema, attributes })
        };
        let mut kinds = self.0.into_iter().map(kind).collect::<Result<Vec<Kind>>>()?;
        kinds.sort_by_key(|kind| kind.ranks[0]);
        Ok(kinds)
    }
}
