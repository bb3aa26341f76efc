//! Choosing the store by the path.

use std::io::{Error, ErrorKind, Result};
use std::path::Path;
use std::sync::Arc;

use crate::local::LocalStore;
use crate::traits::Store;

/// A bucket for a path that starts with `s3://`, and otherwise the file system.
#[derive(Debug, Clone)]
pub struct Stores {
    local: Arc<dyn Store>,
    bucket: Option<Arc<dyn Store>>,
}

/// One slash is enough, since Python's `Path` and Rust's `components` drop the other. Taking such a
/// path for a local folder named `s3:` would leave checkpoints on a disk that ends with the job.
fn scheme(path: &Path) -> Option<&str> {
    let bytes = path.as_os_str().as_encoded_bytes();
    let (scheme, rest) = bytes.split_at(bytes.iter().position(|&byte| byte == b':')?);
    let is_scheme = scheme.first()?.is_ascii_alphabetic()
        && scheme.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'+');
    let scheme = str::from_utf8(scheme).ok().filter(|_| is_scheme)?;
    let known = ["s3", "s3a", "gs", "gcs", "az", "abfs", "hf", "http", "https"];
    let is_known = known.iter().any(|it| scheme.eq_ignore_ascii_case(it));
    (rest.starts_with(b"://") || is_known && (rest == b":" || rest.starts_with(b":/")))
        .then_some(scheme)
}

/// Whether a path starts with a scheme, so that it means the same in any working folder.
pub fn is_url(path: &Path) -> bool {
    scheme(path).is_some()
}

impl Stores {
    /// The file system and buckets. `direct_io` sets [`LocalStore::direct_io`].
    pub fn new(direct_io: bool) -> Self {
        #[cfg(feature = "s3")]
        let bucket = Some(Arc::new(crate::s3::S3Store::default()) as _);
        #[cfg(not(feature = "s3"))]
        let bucket = None;
        Self { local: Arc::new(LocalStore { direct_io }), bucket }
    }

    /// One store for every path.
    pub fn only(store: Arc<dyn Store>) -> Self {
        Self { local: store.clone(), bucket: Some(store) }
    }

    /// The store that has `path`, and all that is below it.
    pub fn of(&self, path: &Path) -> Result<Arc<dyn Store>> {
        let why = match (scheme(path), &self.bucket) {
            (None, _) => return Ok(self.local.clone()),
            (Some(scheme), Some(bucket)) if scheme.eq_ignore_ascii_case("s3") => {
                return Ok(bucket.clone());
            }
            (Some("s3"), None) => {
                "this build has no object storage; turn on shardkeep's feature `s3`".into()
            }
            (Some(scheme), _) => format!(
                "{scheme}:// is not supported; use a path, or s3:// with AWS_ENDPOINT_URL for another provider"
            ),
        };
        Err(Error::new(ErrorKind::Unsupported, why))
    }
}
