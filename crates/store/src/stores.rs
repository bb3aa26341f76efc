//! Choosing the store by the path.

use std::io::{Error, ErrorKind, Result};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use crate::local::{LocalStore, TimedStore};
use crate::traits::Store;

/// A bucket for a path that starts with `s3://`, and otherwise the file system.
#[derive(Debug, Clone)]
pub struct Stores {
    local: LocalStore,
    /// The store for buckets, if it has been chosen already.
    bucket: Option<Arc<dyn Store>>,
    /// The store for every path, in place of the others.
    only: Option<Arc<dyn Store>>,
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
        Self { local: LocalStore { direct_io }, bucket: None, only: None }
    }

    /// One store for every path.
    pub fn only(store: Arc<dyn Store>) -> Self {
        Self { only: Some(store), ..Self::new(true) }
    }

    /// The same, with the environment variables for `path` as they are now. Another thread must not
    /// read them, since the program may be changing them. If `is_used` it also makes the bucket's
    /// client, whose library reads more of them.
    #[cfg_attr(not(feature = "s3"), expect(unused_variables))]
    pub fn for_background(&self, path: &Path, is_used: bool) -> Self {
        #[cfg(feature = "s3")]
        if self.only.is_none() && is_url(path) {
            let store = crate::s3::S3Store::from_environment();
            is_used.then(|| store.prepare(path));
            return Self { bucket: Some(Arc::new(store)), ..self.clone() };
        }
        self.clone()
    }

    /// The store that has `path`, and all that is below it. A bucket has timeouts of its own, so
    /// `timeout` is for a file system.
    pub fn of(&self, path: &Path, timeout: Duration) -> Result<Arc<dyn Store>> {
        let is_bucket = |scheme: &str| scheme.eq_ignore_ascii_case("s3");
        let why = match (scheme(path), &self.only, &self.bucket) {
            (Some(scheme), ..) if !is_bucket(scheme) => format!(
                "{scheme}:// is not supported; use a path, or s3:// with AWS_ENDPOINT_URL for another provider"
            ),
            (_, Some(store), _) | (Some(_), _, Some(store)) => return Ok(store.clone()),
            (None, ..) => return Ok(Arc::new(TimedStore::new(self.local, timeout))),
            #[cfg(feature = "s3")]
            _ => return Ok(Arc::new(crate::s3::S3Store::from_environment())),
            #[cfg(not(feature = "s3"))]
            _ => "this build has no object storage; turn on shardkeep's feature `s3`".into(),
        };
        Err(Error::new(ErrorKind::Unsupported, why))
    }
}
