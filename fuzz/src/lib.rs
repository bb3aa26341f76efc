//! What the fuzz targets for other tools' files share.

use std::path::Path;
use std::sync::Arc;

use shardkeep::internal::Team;
use shardkeep::{Communicator, Options};
use shardkeep_interop::{NewLayout, Rules, Stored, diff, reshard};
use shardkeep_store::Store;
use shardkeep_store::simulated::SimulatedStore;

/// Stores each file under its name, in order. What then opens must import, and compare as equal.
pub fn assert_imports_or_is_refused(files: &[(&str, &[u8])]) {
    let store = SimulatedStore::default();
    let (comm, options) =
        (Communicator::solo(), Options::new().threads(1).with_store(Arc::new(store.clone())));
    let (team, new) = (&mut Team::open(&comm, &options, "fuzzing").unwrap(), Path::new("/new"));
    for (name, bytes) in files {
        let path = &Path::new("/").join(name);
        store.put(path, bytes).unwrap();
        let Ok(stored) = Stored::open_checked(team, path) else { continue };
        if stored.source().catalog().raw_bytes() <= 1 << 20 {
            reshard(team, &stored, new, &NewLayout::WorldSize(2), &Rules::default(), true).unwrap();
            let imported = Stored::open(team, new).unwrap();
            assert!(diff(team, [stored.source(), imported.source()], &[]).unwrap().0.is_empty());
        }
    }
}
