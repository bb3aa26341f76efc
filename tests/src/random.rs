//! Seeded random tensors, layouts and settings.

use fastrand::Rng;
use shardkeep::{Compression, DType, Options};

use crate::model::{Model, Scheme, Step};

/// A few tensors. Most are tiny, and about one in twelve spans many chunks.
pub fn models(rng: &mut Rng) -> Vec<Model> {
    let model = |number| {
        let shape = match rng.u8(..36) {
            0 => vec![rng.usize(100_000..400_000)],
            1 => vec![rng.usize(100..300), rng.usize(900..2500)],
            2 => vec![rng.usize(2..9), rng.usize(50..150), rng.usize(100..400)],
            _ => (0..rng.usize(..5))
                .map(|_| if rng.u8(..25) == 0 { 0 } else { rng.usize(1..12) })
                .collect(),
        };
        Model {
            name: format!("t{number}"),
            dtype: *rng.choice(DType::ALL).unwrap(),
            shape,
            salt: rng.u32(..).into(),
        }
    };
    (0..4).map(model).collect()
}

pub fn schemes(rng: &mut Rng, models: &[Model], world_size: usize) -> Vec<Scheme> {
    let scheme = |model: &Model| match rng.u8(..10) {
        0 => Scheme::Whole,
        1 => Scheme::Ranges(bounds(rng, model.shape.iter().product(), world_size)),
        2 | 3 => boxes(rng, &model.shape, world_size),
        _ => regular(rng, &model.shape, world_size),
    };
    models.iter().map(scheme).collect()
}

pub fn options(rng: &mut Rng) -> Options {
    let compression =
        rng.choice([Compression::Auto, Compression::None, Compression::Zstd]).unwrap();
    Options::new()
        .compression(compression)
        .memory(32 << rng.usize(20..24))
        .threads(rng.usize(1..4))
        .direct_io(rng.bool())
}

/// Cuts `0..len` into `count` stretches, some of which may be empty.
fn bounds(rng: &mut Rng, len: usize, count: usize) -> Vec<usize> {
    let mut bounds: Vec<_> = (1..count).map(|_| rng.usize(..=len)).chain([0, len]).collect();
    bounds.sort_unstable();
    bounds
}

fn boxes(rng: &mut Rng, shape: &[usize], world_size: usize) -> Scheme {
    let mut cells = vec![(vec![0; shape.len()], shape.to_vec())];
    for _ in 0..if shape.is_empty() { 0 } else { rng.usize(..8) } {
        let (cell, dim) = (rng.usize(..cells.len()), rng.usize(..shape.len()));
        let (mut rest, at) = (cells[cell].clone(), rng.usize(..=cells[cell].1[dim]));
        (rest.0[dim], rest.1[dim], cells[cell].1[dim]) = (rest.0[dim] + at, rest.1[dim] - at, at);
        cells.push(rest);
    }
    let mut by_rank = vec![Vec::new(); world_size];
    for cell in cells {
        let copies = if rng.bool() { 1 } else { rng.usize(1..=world_size) };
        rng.choose_multiple(0..world_size, copies)
            .into_iter()
            .for_each(|rank| by_rank[rank].push(cell.clone()));
    }
    Scheme::Boxes(by_rank)
}

/// The sizes of up to three axes over `size` ranks.
pub fn axes(rng: &mut Rng, mut size: usize) -> Vec<usize> {
    let mut axes = Vec::new();
    for _ in 0..rng.usize(..3) {
        axes.push(
            rng.choice(Vec::from_iter((1..=size).filter(|&it| size.is_multiple_of(it)))).unwrap(),
        );
        size /= axes[axes.len() - 1];
    }
    axes.push(size);
    axes
}

fn regular(rng: &mut Rng, shape: &[usize], world_size: usize) -> Scheme {
    let mut ranks = Vec::from_iter(0..world_size);
    if rng.u8(..4) == 0 {
        rng.shuffle(&mut ranks);
        ranks.truncate(rng.usize(1..=world_size));
    }
    let axes = axes(rng, ranks.len());
    let padded: Vec<_> =
        shape.iter().map(|len| len + if rng.u8(..5) == 0 { rng.usize(..6) } else { 0 }).collect();
    let mut order = Vec::from_iter(0..axes.len());
    rng.shuffle(&mut order);
    let flat = (rng.u8(..4) == 0).then(|| {
        let start = rng.usize(..9);
        (order.pop().unwrap(), start, start + padded.iter().product::<usize>() + rng.usize(..9))
    });
    let step = |axis: usize| {
        let step = match (rng.u8(..8), rng.choice(0..shape.len())) {
            (0..3, Some(dim)) => Step::Split(dim),
            (3, Some(dim)) => Step::Strided(dim, rng.usize(1..4)),
            (4, Some(dim)) => Step::Sections(
                dim,
                bounds(rng, padded[dim], 3).windows(2).map(|it| it[1] - it[0]).collect(),
            ),
            (5, _) => Step::Only(rng.usize(..axes[axis])),
            _ => Step::Replicate,
        };
        (axis, step)
    };
    Scheme::Regular { steps: order.into_iter().map(step).collect(), axes, ranks, padded, flat }
}
