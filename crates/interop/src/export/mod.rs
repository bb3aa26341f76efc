//! Exporting whole tensors. A format plans its files, and the rest is the same for all.

mod choose;
mod destination;
mod files;
mod modules;
mod nest;
mod staging;
mod upload;
mod windows;

use std::path::Path;

use shardkeep::internal::{Source, Team, checkpoints_in, has_dcp_marker, some_of};
use shardkeep::{DType, Error, Report, Result};
use shardkeep_format::{Catalog, printable};
use shardkeep_store::{Medium, Store};

use crate::{dcp, safetensors, torch};
pub(crate) use choose::Chosen;
use destination::Destination;
pub(crate) use files::{Item, OutputFile};
pub(crate) use staging::partial_of;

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

/// Writes `source` to `destination`. For safetensors that is a file if it ends in `.safetensors`,
/// and otherwise a folder.
pub fn export(
    team: &mut Team<'_>,
    source: &dyn Source,
    destination: &Path,
    settings: &Export,
) -> Result<Report> {
    let (store, catalog) = (&**team.options.store(), source.catalog());
    let (target, lone_name) = form_of(destination, settings)?;
    let folder =
        if lone_name.is_some() { destination.parent().unwrap_or(destination) } else { destination };
    let planned = choose::choose(team, source, settings, target).and_then(|(chosen, mut notes)| {
        let (files, note) = arrange(catalog, &chosen, target, lone_name, settings)?;
        notes.extend(note);
        Ok((files, notes))
    });
    let (files, notes) = team.vote(planned)?;

    team.on_first(|| {
        if !settings.overwrite {
            crate::check_vacant(store, destination)?;
        }
        check_unshadowed(store, folder, target, lone_name)
    })?;
    let to = Destination {
        store,
        folder,
        files: &files,
        folder_format: lone_name.is_none().then_some(target),
    };
    match store.medium(folder) {
        Medium::Bucket => upload::upload(team, source, &to)?,
        _ => staging::stage(team, source, &to)?,
    }
    let mut report = Report::default();
    (report.path, report.step, report.notes) = (Some(destination.to_owned()), catalog.step, notes);
    report.raw_bytes = files.iter().flat_map(|file| &file.items).map(Item::bytes).sum();
    report.stored_bytes = files.iter().map(|file| file.size).sum();
    Ok(report)
}

/// The format, and the file's name unless the destination is a folder.
fn form_of<'a>(destination: &'a Path, settings: &Export) -> Result<(Target, Option<&'a str>)> {
    let name = destination.file_name().and_then(|name| name.to_str());
    let by_name = match destination.extension().and_then(|it| it.to_str()) {
        Some("pt" | "pth" | "bin") => Some(Target::Torch),
        Some("safetensors") => Some(Target::Safetensors),
        _ => None,
    };
    let (target, refuse) = (settings.target.or(by_name).unwrap_or(Target::Safetensors), |why| {
        Error::invalid(why).about(destination.display())
    });
    if by_name.is_some_and(|it| it != target) {
        return Err(refuse("its ending is that of another format than --format names"));
    }
    let is_file = by_name.is_some() || target == Target::Torch;
    match settings.max_file_size {
        Some(_) if target != Target::Safetensors => {
            Err(refuse("--max-file-size is for safetensors alone"))
        }
        Some(_) if is_file => {
            Err(refuse("it is one file; to use --max-file-size, export to a folder"))
        }
        _ if is_file => {
            Ok((target, Some(name.ok_or_else(|| refuse("it needs a file's name, in UTF-8"))?)))
        }
        _ => Ok((target, None)),
    }
}

/// The files in the order in which they are to appear, and perhaps a note.
fn arrange(
    catalog: &Catalog,
    chosen: &Chosen,
    target: Target,
    lone_name: Option<&str>,
    settings: &Export,
) -> Result<(Vec<OutputFile>, Option<String>)> {
    // What DCP's storage noted is about one save, and not about the weights.
    let mut metadata = catalog.metadata.clone();
    metadata.retain(|key, _| !key.starts_with("shardkeep.dcp."));
    let (files, simplified) = match target {
        Target::Safetensors => (
            safetensors::arrange(chosen, metadata, lone_name, settings.max_file_size)?,
            Default::default(),
        ),
        Target::Dcp => dcp::arrange(&nest::nest(&chosen.leaves), &chosen.items)?,
        Target::Torch => {
            let mut file = OutputFile::new(lone_name.unwrap_or_default(), &[]);
            let state = modules::restore_modules(nest::nest(&chosen.leaves), catalog, settings);
            let simplified = torch::append(&mut file, &state, &chosen.items)?;
            (vec![file], simplified)
        }
    };
    let types = some_of(simplified.iter().map(|tag| printable(tag)), ", ");
    Ok((
        files,
        (!types.is_empty()).then(|| {
            format!("written as plain values, since `weights_only` refuses their types: {types}")
        }),
    ))
}

/// Refuses an export that readers of its folder would not see.
fn check_unshadowed(
    store: &dyn Store,
    folder: &Path,
    target: Target,
    lone_name: Option<&str>,
) -> Result<()> {
    let has = |name: &str| store.open(&folder.join(name)).is_ok();
    let other = match lone_name {
        Some(name) => has(&format!("{name}.index.json")).then_some("an index of other files"),
        None if target != Target::Dcp && has(dcp::METADATA) && !has_dcp_marker(store, folder) => {
            Some("a DCP checkpoint")
        }
        None => checkpoints_in(store, folder).ok().map(|_| "a checkpoint"),
    };
    let refuse = |other| {
        Err(Error::invalid(format!(
            "{} has {other}, which would hide this export",
            folder.display()
        )))
    };
    other.map_or(Ok(()), refuse)
}
