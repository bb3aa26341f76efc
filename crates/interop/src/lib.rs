//! Work on stored checkpoints, ours and foreign: reshard, compare, import and export.
//!
//! Another tool's files become a `Source`, so the same reader serves both. Every function here is
//! collective, and the ranks share its work.

#![forbid(unsafe_code)]

mod dcp;
mod diff;
mod export;
mod files;
mod find;
mod foreign;
mod hub;
mod names;
mod output;
mod pickle;
mod reshard;
mod safetensors;
mod statistics;
mod stored;
mod torch;
mod tree;
mod zero;

pub use diff::{Difference, diff};
pub use export::{Export, Target, export};
pub use foreign::Foreign;
pub use reshard::{NewLayout, Rules, reshard};
pub use statistics::Statistics;
pub use stored::Stored;
