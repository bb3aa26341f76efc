//! Plans are made from schemas and catalogs alone, so these tests have no tensors, files or ranks.

mod load;
mod save;
mod transfer;

use shardkeep_core::{Form, Hints, LeafSchema, Place, Result, SavePlan, Schema, Schemas};
use shardkeep_format::{Catalog, DType};
use shardkeep_layout::{Mesh, Rule};

fn tensor(name: &str, shape: &[usize], place: Place) -> LeafSchema {
    let form = Form::Tensor { dtype: DType::F32, shape: shape.into(), place };
    LeafSchema { path: name.into(), form, hints: Hints::default() }
}

fn rows(size: usize) -> Place {
    Place::Rule(Rule::split(Mesh::line(size), 0))
}

/// The plan of `rank` in a job of `size`, in which `leaves` gives each rank's schema.
fn save_plan(
    rank: usize,
    size: usize,
    leaves: impl Fn(usize) -> Vec<LeafSchema>,
) -> Result<SavePlan> {
    let schema = |rank| Schema { leaves: leaves(rank), attributes: Vec::new() };
    let all = (0..size).map(|rank| Schemas::of(&schema(rank), rank)).reduce(Schemas::merge);
    SavePlan::new(all.unwrap(), &schema(rank), rank, size)
}

/// The catalog of tensors whose replicas are equal.
fn catalog_of(size: usize, leaves: impl Fn(usize) -> Vec<LeafSchema>) -> Catalog {
    let plan = save_plan(0, size, leaves).unwrap();
    plan.catalog(&vec![false; plan.own.len()], Vec::new()).unwrap().0
}
