//! The error of this crate.

/// A layout that does not fit its tensor or its mesh.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct LayoutError(pub(crate) String);

pub(crate) type Result<T> = std::result::Result<T, LayoutError>;

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::error::LayoutError(format!($($message)+)));
        }
    };
}
pub(crate) use ensure;
