//! Exporting whole tensors to safetensors.

use std::hash::{BuildHasher, RandomState};
use std::path::Path;

use shardkeep::internal::{Source, Team, checkpoints_in};
use shardkeep::{DType, Error, Report, Result};
use shardkeep_store::Store;

use super::files::{OutputFile, arrange, choose};
use super::staging::Staging;
use super::{INDEX_SUFFIX, SUFFIX};

/// What to export.
#[derive(Debug, Clone, Default)]
pub struct Export {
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

/// Writes the tensors of `source` to `destination`: a file if it ends in `.safetensors`, and
/// otherwise a folder.
pub fn export(
    team: &mut Team<'_>,
    source: &dyn Source,
    destination: &Path,
    settings: &Export,
) -> Result<Report> {
    let (store, catalog) = (&**team.options.store(), source.catalog());
    let lone_name = destination
        .file_name()
        .and_then(|name| name.to_str())
        .filter(|name| name.ends_with(SUFFIX));
    let folder =
        if lone_name.is_some() { destination.parent().unwrap_or(destination) } else { destination };
    let (items, notes) = choose(catalog, settings)?;
    let raw_bytes = items.iter().map(|item| item.len).sum();
    let files = arrange(catalog, items, lone_name, settings.max_file_size)?;

    let (nonce, is_new) = team.on_first(|| {
        if !settings.overwrite {
            crate::check_vacant(store, destination)?;
        }
        check_unshadowed(store, folder, lone_name)?;
        let is_new = store
            .make_folder(folder)
            .map_err(|error| Error::io("create the folder", folder, error))?;
        Ok((RandomState::new().hash_one(std::process::id()) as u32, is_new))
    })?;
    let staging = Staging { store, folder, nonce, files: &files, is_folder: lone_name.is_none() };
    let outcome = team
        .on_first(|| {
            files
                .iter()
                .try_for_each(|file| staging.start(&file.name, &file.head, file.size()).map(drop))
        })
        .and_then(|()| {
            let filled = staging.fill(team, source);
            team.reduce(filled, |(), ()| (), |all| all.and_then(|()| staging.commit()))
        });
    if outcome.is_err() && team.rank() == 0 {
        staging.discard(is_new);
    }
    outcome?;
    let mut report = Report::default();
    (report.path, report.step, report.notes) = (Some(destination.to_owned()), catalog.step, notes);
    (report.raw_bytes, report.stored_bytes) = (raw_bytes, files.iter().map(OutputFile::size).sum());
    Ok(report)
}

/// Refuses an export that readers of its folder would not see.
fn check_unshadowed(store: &dyn Store, folder: &Path, lone_name: Option<&str>) -> Result<()> {
    let other = match lone_name {
        None => checkpoints_in(store, folder).ok().map(|_| "a checkpoint"),
        Some(name) => store
            .open(&folder.join(name.replace(SUFFIX, INDEX_SUFFIX)))
            .ok()
            .map(|_| "an index of other files"),
    };
    let refuse = |other| {
        Err(Error::invalid(format!(
            "{} has {other}, which would hide this export",
            folder.display()
        )))
    };
    other.map_or(Ok(()), refuse)
}
