//! Exporting whole tensors. Each format plans its own files, and the writing is common to all.

mod choose;
mod destination;
mod modules;
mod nest;
mod options;
mod staging;
mod upload;
mod windows;

use std::path::Path;

use shardkeep_core::{
    Call, Error, ErrorExt, Location, Report, Result, Source, checkpoints_in, has_dcp_marker,
    some_of,
};
use shardkeep_format::{Attribute, Catalog, Value, printable};
use shardkeep_store::{Medium, Store};

pub use options::{Export, Target};

use crate::files::check_vacant;
use crate::names::DCP_METADATA;
use crate::output::{Chosen, Item, OutputFile};
use crate::tree::as_text;
use crate::{dcp, safetensors, torch};
use destination::Destination;

/// Writes `source` to `destination`. For safetensors that is a file if it ends in `.safetensors`,
/// and otherwise a folder.
pub fn export(
    call: &mut Call<'_>,
    source: &dyn Source,
    destination: &Path,
    settings: &Export,
) -> Result<Report> {
    let (store, catalog) = (&*Location::new(call.settings, destination)?.store, source.catalog());
    let (target, single_file) = form_of(destination, settings)?;
    let folder = if single_file.is_some() {
        destination.parent().unwrap_or(destination)
    } else {
        destination
    };
    let planned = choose::choose(call, source, settings, target).and_then(|(chosen, mut notes)| {
        let (files, note) = arrange(catalog, &chosen, target, single_file, settings)?;
        notes.extend(note.into_iter().chain(note_on_objects(catalog, settings)));
        Ok((files, notes))
    });
    let (files, notes) = call.ranks.vote(planned)?;

    call.ranks.on_rank_zero(|| {
        if !settings.overwrite {
            check_vacant(store, destination)?;
        }
        check_unshadowed(store, folder, target, single_file)
    })?;
    let folder_format = single_file.is_none().then_some(target);
    let to = Destination { store, folder, files: &files, folder_format };
    match store.medium(folder) {
        Medium::Bucket => upload::upload(call, source, &to)?,
        _ => staging::stage(call, source, &to)?,
    }
    let mut report = Report::default();
    (report.path, report.step, report.notes) = (Some(destination.to_owned()), catalog.step, notes);
    report.raw_bytes = files.iter().flat_map(|file| &file.items).map(Item::bytes).sum();
    report.stored_bytes = files.iter().map(|file| file.size).sum();
    Ok(report)
}

/// Objects that are stored as their parts, such as quantized tensors, are exported as those parts.
fn note_on_objects(catalog: &Catalog, settings: &Export) -> Option<String> {
    const PLAIN_KINDS: [&str; 4] = ["generator", "ordered", "defaultdict", "deque"];
    let is_object = |it: &&Attribute| match (&*it.name, &it.value) {
        ("class", Value::Tuple(label)) => {
            label.first().and_then(as_text).is_some_and(|kind| !PLAIN_KINDS.contains(&kind))
        }
        _ => false,
    };
    let attributes = settings.selection().attributes(catalog);
    let names = some_of(attributes.iter().filter(is_object).map(|it| &it.path), ", ");
    (!names.is_empty()).then(|| format!("written as their parts, without their classes: {names}"))
}

/// The format, and the file's name unless the destination is a folder.
fn form_of<'a>(destination: &'a Path, settings: &Export) -> Result<(Target, Option<&'a str>)> {
    let name = destination.file_name().and_then(|name| name.to_str());
    let by_name = match destination.extension().and_then(|it| it.to_str()) {
        Some("pt" | "pth" | "bin") => Some(Target::Torch),
        Some("safetensors") => Some(Target::Safetensors),
        _ => None,
    };
    let target = settings.target.or(by_name).unwrap_or(Target::Safetensors);
    let refuse = |why| Error::invalid(why).about(destination.display());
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
    single_file: Option<&str>,
    settings: &Export,
) -> Result<(Vec<OutputFile>, Option<String>)> {
    // The entries that the DCP storage layer adds describe one save, and not the weights.
    let mut metadata = catalog.metadata.clone();
    metadata.retain(|key, _| !key.starts_with("shardkeep.dcp."));
    let (files, simplified) = match target {
        Target::Safetensors => {
            let files =
                safetensors::arrange(chosen, metadata, single_file, settings.max_file_size)?;
            return Ok((files, None));
        }
        Target::Dcp => dcp::arrange(&nest::nest(&chosen.leaves), &chosen.items)?,
        Target::Torch => {
            let mut file = OutputFile::new(single_file.unwrap_or_default(), &[]);
            let state = modules::restore_modules(nest::nest(&chosen.leaves), catalog, settings);
            let simplified = torch::append(&mut file, &state, &chosen.items)?;
            (vec![file], simplified)
        }
    };
    let types = some_of(simplified.iter().map(|tag| printable(tag)), ", ");
    let note =
        format!("written as plain values, since `weights_only` refuses their types: {types}");
    Ok((files, (!types.is_empty()).then_some(note)))
}

/// Refuses an export that readers of its folder would not see.
fn check_unshadowed(
    store: &dyn Store,
    folder: &Path,
    target: Target,
    single_file: Option<&str>,
) -> Result<()> {
    let has = |name: &str| store.open(&folder.join(name)).is_ok();
    let other = match single_file {
        Some(name) => has(&format!("{name}.index.json")).then_some("an index of other files"),
        None if target != Target::Dcp && has(DCP_METADATA) && !has_dcp_marker(store, folder) => {
            Some("a DCP checkpoint")
        }
        None => checkpoints_in(store, folder).ok().map(|_| "a checkpoint"),
    };
    let Some(other) = other else { return Ok(()) };
    Err(Error::invalid(format!("{} has {other}, which would hide this export", folder.display())))
}
