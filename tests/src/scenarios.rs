//! Seeded round trips that run on any communicator. Every rank derives the same case from the seed.

use std::path::Path;

use fastrand::Rng;
use shardkeep::Communicator;

use crate::model::{Shards, assert_tree_is};
use crate::random;

pub fn save(comm: &Communicator, seed: u64, path: &Path) {
    let rng = &mut Rng::with_seed(seed);
    let models = random::models(rng);
    let mut shards =
        Shards::filled(&models, &random::schemes(rng, &models, comm.size()), comm.rank());
    let report = random::options(rng).save(comm, &shards.state(), path).unwrap();
    assert_eq!(report.notes, [""; 0], "seed {seed}");
}

/// Loads what `save` wrote, into other layouts.
pub fn load(comm: &Communicator, seed: u64, path: &Path) {
    let (models, rng) = (random::models(&mut Rng::with_seed(seed)), &mut Rng::with_seed(!seed));
    let mut shards =
        Shards::garbage(&models, &random::schemes(rng, &models, comm.size()), comm.rank());
    random::options(rng).load(comm, &mut shards.state(), path).unwrap();
    shards.assert_loaded();
}

/// Gathers, scatters into other layouts, redistributes into yet others, and gathers on all ranks.
pub fn exchange(comm: &Communicator, seed: u64) {
    let rng = &mut Rng::with_seed(seed);
    let (models, options, root) =
        (random::models(rng), random::options(rng), rng.usize(..comm.size()));
    let [first, second, third] = [(); 3].map(|()| random::schemes(rng, &models, comm.size()));

    let tree =
        options.gather(comm, &Shards::filled(&models, &first, comm.rank()).state(), root).unwrap();
    assert_eq!(tree.is_some(), comm.rank() == root);
    tree.iter().for_each(|tree| assert_tree_is(tree, &models));

    let mut scattered = Shards::garbage(&models, &second, comm.rank());
    options.scatter(comm, tree.as_ref(), &mut scattered.state(), root).unwrap();
    scattered.assert_loaded();

    let mut moved = Shards::garbage(&models, &third, comm.rank());
    options.redistribute(comm, &scattered.state(), &mut moved.state()).unwrap();
    moved.assert_loaded();
    assert_tree_is(&options.all_gather(comm, &moved.state()).unwrap(), &models);
}
