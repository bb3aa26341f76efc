//! Sample order and dropout masks as pure functions, which `shardkeep::replay` exports.
//!
//! Resumed runs depend on every result, so none may change.

#![forbid(unsafe_code)]

mod dropout;
mod order;
mod philox;

pub use dropout::{Dropout, ReplayError, Row};
pub use order::SampleOrder;
pub use philox::philox;
