//! The choices that a user makes for an export.

use shardkeep_core::Selection;
use shardkeep_format::DType;

/// A format to write.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Target {
    /// One file, or a folder as Hugging Face keeps it.
    Safetensors,
    /// One file of `torch.save`.
    Torch,
    /// A folder of PyTorch's distributed checkpoint.
    Dcp,
}

/// What to export.
#[derive(Debug, Clone, Default)]
pub struct Export {
    /// By default torch for a name that ends in `.pt`, `.pth` or `.bin`, and otherwise safetensors.
    pub target: Option<Target>,
    /// Keeps the names below this prefix, and drops the prefix.
    pub only: Option<String>,
    /// Converts floating-point tensors to this type.
    pub dtype: Option<DType>,
    /// Starts another file before this size is passed. A larger tensor gets a file to itself.
    pub max_file_size: Option<u64>,
    /// Takes this rank's copy of each per-rank tensor.
    pub rank: Option<usize>,
    /// Replaces an earlier export.
    pub overwrite: bool,
}

impl Export {
    pub(super) fn selection(&self) -> Selection {
        Selection { subtree: self.only.clone(), ..Selection::default() }
    }
}
