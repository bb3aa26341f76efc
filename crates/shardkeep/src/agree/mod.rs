//! From each rank's own state to one catalog, the same on all ranks.
//!
//! Three rounds: the schemas are merged, copies are compared, and values announce their sizes.

mod attributes;
mod build;
mod compare;
mod merge;
mod schema;
mod simulate;

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use shardkeep_format::{Catalog, Reason};

use crate::Result;
use crate::engine::Holdings;
use crate::report::some_of;
use crate::state::{Data, Local};
use crate::team::Team;
use merge::{Merged, Shape};
use schema::Schemas;
pub use simulate::simulate_agreement;

/// Larger values are stored as arrays, so that the manifest stays small.
const MAX_INLINE_BYTES: usize = 16 << 10;

/// A state over all ranks, and this rank's bytes of it.
pub(crate) struct Agreed<'a> {
    pub(crate) catalog: Catalog,
    pub(crate) holdings: Holdings<'a>,
    pub(crate) notes: Vec<String>,
}

/// What a rank says about a value of which its copy is stored.
#[derive(Serialize, Deserialize)]
enum Announced {
    Inline(Vec<u8>),
    Stored { len: usize, digest: u128 },
}

/// Collective.
pub(crate) fn agree<'a>(team: &mut Team<'_>, local: &'a Result<Local<'_>>) -> Result<Agreed<'a>> {
    let (rank, local) = (team.rank(), local.as_ref().map_err(Clone::clone));
    let mine = local.clone().map(|local| Schemas::of(local, rank));
    let kinds = team.reduce(mine, Schemas::merge, |all| all)?.kinds()?;
    let leaves = merge::merge(&kinds, team.size())?;
    let data = data_of(&leaves, local?);
    let differs = compare::differing(team, &leaves, &data)?;
    let announced = team.collect(Ok(announce(&leaves, &data, &differs, rank)))?;
    let (mut catalog, holdings) =
        build::build(rank, team.size(), &leaves, &data, &differs, announced)?;
    catalog.attributes = attributes::merge(&kinds, team.size())?;
    catalog.step = team.options.shared.step.or(catalog.step);
    let differing: Vec<_> = leaves
        .iter()
        .zip(differs)
        .filter(|it| it.1 && it.0.reason_to_keep() == Reason::Diverged)
        .map(|it| it.0.path)
        .collect();
    let note = format!(
        "the ranks' copies of {} differ, so all are kept as per-rank state, which loads only on {} ranks",
        some_of(&differing, ", "),
        team.size()
    );
    team.phase("plan");
    Ok(Agreed {
        catalog,
        holdings,
        notes: Some(note).into_iter().filter(|_| !differing.is_empty()).collect(),
    })
}

/// This rank's bytes of each leaf.
fn data_of<'a, 'b>(leaves: &[Merged<'_>], local: &'a Local<'b>) -> Vec<Option<&'a Data<'b>>> {
    let own = || local.schema.iter().map(|it| &it.path).zip(&local.data);
    let data: Vec<_> = if leaves.iter().map(|leaf| leaf.path).eq(own().map(|it| it.0)) {
        local.data.iter().map(Some).collect()
    } else {
        let by_path: HashMap<_, _> = own().collect();
        leaves.iter().map(|leaf| by_path.get(leaf.path).copied()).collect()
    };
    data.into_iter().zip(leaves).map(|(data, leaf)| data.filter(|_| leaf.tie.is_none())).collect()
}

/// Each with its leaf's position and the rank.
fn announce(
    leaves: &[Merged<'_>],
    data: &[Option<&Data<'_>>],
    differs: &[bool],
    rank: usize,
) -> Vec<(usize, usize, Announced)> {
    let announce = |(position, leaf): (usize, &Merged<'_>)| {
        let (Shape::Value { is_per_rank }, Some(Data::Value { encoded, digest })) =
            (&leaf.shape, data[position])
        else {
            return None;
        };
        let announced = match *is_per_rank || differs[position] {
            false if leaf.ranks[0] != rank => return None,
            false if encoded.len() <= MAX_INLINE_BYTES => Announced::Inline(encoded.clone()),
            _ => Announced::Stored { len: encoded.len(), digest: *digest },
        };
        Some((position, rank, announced))
    };
    leaves.iter().enumerate().filter_map(announce).collect()
}
