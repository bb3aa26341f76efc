//! A safetensors header, or an index, and the data after a zero byte. What opens must import.

#![no_main]

use std::path::Path;
use std::sync::Arc;

use shardkeep::internal::Team;
use shardkeep::{Communicator, Options};
use shardkeep_interop::{NewLayout, Rules, Stored, diff, reshard};
use shardkeep_store::Store;
use shardkeep_store::simulated::SimulatedStore;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut parts = input.splitn(2, |&byte| byte == 0);
    let (header, data) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    let store = SimulatedStore::default();
    let files = [
        ("/a.safetensors", &[&header.len().to_le_bytes(), header, data].concat()[..]),
        ("/a.safetensors.index.json", header),
    ];
    let (comm, options) =
        (Communicator::solo(), Options::new().threads(1).with_store(Arc::new(store.clone())));
    let team = &mut Team::open(&comm, &options, "fuzzing").unwrap();
    for (path, bytes) in files.map(|(path, bytes)| (Path::new(path), bytes)) {
        store.create(path, 0).unwrap().write_at(0, bytes).unwrap();
        let Ok(stored) = Stored::open(team, path) else { continue };
        reshard(team, &stored, "/new".as_ref(), &NewLayout::WorldSize(2), &Rules::default(), true)
            .unwrap();
        let imported = Stored::open(team, "/new".as_ref()).unwrap();
        assert!(diff(team, [stored.source(), imported.source()], &[]).unwrap().0.is_empty());
    }
});
