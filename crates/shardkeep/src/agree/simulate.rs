//! The steps of an agreement, for more ranks than one machine can run.

use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use shardkeep_comm::Link;
use shardkeep_format::Catalog;

use super::{Schemas, announce, build, data_of, merge};
use crate::message::{decode, encode, joined};
use crate::{Options, Result, State};

/// The catalog of `size` ranks with these states, and the time that rank 0 computes for it. Each
/// rank's messages are made and merged as in a job, but none is sent and no replica is compared.
pub fn simulate_agreement<'a>(
    size: usize,
    state_of: impl Fn(usize) -> State<'a>,
) -> Result<(Catalog, Duration)> {
    let (first, timeout) = (state_of(0), Options::new().timeout);
    let schema = |rank| Ok(Schemas::of(&state_of(rank).local(rank, size, timeout)?, rank));
    let parts = children(0, size, &schema, &Schemas::merge)?;

    let started = Instant::now();
    let local = first.local(0, size, timeout)?;
    let all = fold(Schemas::of(&local, 0), &parts, &Schemas::merge)?;
    let kinds = decode::<Schemas>(&encode(&all))?.kinds()?;
    let leaves = merge::merge(&kinds, size)?;
    let (differs, mut time) = (vec![false; leaves.len()], started.elapsed());

    let announced = |rank| {
        let state = state_of(rank);
        let local = state.local(rank, size, timeout)?;
        Ok(announce(&leaves, &data_of(&leaves, &local), &differs, rank))
    };
    let parts = children(0, size, &announced, &joined)?;

    let started = Instant::now();
    let data = data_of(&leaves, &local);
    let all = fold(announce(&leaves, &data, &differs, 0), &parts, &joined)?;
    let (catalog, _) = build::build(0, size, &leaves, &data, &differs, decode(&encode(&all))?)?;
    time += started.elapsed();
    Ok((catalog, time))
}

/// The messages that `rank` gets from below.
fn children<T: Serialize + DeserializeOwned>(
    rank: usize,
    size: usize,
    part: &impl Fn(usize) -> Result<T>,
    combine: &impl Fn(T, T) -> T,
) -> Result<Vec<Vec<u8>>> {
    let message =
        |child| Ok(encode(&fold(part(child)?, &children(child, size, part, combine)?, combine)?));
    Link::children_of(rank, size).map(message).collect()
}

fn fold<T: DeserializeOwned>(
    mine: T,
    parts: &[Vec<u8>],
    combine: &impl Fn(T, T) -> T,
) -> Result<T> {
    parts.iter().try_fold(mine, |all, part| Ok(combine(all, decode(part)?)))
}
