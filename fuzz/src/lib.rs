//! What the fuzz targets for other tools' files share.

use std::path::Path;
use std::sync::Arc;

use shardkeep_core::{Call, Communicator, Settings};
use shardkeep_interop::{NewLayout, Rules, Stored, diff, reshard};
use shardkeep_store::{Store, Stores};
use shardkeep_tests::simulated::SimulatedStore;

/// Stores each file under its name, in order. What then opens must import, and compare as equal.
pub fn assert_imports_or_is_refused(files: &[(&str, &[u8])]) {
    let store = SimulatedStore::default();
    let (comm, stores) = (Communicator::solo(), Stores::only(Arc::new(store.clone())));
    let settings = Settings { threads: Some(1), stores, ..Settings::default() };
    let (call, new) =
        (&mut Call::open(&comm.channel, &settings, "fuzzing").unwrap(), Path::new("/new"));
    for (name, bytes) in files {
        let path = &Path::new("/").join(name);
        store.put(path, bytes).unwrap();
        let Ok(stored) = Stored::open_checked(call, path) else { continue };
        if stored.source().catalog().raw_bytes() <= 1 << 20 {
            reshard(call, &stored, new, &NewLayout::WorldSize(2), &Rules::default(), true).unwrap();
            let imported = Stored::open(call, new).unwrap();
            assert!(diff(call, [stored.source(), imported.source()], &[]).unwrap().0.is_empty());
        }
    }
}
