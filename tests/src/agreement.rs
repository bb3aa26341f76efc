//! The steps of an agreement, for more ranks than one machine can run.

use std::time::{Duration, Instant};

use shardkeep_comm::Link;
use shardkeep_format::Catalog;

use shardkeep_core::{
    Contents, Result, SavePlan, Schemas, Sendable, Settings, State, decode, encode, joined,
};

/// The catalog of `size` ranks with these states, and the time that rank 0 computes for it. Each
/// rank's messages are made and merged as in a job, but none is sent and no replica is compared.
pub fn simulate_agreement<'a>(
    size: usize,
    state_of: impl Fn(usize) -> State<'a>,
) -> Result<(Catalog, Duration)> {
    let (first, timeout) = (state_of(0), Settings::default().timeout);
    let schema =
        |rank| Ok(Schemas::of(&state_of(rank).contents(rank, size, timeout)?.schema, rank));
    let parts = children(0, size, &schema, &Schemas::merge)?;

    let started = Instant::now();
    let Contents { schema, data, .. } = first.contents(0, size, timeout)?;
    let all = fold(Schemas::of(&schema, 0), &parts, &Schemas::merge)?;
    let plan = SavePlan::new(decode(&encode(&all))?, &schema, 0, size)?;
    let (differs, time) = (vec![false; plan.own.len()], started.elapsed());

    let announced = |rank| {
        let state = state_of(rank);
        let Contents { schema, data, .. } = state.contents(rank, size, timeout)?;
        let own = plan.positions_in(&schema);
        Ok(plan.announce((rank, &own), |at| data[at].value(), &differs))
    };
    let parts = children(0, size, &announced, &joined)?;

    let started = Instant::now();
    let all =
        fold(plan.announce((0, &plan.own), |at| data[at].value(), &differs), &parts, &joined)?;
    let (catalog, _) = plan.catalog(&differs, decode(&encode(&all))?)?;
    Ok((catalog, time + started.elapsed()))
}

/// The messages that `rank` gets from below.
fn children<T: Sendable>(
    rank: usize,
    size: usize,
    part: &impl Fn(usize) -> Result<T>,
    combine: &impl Fn(T, T) -> T,
) -> Result<Vec<Vec<u8>>> {
    let message =
        |child| Ok(encode(&fold(part(child)?, &children(child, size, part, combine)?, combine)?));
    Link::children_of(rank, size).map(message).collect()
}

fn fold<T: Sendable>(mine: T, parts: &[Vec<u8>], combine: &impl Fn(T, T) -> T) -> Result<T> {
    parts.iter().try_fold(mine, |all, part| Ok(combine(all, decode(part)?)))
}
