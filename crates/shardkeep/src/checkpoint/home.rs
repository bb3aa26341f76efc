//! Paths that start with `~` or `~user`, which mean a home folder as in a shell.
//!
//! The first release took `~` for a folder's name. What it saved there is still found.

use std::ffi::{CStr, CString, OsStr, OsString};
use std::io::ErrorKind as IoKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use shardkeep_store::Store;

use super::names::{BEST, MANIFEST, generation_of, save_id, step_of};
use crate::team::Team;
use crate::{Error, Result};

/// `path` with its `~` resolved. Collective.
pub fn expand_home(team: &mut Team<'_>, path: &Path) -> Result<PathBuf> {
    GivenPath::new(path).resolve(team)
}

/// What a path may mean. It is made on the caller's thread, since that reads the environment.
pub(crate) enum GivenPath {
    Plain(PathBuf),
    Tilde { literal: PathBuf, in_home: Option<PathBuf> },
}

impl GivenPath {
    pub(crate) fn new(path: &Path) -> Self {
        let mut parts = path.iter();
        let Some(user) = parts.next().and_then(|first| first.as_bytes().strip_prefix(b"~")) else {
            return Self::Plain(path.to_owned());
        };
        let literal = Path::new(".").join(path);
        let home = match user {
            [] => std::env::home_dir(),
            // As in a shell, a name that is no user's is left alone.
            user => Some(home_of(user).unwrap_or_else(|| literal.iter().take(2).collect())),
        };
        let home = home.filter(|home| !home.as_os_str().is_empty());
        Self::Tilde { literal, in_home: home.map(|home| home.iter().chain(parts).collect()) }
    }

    /// Applies `change` to each path that it may mean.
    pub(crate) fn map(self, change: impl Fn(&Path) -> PathBuf) -> Self {
        match self {
            Self::Plain(path) => Self::Plain(change(&path)),
            Self::Tilde { literal, in_home } => {
                Self::Tilde { literal: change(&literal), in_home: in_home.as_deref().map(change) }
            }
        }
    }

    /// Collective. Rank 0 chooses for all, since the others' view of the folders may lag.
    pub(crate) fn resolve(&self, team: &mut Team<'_>) -> Result<PathBuf> {
        let (literal, in_home) = match self {
            Self::Plain(path) => return Ok(path.clone()),
            Self::Tilde { literal, in_home } => (literal, in_home.as_ref()),
        };
        let store = team.options.store.clone();
        let choice = |is_literal| match (is_literal, in_home) {
            (true, _) => Ok(literal.clone()),
            (false, Some(path)) => Ok(path.clone()),
            (false, None) => Err(Error::invalid(
                "the path starts with `~`, but there is no home folder; set HOME, or give the full path",
            )),
        };
        let (is_literal, first_path): (bool, OsString) = team.on_first(|| {
            let is_literal = is_in_use(&*store, literal)?;
            if let Some(other) = in_home.filter(|other| is_literal && !is_same(literal, other))
                && is_in_use(&*store, other)?
            {
                return Err(ambiguous(literal, other));
            }
            Ok((is_literal, choice(is_literal)?.into()))
        })?;
        match team.options.shared.through_first {
            true => Ok(first_path.into()),
            false => team.vote(choice(is_literal)),
        }
    }
}

fn ambiguous(literal: &Path, in_home: &Path) -> Error {
    let [literal, in_home] = [literal, in_home].map(|path| run_of(path).display());
    Error::invalid(format!("`~` is ambiguous here, because both {in_home} and {literal} exist"))
        .and("the second is in a folder named `~`, which an earlier release took literally")
        .and("give one of those paths, or move the other away")
}

/// Whether two paths lead to one folder, as when `~` is a link to the home folder.
fn is_same(a: &Path, b: &Path) -> bool {
    let [a, b] = [a, b].map(|path| run_of(path).canonicalize().ok());
    a.is_some() && a == b
}

/// A step belongs with the other steps of its run, whether or not it exists yet.
fn run_of(path: &Path) -> &Path {
    let name = path.file_name().and_then(OsStr::to_str).unwrap_or_default();
    match path.parent().filter(|_| [MANIFEST, BEST].contains(&name) || step_of(name).is_some()) {
        Some(parent) => run_of(parent),
        None => path,
    }
}

/// Whether it is a file, or a folder with a checkpoint or a run. A program that writes its own files
/// to the same path makes the folder named `~` by itself, so those do not count.
fn is_in_use(store: &dyn Store, path: &Path) -> Result<bool> {
    let is_ours = |name: &String| {
        name == MANIFEST || generation_of(name).is_some() || save_id(name).is_some()
    };
    let holds_one = |path: &Path| match store.list(path) {
        Ok(names) => {
            let steps = names.iter().filter(|name| step_of(name).is_some());
            let mut in_steps = steps.flat_map(|name| store.list(&path.join(name))).flatten();
            Ok(names.iter().any(is_ours) || in_steps.any(|name| is_ours(&name)))
        }
        Err(error) if error.kind() == IoKind::NotFound => Ok(false),
        Err(error) if error.kind() == IoKind::NotADirectory => Ok(store.open(path).is_ok()),
        Err(error) => Err(Error::io("list", path, error)),
    };
    Ok(holds_one(path)? || holds_one(run_of(path))?)
}

fn home_of(user: &[u8]) -> Option<PathBuf> {
    let (user, mut strings) = (CString::new(user).ok()?, vec![0; 1 << 16]);
    // SAFETY: zeros are a valid entry. What it is filled with points into `strings`, which is live.
    unsafe {
        let (mut entry, mut found) = (std::mem::zeroed(), std::ptr::null_mut());
        libc::getpwnam_r(
            user.as_ptr(),
            &mut entry,
            strings.as_mut_ptr(),
            strings.len(),
            &mut found,
        );
        let home = found.as_ref().map(|entry| entry.pw_dir).filter(|home| !home.is_null())?;
        Some(OsStr::from_bytes(CStr::from_ptr(home).to_bytes()).into())
    }
}
