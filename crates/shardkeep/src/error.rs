//! The one error type.

use std::fmt::{self, Display};
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};
use shardkeep_comm::CommError;
use shardkeep_format::FormatError;
use shardkeep_layout::LayoutError;

/// The result of every call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, and where. All ranks of a collective call get the same one.
///
/// Its serde form is for ranks of one release, and may change.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// A position in `CAUSES`.
    cause: Option<usize>,
}

/// The system's reasons that a caller may want to tell apart. They travel between ranks by position.
const CAUSES: [io::ErrorKind; 9] = [
    io::ErrorKind::StorageFull,
    io::ErrorKind::QuotaExceeded,
    io::ErrorKind::PermissionDenied,
    io::ErrorKind::ReadOnlyFilesystem,
    io::ErrorKind::OutOfMemory,
    io::ErrorKind::TimedOut,
    io::ErrorKind::StaleNetworkFileHandle,
    io::ErrorKind::InvalidInput,
    io::ErrorKind::Unsupported,
];

/// Errors, by what the caller can do about them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The call is wrong: a bad layout, a buffer of the wrong length, or ranks that disagree.
    Invalid,
    /// The state does not fit what it is to be filled from. Nothing was written to it.
    Mismatch,
    /// The checkpoint is damaged. Use another.
    Corrupt,
    /// There is no checkpoint at the path, or no such name in a tree.
    NotFound,
    /// The system refused: a full disk, say, or a missing permission. The call can be repeated,
    /// once what [`io_kind`](Error::io_kind) names is mended.
    Storage,
    /// A rank left or stayed silent past the timeout. The communicator is unusable.
    Communication,
    /// Another job has taken over the folder.
    Superseded,
    /// A later release wrote the checkpoint.
    Unsupported,
    /// A GPU, its driver or NCCL is missing, has failed, or did not finish in time.
    Device,
}

impl Error {
    /// The kind of error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// For a [`Storage`](ErrorKind::Storage) error, the system's reason, such as `StorageFull`, or else `Other`.
    ///
    /// `InvalidInput` is a wrong bucket, region or setting, and `Unsupported` a scheme or a server.
    pub fn io_kind(&self) -> Option<io::ErrorKind> {
        let cause = self.cause.and_then(|at| CAUSES.get(at).copied());
        (self.kind == ErrorKind::Storage).then_some(cause.unwrap_or(io::ErrorKind::Other))
    }
}

#[doc(hidden)]
impl Error {
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string(), cause: None }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub fn io(action: &str, path: &Path, error: io::Error) -> Self {
        Self::system(format!("{action} {}", shown(path)), error)
    }

    pub fn damaged(checkpoint: &Path, what: impl Display) -> Self {
        Self::new(ErrorKind::Corrupt, format!("{} is damaged: {what}", checkpoint.display()))
    }

    pub fn out_of_memory(error: io::Error) -> Self {
        Self::system("allocate a buffer", error)
    }

    fn system(action: impl Display, error: io::Error) -> Self {
        let cause = CAUSES.iter().position(|&kind| kind == error.kind());
        Self { cause, ..Self::new(ErrorKind::Storage, format!("cannot {action}: {error}")) }
    }

    /// Says what the error is about.
    #[must_use]
    pub fn about(self, subject: impl Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    /// Adds an indented line.
    #[must_use]
    pub fn and(self, line: impl Display) -> Self {
        Self { message: format!("{}\n  {line}", self.message), ..self }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// Readable, because `unwrap` and a failing `main` print this form.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

impl std::error::Error for Error {}

impl From<LayoutError> for Error {
    fn from(error: LayoutError) -> Self {
        Self::invalid(error)
    }
}

impl From<shardkeep_replay::ReplayError> for Error {
    fn from(error: shardkeep_replay::ReplayError) -> Self {
        Self::invalid(error)
    }
}

#[doc(hidden)]
impl From<FormatError> for Error {
    fn from(error: FormatError) -> Self {
        Self::invalid(error)
    }
}

#[doc(hidden)]
impl From<CommError> for Error {
    fn from(error: CommError) -> Self {
        Self::new(ErrorKind::Communication, error)
    }
}

#[doc(hidden)]
impl From<shardkeep_cuda::CudaError> for Error {
    fn from(error: shardkeep_cuda::CudaError) -> Self {
        Self::new(ErrorKind::Device, error)
    }
}

/// The path, without the keys that some tools take in a URL, as in `s3://KEY:SECRET@bucket`.
pub(crate) fn shown(path: &Path) -> String {
    let text = path.display().to_string();
    let hidden = text.split_once(":/").and_then(|(scheme, rest)| {
        let (keys, place) = rest.trim_start_matches('/').rsplit_once('@')?;
        keys.split('/').next()?.contains(':').then(|| format!("{scheme}://(hidden)@{place}"))
    });
    hidden.unwrap_or(text)
}

/// Returns an `Invalid` error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::invalid(format!($($message)+)));
        }
    };
}
pub(crate) use ensure;
