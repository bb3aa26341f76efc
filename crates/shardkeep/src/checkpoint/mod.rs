//! Checkpoints' folders: finding, reading, verifying, committing and removing them.

mod commit;
mod dcp_marker;
mod displaced;
mod find;
mod folder;
mod generation;
mod home;
mod names;
mod record;
mod remove;
mod scan;
mod sight;
mod source;
mod survey;
mod verify;

pub(crate) use commit::now_ms;
pub use commit::publish;
pub use dcp_marker::{has_dcp_marker, holds_checkpoint, write_dcp_marker};
pub use find::checkpoints_in;
pub(crate) use find::{lost, not_found, passed_over};
pub(crate) use folder::Folder;
pub use generation::Lineage;
pub(crate) use generation::{check_owner, record_commit, take_over};
pub(crate) use home::GivenPath;
pub use home::expand_home;
pub use names::{MANIFEST, is_desktop_file};
pub(crate) use names::{Marker, step_name};
pub(crate) use scan::Run;
pub(crate) use sight::Patience;
pub use source::Checkpoint;
pub(crate) use survey::{Condition, Entry, Order, ranked};
pub use verify::verify;
pub(crate) use verify::{check_files_exist, is_whole};
