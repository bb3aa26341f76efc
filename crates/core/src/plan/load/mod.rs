//! The plan for filling a rank's targets from a catalog.

mod copies;
mod findings;
mod generators;
mod matching;

pub use copies::Copies;
pub use findings::{Findings, Remarks};
pub use matching::{LoadPlan, LoadSource, TiedBoxes, ValueSource};
