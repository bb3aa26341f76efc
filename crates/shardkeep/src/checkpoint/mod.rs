//! A checkpoint's folder: finding, reading, verifying and committing it.

mod commit;
mod find;
mod names;
mod source;
mod verify;

pub use commit::publish;
pub use find::checkpoints_in;
pub use names::{MANIFEST, is_ours};
pub use source::Checkpoint;
pub use verify::{Verdict, verify};
