//! A mesh on the first line and a rules file after it, applied to a real tensor.

#![no_main]

use std::sync::Arc;

use shardkeep::internal::Team;
use shardkeep::{Communicator, Layout, Mesh, Options, State};
use shardkeep_interop::{NewLayout, Rules, Stored, reshard};
use shardkeep_store::simulated::SimulatedStore;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (mesh, rules) = text.split_once('\n').unwrap_or((text, ""));
    let (mesh, rules) = (mesh.parse::<Mesh>(), Rules::parse(rules, "rules"));
    let (Some(mesh), Ok(rules)) = (mesh.ok().filter(|mesh| mesh.size() <= 16), rules) else {
        return;
    };
    let (comm, options) = (
        Communicator::solo(),
        Options::new().threads(1).with_store(Arc::new(SimulatedStore::default())),
    );
    let weight = Vec::from_iter(0..48u8);
    options
        .save(&comm, State::new().tensor("weight", &weight, [12, 4], Layout::whole()), "/old")
        .unwrap();
    let team = &mut Team::open(&comm, &options, "fuzzing").unwrap();
    let stored = Stored::open(team, "/old".as_ref()).unwrap();
    if reshard(team, &stored, "/new".as_ref(), &NewLayout::Mesh(mesh), &rules, false).is_ok() {
        assert_eq!(options.read("/new").unwrap().tensor("weight").unwrap().bytes(), weight);
    }
});
