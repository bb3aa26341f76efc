//! What one rank holds of a state.

mod buffer;
mod contents;
#[cfg(feature = "cuda")]
mod cuda_buffer;
mod cuda_stream;
mod leaves;
mod targets;
mod value;

pub(crate) use buffer::Owner;
pub use buffer::{Buffer, Element, raw_buffer};
pub(crate) use contents::contents_of;
pub use contents::{Contents, Data};
#[cfg(feature = "cuda")]
pub use cuda_buffer::on_gpu;
pub use leaves::{Entry, Scope, State, StateOrError, TensorEntry};
pub(crate) use targets::Target;
pub use value::{Encoded, Readable, Slot, ValueAccess, Writable};
