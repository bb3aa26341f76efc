//! The codec, the box copy and the planner, each alone and on one core.

#![allow(missing_docs, reason = "criterion's macros make public items")]

use criterion::{BatchSize, BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use shardkeep::{Buffer, Communicator, DType, Layout, Options, State, bf16};
use shardkeep_core::files_of;
use shardkeep_format::{Decoder, Encoder, Encoding};
use shardkeep_tests::giant::{Job, Sharding};

const CHUNK_BYTES: usize = 256 << 10;

/// About normal, as weights are.
fn weights() -> impl Iterator<Item = f32> {
    let mut rng = fastrand::Rng::with_seed(0);
    std::iter::repeat_with(move || (0..12).map(|_| rng.f32() - 0.5).sum::<f32>() * 0.02)
}

fn codec(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("codec");
    group.throughput(Throughput::Bytes(CHUNK_BYTES as u64));
    let singles = Vec::from_iter(weights().flat_map(f32::to_le_bytes).take(CHUNK_BYTES));
    let halves =
        Vec::from_iter(weights().flat_map(|it| bf16::from_f32(it).to_le_bytes()).take(CHUNK_BYTES));
    group.bench_function("checksum", |it| it.iter(|| Encoding::raw(&singles)));
    let (mut encoder, mut decoder) = (Encoder::default(), Decoder::default());
    for (dtype, raw) in [(DType::F32, singles), (DType::BF16, halves)] {
        group.bench_function(BenchmarkId::new("compress", dtype), |it| {
            it.iter_batched_ref(
                || raw.clone(),
                |chunk| encoder.compress(dtype, chunk),
                BatchSize::PerIteration,
            );
        });
        let mut stored = raw.clone();
        let (len, encoding) = encoder.compress(dtype, &mut stored);
        group.bench_function(BenchmarkId::new("decode", dtype), |it| {
            it.iter(|| {
                decoder.decode(dtype, &stored[..len], &encoding, CHUNK_BYTES).unwrap().len()
            });
        });
    }
}

/// A redistribution on one rank is a copy of its boxes.
fn box_copy(criterion: &mut Criterion) {
    const SHAPE: [usize; 2] = [65_536, 384];
    let len = SHAPE[0] * SHAPE[1];
    let (comm, options) = (Communicator::solo(), Options::new().threads(1).cast(true));
    let (source, mut singles, mut halves) =
        (vec![1f32; 2 * len], vec![0f32; len], vec![bf16::ZERO; len]);
    let mut group = criterion.benchmark_group("box copy");
    group.throughput(Throughput::Bytes(4 * len as u64)).sample_size(10);
    for (name, strides) in [
        ("dense", [384, 1]),
        ("half of each row", [768, 1]),
        ("transposed", [1, 65_536]),
        ("cast", [384, 1]),
    ] {
        let target =
            if name == "cast" { Buffer::from(&mut halves) } else { Buffer::from(&mut singles) };
        let (mut from, mut into) = (State::new(), State::new());
        from.tensor("box", Buffer::from(&source).with_strides(strides), SHAPE, Layout::whole());
        into.tensor("box", target, SHAPE, Layout::whole());
        group.bench_function(name, |it| {
            it.iter(|| options.redistribute(&comm, &from, &mut into).unwrap())
        });
    }
}

/// Rank 0's share, in a simulated job.
fn planner(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("planner");
    group.sample_size(10);
    for job in [512, 1024].map(|size| Job::new(size, Sharding::Rules)) {
        let agreement = job.agree();
        group.bench_function(BenchmarkId::new("agree", job.size), |it| {
            it.iter_custom(|count| (0..count).map(|_| agreement.plan_on(0).unwrap().time).sum())
        });
        let catalog = agreement.plan_on(0).unwrap().catalog;
        group.bench_function(BenchmarkId::new("list chunks", job.size), |it| {
            it.iter(|| files_of(&catalog, 0, job.size).flat_map(|plan| plan.into_tiles()).count());
        });
    }
}

criterion_group!(parts, codec, box_copy, planner);
criterion_main!(parts);
