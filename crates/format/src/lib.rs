//! The on-disk format that `proto/shardkeep.proto` specifies. Bytes in, bytes out.
//!
//! Decoding checks everything once. After it, code trusts the types.

mod catalog;
mod codec;
mod dtype;
mod index;
mod manifest;
mod number;
mod path;
mod planes;
mod value;
mod wire;

pub use catalog::{
    Array, Attribute, Catalog, Content, Framework, Leaf, Owners, PerRank, Reason, Stack,
};
pub use codec::{Decoder, Encoder, Encoding};
pub use dtype::DType;
pub use index::{Chunk, ChunkIndex, ChunkKey};
pub use manifest::{Commit, DataFile, Manifest, SaveId, Summary};
pub use number::{can_cast, cast, to_complex};
pub use path::{Key, KeyPath, check_tree, printable};
pub use value::{Value, from_value, to_value};

/// The format version that this build writes, and the highest that it reads.
pub const VERSION: u32 = 1;
/// The largest manifest, in bytes.
pub const MAX_MANIFEST_BYTES: usize = 1 << 30;
/// The largest chunk index of one file, in bytes.
pub const MAX_INDEX_BYTES: usize = 1 << 28;
/// The most raw bytes in one chunk.
pub const MAX_CHUNK_BYTES: usize = 1 << 22;
/// The deepest nesting of a value.
pub const MAX_VALUE_DEPTH: usize = 48;
/// The largest encoded value, in bytes.
pub const MAX_VALUE_BYTES: usize = 1 << 30;
/// The most keys in a leaf's path.
pub const MAX_PATH_KEYS: usize = 128;

/// Why bytes could not be decoded, or something could not be encoded.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    /// It breaks the format.
    #[error("{0}")]
    Invalid(String),
    /// It is intact, but a later release wrote it.
    #[error("{0}")]
    Unsupported(String),
}

impl From<shardkeep_layout::LayoutError> for FormatError {
    fn from(error: shardkeep_layout::LayoutError) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<prost::DecodeError> for FormatError {
    fn from(error: prost::DecodeError) -> Self {
        Self::Invalid(error.to_string())
    }
}

type Result<T> = std::result::Result<T, FormatError>;

/// XXH3-128.
pub fn checksum(bytes: &[u8]) -> u128 {
    twox_hash::XxHash3_128::oneshot(bytes)
}

fn invalid(message: impl Into<String>) -> FormatError {
    FormatError::Invalid(message.into())
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::invalid(format!($($message)+)));
        }
    };
}
pub(crate) use ensure;
