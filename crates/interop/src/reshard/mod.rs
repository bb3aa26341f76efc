//! Rewriting a source as a checkpoint with another layout.

mod carry;
mod rules;

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use shardkeep::internal::{
    Lineage, Reader, Team, has_dcp_marker, publish, spread_replicas, write_dcp_marker,
};
use shardkeep::{Mesh, Report, Result};
use shardkeep_format::{Array, Catalog, Content};
use shardkeep_layout::{Distribution, Rule};

pub use rules::Rules;

use crate::Stored;

/// The ranks to lay a checkpoint out for.
#[derive(Debug, Clone)]
pub enum NewLayout {
    /// One axis, which takes over each tensor's main split.
    WorldSize(usize),
    /// Named axes, each of which takes over the splits on the axis of its name.
    Mesh(Mesh),
}

/// Writes all of `stored` to the folder `destination`, which may be its own.
pub fn reshard(
    team: &mut Team<'_>,
    stored: &Stored,
    destination: &Path,
    layout: &NewLayout,
    rules: &Rules,
    overwrite: bool,
) -> Result<Report> {
    let (source, lineage) = match stored {
        Stored::Checkpoint(checkpoint) => {
            (stored.source(), Lineage::Kept(checkpoint.manifest.commit))
        }
        Stored::Foreign(_) => (stored.source(), Lineage::Latest),
    };
    let (catalog, notes) = lay_out(source.catalog(), layout, rules)?;
    let store = team.options.store().clone();
    team.on_first(|| if overwrite { Ok(()) } else { crate::check_vacant(&*store, destination) })?;
    let reader = Reader::new(source, team);
    let mut report = publish(team, destination, &catalog, &reader, lineage)?;
    report.notes.extend(notes);
    report.notes.extend(team.on_first(|| match has_dcp_marker(&*store, source.path()) {
        true => write_dcp_marker(&*store, destination),
        false => Ok(None),
    })?);
    Ok(report)
}

/// The same leaves and arrays, on other ranks. Per-rank leaves keep the ranks that they came from.
fn lay_out(old: &Catalog, layout: &NewLayout, rules: &Rules) -> Result<(Catalog, Vec<String>)> {
    let mesh = match layout {
        NewLayout::Mesh(mesh) => mesh.clone(),
        NewLayout::WorldSize(size) if old.mesh.shape().len() == 1 => {
            Mesh::new([(old.mesh.name(0), *size)])
        }
        NewLayout::WorldSize(size) => Mesh::line(*size),
    };
    mesh.check()?;
    rules.check(&mesh)?;
    let mut chosen = vec![None; old.arrays.len()];
    let mut matched = HashSet::new();
    // Tied names share an array, which follows the first rule that matches any of them.
    let mut leaves = Vec::from_iter(old.leaves.iter().map(|it| (rules.find(&it.path.name()), it)));
    leaves.sort_by_key(|it| it.0.unwrap_or(usize::MAX));
    for (found, leaf) in leaves {
        let Content::Tensor(position) = leaf.content else { continue };
        if chosen[position].is_some() {
            continue;
        }
        let array = &old.arrays[position];
        matched.extend(found);
        let rule = match found {
            _ if array.shape.is_empty() => Rule::replicated(mesh.clone()),
            Some(number) => {
                rules.apply(number, &mesh, &array.shape).map_err(|error| error.about(&leaf.path))?
            }
            None => carry::carry(array, &mesh, matches!(layout, NewLayout::WorldSize(_))),
        };
        chosen[position] = Some(rule);
    }
    let mut shared = HashSet::<Arc<Distribution>>::new();
    let arrays = old.arrays.iter().zip(chosen).map(|(array, rule)| {
        // The arrays of values and of per-rank copies only need a place.
        let rule = rule.unwrap_or_else(|| carry::by_rows(&array.shape, &Mesh::line(mesh.size())));
        let distribution = Arc::new(Distribution::Rule(rule));
        let distribution = shared.get(&distribution).cloned().unwrap_or(distribution);
        shared.insert(distribution.clone());
        Array::new(array.dtype, &array.shape, distribution)
    });
    let mut catalog = Catalog {
        world_size: mesh.size(),
        arrays: arrays.collect(),
        mesh: mesh.clone(),
        ..old.clone()
    };
    spread_replicas(&mut catalog);
    catalog.check()?;
    Ok((catalog, rules.unmatched(&matched)))
}
