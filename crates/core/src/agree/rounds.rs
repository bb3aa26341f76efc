//! From each rank's own state to one catalog, the same on all ranks.
//!
//! It takes three rounds. The schemas are merged into a plan, the copies of each leaf are compared,
//! and the ranks announce their values.

use shardkeep_format::Catalog;

use super::replicas::differing_leaves;
use crate::call::Call;
use crate::error::Result;
use crate::memory::Holdings;
use crate::plan::{HeldArray, SavePlan, Schemas};
use crate::state::Contents;

/// The catalog of all ranks' states, and this rank's bytes of it. Collective.
pub(crate) fn agree<'a>(
    call: &mut Call<'_>,
    contents: &'a Result<Contents<'_>>,
) -> Result<(Catalog, Holdings<'a>)> {
    let (rank, contents) = (call.rank(), contents.as_ref().map_err(Clone::clone));
    let mine = contents.clone().map(|it| Schemas::of(&it.schema, rank));
    let schemas = call.ranks.reduce(mine, Schemas::merge, |all| all)?;
    let Contents { schema, data, metadata, notes } = contents?;
    let plan = SavePlan::new(schemas, schema, rank, call.size())?;
    let differs = differing_leaves(call, &plan, data)?;
    let mine = plan.announce((rank, &plan.own), |at| data[at].value(), &differs);
    let announced = call.ranks.collect(Ok(mine))?;
    let (mut catalog, held) = plan.catalog(&differs, announced)?;
    catalog.step = call.settings.step.or(catalog.step);
    catalog.metadata.extend(metadata.iter().cloned());

    let mut holdings = Holdings::default();
    for HeldArray { array, leaf, row } in held {
        let mut blocks = data[leaf].blocks();
        if let Some((copy, place)) = row {
            let block = blocks.iter().find(|block| *block.region() == copy);
            blocks = Vec::from_iter(block.map(|block| block.placed_at(&place)));
        }
        holdings.insert(array, blocks);
    }
    call.recorder.notes.extend(plan.divergence_note(&differs).into_iter().chain(notes.clone()));
    call.recorder.phase("plan");
    Ok((catalog, holdings))
}
