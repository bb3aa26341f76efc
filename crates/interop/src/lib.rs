//! Work on stored checkpoints, ours and foreign: reshard, compare, import and export.
//!
//! A foreign file is described as a [`Source`], so the one engine reads it. Every function here is
//! collective, and the ranks share its work.

#![forbid(unsafe_code)]

mod diff;
mod reshard;
mod safetensors;
mod statistics;

use std::ffi::OsString;
use std::io::ErrorKind as IoKind;
use std::path::{Path, PathBuf};

use shardkeep::internal::{Checkpoint, MANIFEST, Source, Team, checkpoints_in};
use shardkeep::{Error, ErrorKind, Result};
use shardkeep_store::Store;

pub use diff::{Difference, diff};
pub use reshard::{NewLayout, Rules, reshard};
pub use safetensors::{Export, Safetensors, export};
pub use statistics::Statistics;

/// Something stored, in whichever format.
pub enum Stored {
    /// One of ours.
    Checkpoint(Box<Checkpoint>),
    /// A safetensors file, or several with an index.
    Safetensors(Box<Safetensors>),
}

impl Stored {
    /// Opens `path`, telling its format from its content.
    pub fn open(team: &mut Team<'_>, path: &Path) -> Result<Self> {
        let store = team.options.store().clone();
        let path = folder_of(path);
        let foreign: Option<OsString> =
            team.on_first(|| Ok(find_foreign(&*store, path)?.map(Into::into)))?;
        match foreign {
            Some(entry) => team
                .vote(Safetensors::open(store, path, Path::new(&entry)))
                .map(|it| Self::Safetensors(it.into())),
            None => Checkpoint::open(team, path).map(|it| Self::Checkpoint(it.into())),
        }
    }

    /// What `path` holds: each checkpoint if it is a run, and otherwise itself.
    pub fn all_in(team: &mut Team<'_>, path: &Path) -> Result<Vec<PathBuf>> {
        let (store, path) = (team.options.store().clone(), folder_of(path));
        let paths: Vec<OsString> = team.on_first(|| match find_foreign(&*store, path)? {
            Some(_) => Ok(vec![path.into()]),
            None => Ok(checkpoints_in(&*store, path)?.into_iter().map(Into::into).collect()),
        })?;
        Ok(paths.into_iter().map(Into::into).collect())
    }

    /// The name of its format.
    pub fn format(&self) -> &'static str {
        match self {
            Self::Checkpoint(_) => "shardkeep",
            Self::Safetensors(_) => "safetensors",
        }
    }

    /// The size of its data files.
    pub fn stored_bytes(&self) -> u64 {
        match self {
            Self::Checkpoint(checkpoint) => checkpoint.manifest.stored_bytes(),
            Self::Safetensors(files) => files.stored_bytes(),
        }
    }

    /// What a user should know about how it was found.
    pub fn notes(&self) -> &[String] {
        match self {
            Self::Checkpoint(checkpoint) => &checkpoint.notes,
            Self::Safetensors(_) => &[],
        }
    }

    /// Its catalog and bytes.
    pub fn source(&self) -> &dyn Source {
        match self {
            Self::Checkpoint(checkpoint) => &**checkpoint,
            Self::Safetensors(files) => &**files,
        }
    }
}

/// Naming a manifest is naming its checkpoint.
fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|_| path.ends_with(MANIFEST)).unwrap_or(path)
}

/// The file to start from, unless `path` is to be taken for one of our checkpoints.
fn find_foreign(store: &dyn Store, path: &Path) -> Result<Option<PathBuf>> {
    match store.list(path) {
        Ok(names) => match checkpoints_in(store, path) {
            Err(error) if error.kind() == ErrorKind::NotFound => safetensors::find_in(path, &names),
            _ => Ok(None),
        },
        Err(error) if error.kind() == IoKind::NotADirectory && store.open(path).is_ok() => {
            Ok(Some(path.to_owned()))
        }
        Err(_) => Ok(None),
    }
}

/// Refuses a destination that holds anything but the leftovers of a killed export.
fn check_vacant(store: &dyn Store, path: &Path) -> Result<()> {
    let is_vacant = match store.list(path) {
        Ok(names) => names.iter().all(|name| safetensors::partial_of(name).is_some()),
        Err(error) if error.kind() == IoKind::NotFound => true,
        Err(error) if error.kind() == IoKind::NotADirectory => store.open(path).is_err(),
        Err(error) => return Err(Error::io("list", path, error)),
    };
    match is_vacant {
        true => Ok(()),
        false => Err(Error::invalid(format!(
            "{} already exists; pass --overwrite to replace it",
            path.display()
        ))),
    }
}
