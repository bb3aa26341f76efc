//! Sample order and dropout masks as pure functions, which `shardkeep::replay` exports.
//!
//! Resumed runs depend on every result, so none may change.

#![forbid(unsafe_code)]

mod dropout;
mod order;
mod philox;

pub use dropout::{Dropout, Row};
pub use order::SampleOrder;
pub use philox::philox;

/// An argument that is out of range.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ReplayError(String);

type Result<T> = std::result::Result<T, ReplayError>;
