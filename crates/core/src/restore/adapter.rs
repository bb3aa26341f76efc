//! Asking a binding for its targets, which depend on what the source has.

use std::collections::HashSet;

use shardkeep_format::{Attribute, Catalog, KeyPath, Leaf};

use crate::collective::Collective;
use crate::error::Result;
use crate::plan::{NameIndex, Remarks};
use crate::state::State;

/// What a load can take.
#[derive(Clone, Copy)]
pub struct Offered<'a> {
    pub catalog: &'a Catalog,
    /// The selected leaves, under their new names.
    pub leaves: &'a [Leaf],
    /// The attributes, under the same names.
    pub attributes: &'a [Attribute],
    /// Positions in `leaves` for which no rank had a target. `None` at the first request.
    pub leftovers: Option<&'a [usize]>,
}

/// An adapter's targets.
#[derive(Default)]
pub struct Adapted {
    pub state: State<'static>,
    /// The paths of the leaves that are to be passed over.
    pub ignored: Vec<KeyPath>,
    /// Whether it would also take leaves for which no rank has a target, as a load hook does.
    pub takes_leftovers: bool,
}

/// Makes a state once the source is known, and takes part in the votes on filling it.
pub trait Adapter {
    /// The targets for a source. If there are leftovers that some rank takes, all are asked again.
    fn state(&self, offered: Offered<'_>) -> Result<Adapted>;

    /// Called when the slots have their values, and no tensor has been written.
    fn check(&self) -> Result<()>;

    /// Called when the tensors are filled.
    fn commit(&self) -> Result<Remarks>;
}

/// Collective.
///
/// A load hook may take a leaf whose name its module lacks. No rank can tell such a leaf from
/// another pipeline stage's, so the ranks find the leaves that none has a target for, and ask again.
pub(super) fn adapt(
    ranks: &mut Collective<'_>,
    adapter: &dyn Adapter,
    offered: Offered<'_>,
) -> Result<Adapted> {
    let first = adapter.state(offered);
    let takes_leftovers = first.as_ref().map(|it| it.takes_leftovers).map_err(Clone::clone);
    if !ranks.reduce(takes_leftovers, |a, b| a || b, |any| any)? {
        return first;
    }
    let first = first?;
    let common = |a: Vec<usize>, b: Vec<usize>| {
        a.into_iter().filter(|position| b.binary_search(position).is_ok()).collect()
    };
    let leftovers = ranks.reduce(untaken(&first, offered.leaves), common, |all| all)?;
    if leftovers.is_empty() {
        return Ok(first);
    }
    drop(first);
    ranks.vote(adapter.state(Offered { leftovers: Some(&leftovers), ..offered }))
}

/// The positions of the leaves that this rank neither takes nor passes over, ascending.
fn untaken(adapted: &Adapted, leaves: &[Leaf]) -> Result<Vec<usize>> {
    let matches = NameIndex::new(leaves.iter().map(|it| &it.path)).pair(adapted.state.paths())?;
    let taken: HashSet<_> = matches.into_iter().flatten().collect();
    let ignored: HashSet<_> = adapted.ignored.iter().collect();
    let is_untaken = |at: &usize| !taken.contains(at) && !ignored.contains(&leaves[*at].path);
    Ok((0..leaves.len()).filter(is_untaken).collect())
}
