//! Plain values: what a state holds besides tensors.

pub(crate) mod de;
mod encoder;
pub(crate) mod ser;
mod tree;

pub use encoder::{Container, ValueEncoder};
pub use tree::{MAX_VALUE_BYTES, MAX_VALUE_DEPTH, Value};
