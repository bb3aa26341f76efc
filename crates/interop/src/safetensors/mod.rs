//! safetensors: one file, or several with an index, as Hugging Face keeps them.

mod header;
mod read;
mod write;

pub(crate) use read::{read, restore_ties};
pub(crate) use write::arrange;
