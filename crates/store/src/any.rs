//! Choosing the store by the path.

use std::io::{Error, ErrorKind, Result};
use std::path::Path;

use crate::{FileReader, FileWriter, Files, LocalStore, Medium, Store};

/// A bucket for a path that starts with `s3://`, and otherwise the file system.
#[derive(Debug, Clone, Default)]
pub struct AnyStore {
    local: LocalStore,
    #[cfg(feature = "s3")]
    s3: crate::S3Store,
}

/// One slash is enough, since Python's `Path` and Rust's `components` drop the other. Taking such a
/// path for a local folder named `s3:` would leave checkpoints on a disk that ends with the job.
fn scheme(path: &Path) -> Option<&str> {
    let bytes = path.as_os_str().as_encoded_bytes();
    let (scheme, rest) = bytes.split_at(bytes.iter().position(|&byte| byte == b':')?);
    let is_scheme = scheme.first()?.is_ascii_alphabetic()
        && scheme.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'+');
    let scheme = str::from_utf8(scheme).ok().filter(|_| is_scheme)?;
    let is_known = ["s3", "s3a", "gs", "gcs", "az", "abfs", "hf", "http", "https"]
        .iter()
        .any(|it| scheme.eq_ignore_ascii_case(it));
    (rest.starts_with(b"://") || is_known && (rest == b":" || rest.starts_with(b":/")))
        .then_some(scheme)
}

/// Whether a path starts with a scheme, so that it means the same in any working folder.
pub fn is_url(path: &Path) -> bool {
    scheme(path).is_some()
}

impl AnyStore {
    /// With `local` for plain paths.
    pub fn with_local(local: LocalStore) -> Self {
        Self {
            local,
            #[cfg(feature = "s3")]
            s3: crate::S3Store::default(),
        }
    }

    fn of(&self, path: &Path) -> Result<&dyn Store> {
        let why = match scheme(path) {
            None => return Ok(&self.local),
            #[cfg(feature = "s3")]
            Some(scheme) if scheme.eq_ignore_ascii_case("s3") => return Ok(&self.s3),
            #[cfg(not(feature = "s3"))]
            Some("s3") => {
                "this build has no object storage; turn on shardkeep's feature `s3`".into()
            }
            Some(scheme) => format!(
                "{scheme}:// is not supported; use a path, or s3:// with AWS_ENDPOINT_URL for another provider"
            ),
        };
        Err(Error::new(ErrorKind::Unsupported, why))
    }
}

impl Files for AnyStore {
    fn medium(&self, path: &Path) -> Medium {
        self.of(path).map_or(Medium::Bucket, |store| store.medium(path))
    }

    fn create(&self, path: &Path, size_hint: u64) -> Result<Box<dyn FileWriter>> {
        self.of(path)?.create(path, size_hint)
    }

    fn open(&self, path: &Path) -> Result<Box<dyn FileReader>> {
        self.of(path)?.open(path)
    }

    fn read(&self, path: &Path, limit: usize) -> Result<Vec<u8>> {
        self.of(path)?.read(path, limit)
    }

    fn refresh(&self, path: &Path) {
        self.of(path).iter().for_each(|store| store.refresh(path));
    }
}

impl Store for AnyStore {
    fn put(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.of(path)?.put(path, bytes)
    }

    fn list(&self, folder: &Path) -> Result<Vec<String>> {
        self.of(folder)?.list(folder)
    }

    fn relist(&self, folder: &Path) -> Result<Vec<String>> {
        self.of(folder)?.relist(folder)
    }

    fn rewrite(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.of(path)?.rewrite(path, bytes)
    }

    fn remove(&self, path: &Path) -> Result<()> {
        self.of(path)?.remove(path)
    }

    fn make_folder(&self, folder: &Path) -> Result<bool> {
        self.of(folder)?.make_folder(folder)
    }

    fn sync_folder(&self, folder: &Path) -> Result<()> {
        self.of(folder)?.sync_folder(folder)
    }

    fn remove_folder(&self, folder: &Path) -> Result<()> {
        self.of(folder)?.remove_folder(folder)
    }

    fn is_link(&self, path: &Path) -> bool {
        self.of(path).is_ok_and(|store| store.is_link(path))
    }

    fn promote(&self, claim: &Path, target: &Path, bytes: &[u8]) -> Result<()> {
        self.of(claim)?.promote(claim, target, bytes)
    }

    fn revoke(&self, claim: &Path, target: &Path, marker: &Path) -> Result<bool> {
        self.of(claim)?.revoke(claim, target, marker)
    }

    fn retire(&self, target: &Path, marker: &Path, is_it: &dyn Fn(&[u8]) -> bool) -> Result<bool> {
        self.of(target)?.retire(target, marker, is_it)
    }

    fn reopen(&self, path: &Path) -> Result<Box<dyn FileWriter>> {
        self.of(path)?.reopen(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.of(from)?.rename(from, to)
    }

    fn replace(&self, path: &Path, size: u64) -> Result<Box<dyn FileWriter>> {
        self.of(path)?.replace(path, size)
    }

    fn abort_uploads(&self, folder: &Path, is_dead: &dyn Fn(&str) -> bool) -> Result<()> {
        self.of(folder)?.abort_uploads(folder, is_dead)
    }
}
