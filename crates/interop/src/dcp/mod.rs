//! PyTorch's distributed checkpoint: a pickle that lists items, each a `torch.save` archive in a
//! rank's file.

mod read;
mod write;

pub(crate) use read::read;
pub(crate) use write::arrange;
