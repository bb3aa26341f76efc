//! Python's pickle format, as data. Nothing that a pickle names is imported or called.

mod nodes;
mod read;
mod write;

pub(crate) use nodes::{Id, Node, Object, Pickle};
pub(crate) use read::{MAX_BYTES, parse};
pub(crate) use write::Writer;
