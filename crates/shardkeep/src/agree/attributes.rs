//! Merging the ranks' attributes.

use std::collections::HashMap;

use shardkeep_format::{Attribute, Owners, Value};

use super::merge::line_over;
use super::schema::Kind;
use crate::Result;
use crate::state::DeclaredAttribute;

/// Each distinct attribute, in the order in which the lowest ranks give them.
pub(super) fn merge(kinds: &[Kind], world_size: usize) -> Result<Vec<Attribute>> {
    // Each has the positions of the kinds that gave it.
    let mut distinct = Vec::<(&DeclaredAttribute, Vec<usize>)>::new();
    let mut positions = HashMap::new();
    for (number, kind) in kinds.iter().enumerate() {
        for attribute in &kind.attributes {
            let position = *positions.entry(attribute).or_insert(distinct.len());
            match distinct.get_mut(position) {
                None => distinct.push((attribute, vec![number])),
                Some((_, givers)) if givers.last() != Some(&number) => givers.push(number),
                Some(_) => {}
            }
        }
    }
    let owners_of = |givers: &Vec<usize>| {
        let mut ranks = Vec::from_iter(givers.iter().flat_map(|&it| &kinds[it].ranks).copied());
        ranks.sort_unstable();
        Owners { world_size, mesh: line_over(&ranks, world_size) }
    };
    let mut known = HashMap::new();
    let attribute = |((path, name, value), givers): (&DeclaredAttribute, Vec<usize>)| {
        let owners = (givers.len() < kinds.len())
            .then(|| known.entry(givers).or_insert_with_key(owners_of).clone());
        Ok(Attribute {
            path: path.clone(),
            name: name.clone(),
            value: Value::decode(value)?,
            owners,
        })
    };
    distinct.into_iter().map(attribute).collect()
}
