//! Asking a binding for its targets, which depend on what the source has.

use std::collections::HashSet;

use super::pair;
use crate::Result;
use crate::state::{Adapted, Adapter, Offered};
use crate::team::Team;

/// Collective.
///
/// A load hook may take a leaf whose name its module lacks. No rank can tell such a leaf from
/// another pipeline stage's, so the ranks find the leaves that none has a target for, and ask again.
pub(super) fn adapt(
    team: &mut Team<'_>,
    adapter: &dyn Adapter,
    offered: Offered<'_>,
) -> Result<Adapted> {
    let first = adapter.state(offered);
    let takes_leftovers = first.as_ref().map(|it| it.takes_leftovers).map_err(Clone::clone);
    if !team.reduce(takes_leftovers, |a, b| a || b, |any| any)? {
        return first;
    }
    let first = first?;
    let common = |a: Vec<usize>, b: Vec<usize>| {
        a.into_iter().filter(|position| b.binary_search(position).is_ok()).collect()
    };
    let leftovers = team.reduce(untaken(&first, offered), common, |all| all)?;
    if leftovers.is_empty() {
        return Ok(first);
    }
    drop(first);
    let second = adapter.state(Offered { leftovers: Some(&leftovers), ..offered });
    team.vote(second)
}

/// The positions of the leaves that this rank neither takes nor passes over, ascending.
fn untaken(adapted: &Adapted, offered: Offered<'_>) -> Result<Vec<usize>> {
    let paths = Vec::from_iter(offered.leaves.iter().map(|leaf| &leaf.path));
    let matches = pair(&Vec::from_iter(adapted.state.paths()), &paths)?;
    let taken: HashSet<_> = matches.into_iter().flatten().collect();
    let ignored: HashSet<_> = adapted.ignored.iter().collect();
    Ok((0..paths.len()).filter(|at| !taken.contains(at) && !ignored.contains(paths[*at])).collect())
}
