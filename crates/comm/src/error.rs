//! The error of this crate.

/// A failure of the ranks to communicate. The channel is unusable after it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct CommError(pub String);

pub(crate) type Result<T> = std::result::Result<T, CommError>;
