//! Filling a state from a catalog, whether its bytes are in files or on other ranks.
//!
//! All that can be checked without reading tensors is checked first, on all ranks. Then tensors
//! are filled, and values are assigned last.

mod adapt;
mod findings;
mod matching;
mod names;
mod streams;
mod ties;

use std::collections::BTreeSet;

use shardkeep_format::{Catalog, DType, Value, checksum};

pub use names::{chooser, pair, select, select_attributes, unused};

use crate::engine::{BlockMut, Holdings, Pools, Reader, SharedFabric, Want, moving, transfer};
use crate::message::encode;
use crate::state::{Offered, Role, State, ValueTarget};
use crate::team::Team;
use crate::{Error, ErrorKind, KeyPath, Report, Result};
use findings::Findings;
use matching::{Matcher, ValueSource};

/// Where a catalog's bytes are.
pub(crate) enum Origin<'a> {
    Files(&'a Reader<'a>),
    Ranks(&'a Holdings<'a>, &'a SharedFabric),
}

impl Origin<'_> {
    /// Makes ready for the tensors of a call, which are `wants` on this rank. Collective.
    pub(crate) fn prepare(&self, team: &mut Team<'_>, wants: &[Want<'_>]) -> Result<()> {
        let Self::Ranks(holdings, fabric) = self else { return Ok(()) };
        fabric.prepare(team, wants.iter().find_map(|want| want.into.device()).or(holdings.device))
    }

    /// Collective.
    pub(crate) fn fetch(
        &self,
        team: &mut Team<'_>,
        catalog: &Catalog,
        mut wants: Vec<Want<'_>>,
    ) -> Result<()> {
        match self {
            Self::Files(reader) => {
                let loaded = reader.load(team, &mut wants);
                wants.retain(|want| team.options.verify.unwrap_or(want.into.device().is_some()));
                let confirmed = loaded.and_then(|()| reader.confirm(team, wants));
                team.vote(confirmed)
            }
            Self::Ranks(holdings, fabric) => transfer(team, catalog, holdings, fabric, wants),
        }
    }
}

