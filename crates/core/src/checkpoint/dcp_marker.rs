//! The file by which programs that use DCP tell a finished checkpoint from an abandoned folder.
//!
//! DCP writes `.metadata` last, and torchtitan deletes a step that lacks it. So a checkpoint that
//! stands in for one of DCP's gets a file of that name once it is committed. Nothing of ours needs it.

use std::path::Path;

use shardkeep_store::Store;

use super::condition::Condition;
use super::folder::Folder;
use super::location::Location;
use crate::error::Result;

pub(super) const DCP_MARKER: &str = ".metadata";
/// DCP's own reader unpickles it. `c` names a module, so that reader's error quotes the sentence.
const TEXT: &[u8] =
    b"cThis is a shardkeep checkpoint; pass shardkeep's StorageReader to load it\n-\n.";

/// Whether the folder has our marker, and not DCP's own file. A kill may have cut it short.
pub fn has_dcp_marker(store: &dyn Store, folder: &Path) -> bool {
    let has_dcp_data =
        || store.list(folder).is_ok_and(|all| all.iter().any(|it| it.ends_with(".distcp")));
    let start = store.read(&folder.join(DCP_MARKER), TEXT.len() + 1);
    start.is_ok_and(|start| TEXT.starts_with(&start) && !(start.is_empty() && has_dcp_data()))
}

/// Marks a committed checkpoint, durably. Returns a note if DCP's own file is there, which stays.
pub fn write_dcp_marker(location: &Location) -> Result<Option<String>> {
    let folder @ Folder { store, path } = location.folder();
    let is_ours = folder.create(DCP_MARKER, TEXT)? || has_dcp_marker(store, path);
    folder.sync()?;
    let path = path.display();
    Ok((!is_ours).then(|| format!("{path} also holds an older checkpoint of DCP's, which DCP's own reader would load; remove its {DCP_MARKER} and *.distcp files before the next save")))
}

/// Whether a folder holds a checkpoint of ours, whole or not, or one of DCP's.
pub fn holds_checkpoint(location: &Location) -> Result<bool> {
    let folder @ Folder { store, path } = location.folder();
    let (condition, names) = folder.examine()?;
    let has_dcps =
        names.iter().any(|name| name.ends_with(DCP_MARKER)) && !has_dcp_marker(store, path);
    Ok(has_dcps || !matches!(condition, Condition::Vacant))
}
