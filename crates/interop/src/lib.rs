//! Work on stored checkpoints, ours and foreign: reshard, compare, import and export.
//!
//! A foreign file is described as a [`Source`], so the one engine reads it. Every function here is
//! collective, and the ranks share its work.

#![forbid(unsafe_code)]

mod dcp;
mod diff;
mod export;
mod foreign;
mod hub;
mod pickle;
mod reshard;
mod safetensors;
mod statistics;
mod torch;
mod tree;
mod zero;

use std::ffi::OsString;
use std::io::ErrorKind as IoKind;
use std::path::{Path, PathBuf};

use shardkeep::internal::{
    Checkpoint, MANIFEST, Source, Team, checkpoints_in, has_dcp_marker, is_desktop_file,
};
use shardkeep::{Error, Result};
use shardkeep_store::Store;

pub use diff::{Difference, diff};
pub use export::{Export, Target, export};
pub use foreign::Foreign;
pub use reshard::{NewLayout, Rules, reshard};
pub use statistics::Statistics;

/// Something stored, in whichever format.
pub enum Stored {
    /// One of ours.
    Checkpoint(Box<Checkpoint>),
    /// Another tool's.
    Foreign(Box<Foreign>),
}

impl Stored {
    /// Opens `path`, telling its format from its content.
    pub fn open(team: &mut Team<'_>, path: &Path) -> Result<Self> {
        let store = team.options.store().clone();
        let path = folder_of(&*store, path);
        let find = || foreign::find(&*store, path)?.map(|it| it.listed(&*store, path)).transpose();
        match team.on_first(find)? {
            Some(found) => team.vote(found.open(store, path)).map(|it| Self::Foreign(it.into())),
            None => Checkpoint::open(team, path).map(|it| Self::Checkpoint(it.into())),
        }
    }

    /// Opens `path` to read its tensors. Our checksums are checked as they are read, but a foreign
    /// CRC covers a whole storage, so those are checked first.
    pub fn open_checked(team: &mut Team<'_>, path: &Path) -> Result<Self> {
        let stored = Self::open(team, path)?;
        if let Self::Foreign(foreign) = &stored {
            foreign.check(team)?;
        }
        Ok(stored)
    }

    /// What `path` holds: each checkpoint if it is a run, and otherwise itself.
    pub fn all_in(team: &mut Team<'_>, path: &Path) -> Result<Vec<PathBuf>> {
        let store = team.options.store().clone();
        let path = folder_of(&*store, path);
        let paths: Vec<OsString> = team.on_first(|| match foreign::find(&*store, path)? {
            Some(_) => Ok(vec![path.into()]),
            None => Ok(checkpoints_in(&*store, path)?.into_iter().map(Into::into).collect()),
        })?;
        Ok(paths.into_iter().map(Into::into).collect())
    }

    /// The name of its format.
    pub fn format(&self) -> &'static str {
        match self {
            Self::Checkpoint(_) => "shardkeep",
            Self::Foreign(foreign) => foreign.format,
        }
    }

    /// The size of its data files.
    pub fn stored_bytes(&self) -> u64 {
        match self {
            Self::Checkpoint(checkpoint) => checkpoint.manifest.stored_bytes(),
            Self::Foreign(files) => files.stored_bytes(),
        }
    }

    /// What a user should know about how it was found.
    pub fn notes(&self) -> &[String] {
        match self {
            Self::Checkpoint(checkpoint) => &checkpoint.notes,
            Self::Foreign(foreign) => &foreign.notes,
        }
    }

    /// Its catalog and bytes.
    pub fn source(&self) -> &dyn Source {
        match self {
            Self::Checkpoint(checkpoint) => &**checkpoint,
            Self::Foreign(files) => &**files,
        }
    }
}

/// Naming a manifest, or our marker for DCP's users, is naming its checkpoint.
fn folder_of<'a>(store: &dyn Store, path: &'a Path) -> &'a Path {
    let is_marker = |folder| path.ends_with(dcp::METADATA) && has_dcp_marker(store, folder);
    path.parent().filter(|folder| path.ends_with(MANIFEST) || is_marker(folder)).unwrap_or(path)
}

/// The names in a folder, without those that look like another tool's files and are not: our marker
/// for DCP's users, and what a file manager left, such as macOS's "._" file beside each that it copies.
fn list(store: &dyn Store, folder: &Path) -> std::io::Result<Vec<String>> {
    let is_companion = |name: &str| is_desktop_file(name) && export::partial_of(name).is_none();
    let is_marker = |name: &str| name == dcp::METADATA && has_dcp_marker(store, folder);
    Ok(store.list(folder)?.into_iter().filter(|it| !is_companion(it) && !is_marker(it)).collect())
}

/// Refuses a destination that holds anything but the leftovers of a killed export.
fn check_vacant(store: &dyn Store, path: &Path) -> Result<()> {
    let is_vacant = match list(store, path) {
        Ok(names) => names.iter().all(|name| export::partial_of(name).is_some()),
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