/// Collective. `source` names the catalog in messages.
pub(crate) fn restore(
    team: &mut Team<'_>,
    catalog: &Catalog,
    origin: &Origin<'_>,
    source: &str,
    state: &mut State<'_>,
) -> Result<Report> {
    let untouched = |error: Error| error.and("the state is unchanged");
    let (rank, size, settings) = (team.rank(), team.size(), &team.options.shared);
    let leaves = settings.choice.apply(catalog).map_err(|e| untouched(e.about(source)))?;
    let (adapter, mut adapted, mut ignored) = (state.adapter.clone(), None, Vec::new());
    if let Some(adapter) = &adapter {
        let attributes = &settings.choice.attributes(catalog);
        let offered = Offered { catalog, leaves: &leaves, attributes, leftovers: None };
        let built = adapt::adapt(team, &**adapter, offered).map_err(untouched)?;
        (adapted, ignored) = (Some(built.state), built.ignored);
    }
    let mesh = adapted.as_ref().map_or_else(|| state.mesh(size), |it| it.mesh(size));
    let is_wanted = chooser(&settings.choice.only);
    let targets = match &mut adapted {
        Some(adapted) => adapted.targets(rank, size, team.options.timeout, is_wanted),
        None => state.targets(rank, size, team.options.timeout, is_wanted),
    };
    let matched = targets.and_then(|targets| {
        Matcher::new(catalog, settings, rank, &mesh).run(&leaves, &ignored, targets)
    });
    let (plan, findings) = match matched {
        Ok((plan, findings)) => (plan, Ok(findings)),
        Err(error) => (Default::default(), Err(error)),
    };
    let findings = team.reduce(findings, Findings::merge, |all| all).map_err(untouched)?;
    findings.check(&leaves, source, size, settings.lenient).map_err(untouched)?;
    team.phase("plan");
    origin.prepare(team, &plan.wants).map_err(untouched)?;
    let mut pools = match origin {
        Origin::Files(reader) => {
            Pools::form(team, reader, plan.wants, &plan.kinds).map_err(untouched)?
        }
        Origin::Ranks(..) => Pools::none(plan.wants),
    };

    let values = fetch_values(team, catalog, origin, &plan.values).and_then(|values| {
        if let Origin::Files(reader) = origin {
            reader.survey(team, pools.own())?;
        }
        adapter.iter().try_for_each(|adapter| adapter.check()).map(|()| values)
    });
    let values = team.vote(values).map_err(untouched)?;
    ties::compare(team, catalog, origin, &plan.twins, findings.tie_rounds).map_err(untouched)?;
    team.phase("check");

    let partly = |error: Error| {
        error.and("the state's tensors may be partly overwritten; its values are unchanged")
    };
    origin.fetch(team, catalog, pools.own()).map_err(partly)?;
    pools.complete(team, catalog).map_err(partly)?;
    team.aftermath = Some("this rank's state has been overwritten");
    let zeroed = moving(|mover| plan.padding.into_iter().try_for_each(|it| mover.zero(it)));
    let mut pairs = plan.values.into_iter().zip(&values);
    let assigned = zeroed.and_then(|()| {
        pairs.try_for_each(|((path, target, _), value)| {
            target.slot.set(value).map_err(|e| e.about(path))
        })
    });
    let committed = assigned.and_then(|()| adapter.iter().try_for_each(|adapter| adapter.commit()));
    team.vote(committed).map_err(|error| error.and("the state is partly overwritten"))?;
    team.phase("read");

    let used = leaves.iter().zip(&findings.used).filter(|it| *it.1);
    let arrays: BTreeSet<_> = used.flat_map(|it| it.0.content.arrays()).collect();
    Ok(Report {
        step: catalog.step,
        raw_bytes: arrays.into_iter().map(|array| catalog.arrays[array].byte_len() as u64).sum(),
        missing: findings.unfilled(),
        unexpected: findings.unexpected(&leaves).map(KeyPath::name).collect(),
        notes: findings.notes(&leaves),
        ..Report::default()
    })
}

/// Collective. Each value is checked against its target's type, on this rank only.
fn fetch_values(
    team: &mut Team<'_>,
    catalog: &Catalog,
    origin: &Origin<'_>,
    values: &[(&KeyPath, ValueTarget<'_>, ValueSource)],
) -> Result<Vec<Value>> {
    let mut encoded = vec![Vec::new(); values.len()];
    let mut wants = Vec::new();
    for ((_, _, source), bytes) in values.iter().zip(&mut encoded) {
        if let ValueSource::Stored { array, region } | ValueSource::Seed { array, region, .. } =
            source
        {
            bytes.resize(region.len(), 0);
            wants.push(Want {
                array: *array,
                into: BlockMut::dense(DType::U8, region.clone(), bytes),
            });
        }
    }
    origin.fetch(team, catalog, wants)?;
    let decode =
        |((path, target, source), bytes): (&(&KeyPath, ValueTarget<'_>, ValueSource), Vec<u8>)| {
            let value = match (source, target.role) {
                (ValueSource::Inline(value), _) => value.clone(),
                (ValueSource::Seed { number, .. }, Role::Rng(from_seed)) => {
                    from_seed(checksum(&encode(&(bytes, path.name(), number, team.size()))) as u64)?
                }
                _ => Value::decode(&bytes)
                    .map_err(|error| Error::new(ErrorKind::Corrupt, error).about(path))?,
            };
            let misfit = |error| {
                Error::new(
                    ErrorKind::Mismatch,
                    format!("{path}: the saved {value} does not fit its target: {error}"),
                )
            };
            target.slot.check(&value).map_err(misfit)?;
            Ok(value)
        };
    values.iter().zip(encoded).map(decode).collect()
}
