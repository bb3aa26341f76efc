//! Telling what a path holds, and saying why if it is nothing that can be read.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::ErrorKind as IoKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shardkeep::internal::{MANIFEST, checkpoints_in, some_of};
use shardkeep::{Error, ErrorKind, Result};
use shardkeep_format::printable;
use shardkeep_store::{FileReader, Store, if_there, is_absent};

use super::{Builder, Foreign};
use crate::{dcp, hub, zero};

const TORCH_ENDINGS: [&str; 4] = [".pt", ".pth", ".ckpt", ".bin"];
const MAX_TEXT_BYTES: usize = 100_000_000;
/// How far below a folder to look for what the user may have meant, and in how many folders.
const SEARCHED_DEPTH: usize = 3;
const SEARCHED_FOLDERS: usize = 200;

/// A foreign format, and where to start reading it.
#[derive(Serialize, Deserialize)]
pub(crate) enum Format {
    /// One file of torch.save or safetensors, or an index of several.
    File(OsString),
    Dcp(OsString),
    Zero(OsString),
}

/// A format, with the names in the folders that reading it involves. One rank lists them for all.
#[derive(Serialize, Deserialize)]
pub(crate) struct Found {
    format: Format,
    /// In what the user named, if that is a folder.
    named: Vec<String>,
    /// In the format's folder, if it has one.
    own: Vec<String>,
}

impl Format {
    pub(crate) fn listed(self, store: &dyn Store, path: &Path) -> Result<Found> {
        let list = |folder: &Path| {
            if_there(crate::list(store, folder)).map_err(|error| Error::io("list", folder, error))
        };
        let own = match &self {
            Self::File(_) => Vec::new(),
            Self::Dcp(folder) | Self::Zero(folder) => list(folder.as_ref())?.ok_or_else(|| {
                Error::damaged(
                    path,
                    format!("its file `latest` names {}, which is missing", folder.display()),
                )
            })?,
        };
        Ok(Found { format: self, named: list(path)?.unwrap_or_default(), own })
    }
}

impl Found {
    /// `path` is what the user named.
    pub(crate) fn open(self, store: Arc<dyn Store>, path: &Path) -> Result<Foreign> {
        let mut builder = Builder::new(store, path);
        let format = match &self.format {
            Format::File(file) => hub::read(&mut builder, file.as_ref())?,
            Format::Dcp(folder) => {
                dcp::read(&mut builder, folder.as_ref(), &self.own).map(|()| "dcp")?
            }
            Format::Zero(folder) => {
                zero::read(&mut builder, folder.as_ref(), &self.own).map(|()| "zero")?
            }
        };
        for name in self.named {
            let is_checkpoint = name.ends_with(".safetensors")
                || TORCH_ENDINGS.iter().any(|end| name.ends_with(end));
            if is_checkpoint && !name.starts_with('.') && !builder.has_opened(&path.join(&name)) {
                builder.note("it is in the folder too, and was not read", name);
            }
        }
        builder.finish(format)
    }
}

/// `None` if `path` is to be taken for one of our checkpoints.
pub(crate) fn find(store: &dyn Store, path: &Path) -> Result<Option<Format>> {
    match crate::list(store, path) {
        Ok(names) => match checkpoints_in(store, path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                match in_folder(store, path, &names)? {
                    None => Err(nearby(store, path).into_iter().fold(error, Error::and)),
                    found => Ok(found),
                }
            }
            _ => Ok(None),
        },
        Err(error) if error.kind() == IoKind::NotADirectory && store.open(path).is_ok() => {
            of_file(path).map(Some)
        }
        Err(_) if store.is_link(path) => Err(Error::new(
            ErrorKind::NotFound,
            format!("{} is a link to a file that is missing", path.display()),
        )),
        Err(error) if is_absent(&error) => Ok(None),
        Err(error) => Err(Error::io("list", path, error)),
    }
}

fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(".".as_ref())
}

fn of_file(path: &Path) -> Result<Format> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if name.ends_with(dcp::SUFFIX)
        || name.starts_with("rank-") && name.ends_with(".data")
        || name.ends_with(zero::SHARD_SUFFIX)
        || name.starts_with("zero_pp_rank_")
    {
        let (file, folder) = (path.display(), folder_of(path).display());
        return Err(Error::invalid(format!(
            "{file} is one rank's file of a checkpoint; name its folder, {folder}"
        )));
    }
    Ok(if name == dcp::METADATA {
        Format::Dcp(folder_of(path).into())
    } else {
        Format::File(path.into())
    })
}

fn in_folder(store: &dyn Store, folder: &Path, names: &[String]) -> Result<Option<Format>> {
    let has = |test: &dyn Fn(&str) -> bool| names.iter().any(|name| test(name));
    if has(&|name| name == dcp::METADATA || name.ends_with(dcp::SUFFIX)) {
        return Ok(Some(Format::Dcp(folder.into())));
    }
    if has(&|name| name.ends_with(zero::SHARD_SUFFIX) || name.ends_with(zero::MODEL_SUFFIX)) {
        return Ok(Some(Format::Zero(folder.into())));
    }
    // DeepSpeed names its newest folder in this file.
    let latest = folder.join("latest");
    if store.list(&latest).is_err() && store.open(&latest).is_ok_and(|it| it.size() <= 256) {
        return Ok(Some(Format::Zero(
            Builder::beside(&latest, read_text(store, &latest)?.trim())?.into(),
        )));
    }
    let kinds: [&dyn Fn(&str) -> bool; 6] = [
        // `save_pretrained` may leave an old index behind, and `transformers` then ignores it.
        &|name| {
            name.ends_with(".safetensors.index.json")
                && !has(&|lone| name.strip_suffix(".index.json") == Some(lone))
        },
        &|name| {
            name.ends_with(".safetensors")
                && has(&|index| index.strip_suffix(".index.json") == Some(name))
        },
        &|name| name.ends_with(".safetensors"),
        &|name| name.ends_with(".bin.index.json"),
        &|name| name.starts_with("pytorch_model") && name.ends_with(".bin"),
        &|name| TORCH_ENDINGS.iter().any(|end| name.ends_with(end)),
    ];
    for is_of_kind in kinds {
        let found = BTreeSet::from_iter(
            names.iter().filter(|name| !name.starts_with('.') && is_of_kind(name)),
        );
        let listed = || some_of(found.iter().map(|name| printable(name)), ", ");
        match Vec::from_iter(&found)[..] {
            [] => {}
            [name, ..] if hub::is_one_of_several(name) => {
                return Err(Error::damaged(
                    folder,
                    format!("it has {}, but their index.json is missing", listed()),
                ));
            }
            [name] => return Ok(Some(Format::File(folder.join(name).into()))),
            _ => {
                return Err(Error::invalid(format!(
                    "{} has {}; name the one that you mean",
                    folder.display(),
                    listed()
                )));
            }
        }
    }
    Ok(None)
}

/// Advice for a folder that is a level too high or too low.
fn nearby(store: &dyn Store, folder: &Path) -> Option<String> {
    let holds_one = |folder: &Path, names: &[String]| {
        names.iter().any(|name| name == MANIFEST)
            || !matches!(in_folder(store, folder, names), Ok(None))
    };
    let (mut level, mut found) = (vec![folder.to_owned()], BTreeSet::new());
    for _ in 0..=SEARCHED_DEPTH {
        let mut below = Vec::<PathBuf>::new();
        for (path, names) in
            level.iter().filter_map(|path| Some((path, crate::list(store, path).ok()?)))
        {
            found.extend(
                (path != folder && holds_one(path, &names)).then(|| path.display().to_string()),
            );
            below.extend(
                names.iter().filter(|name| !name.starts_with('.')).map(|name| path.join(name)),
            );
        }
        if !found.is_empty() {
            return Some(format!(
                "it is too high; name {}",
                some_of(found.iter().map(|it| printable(it)), " or ")
            ));
        }
        below.truncate(SEARCHED_FOLDERS);
        level = below;
    }
    let above = folder_of(folder);
    crate::list(store, above)
        .ok()
        .filter(|names| holds_one(above, names))
        .map(|_| format!("it may be too low; {} holds one", above.display()))
}

/// Refuses what a failed download leaves in place of a file.
pub(super) fn check_is_content(file: &dyn FileReader, path: &Path) -> Result<()> {
    let mut start = vec![0; file.size().min(24) as usize];
    file.read_at(0, &mut start).map_err(|error| Error::io("read", path, error))?;
    start.make_ascii_lowercase();
    let what = match &start[..] {
        [] => "it is empty, as after an interrupted download",
        it if it.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer, and not the file; run `git lfs pull`"
        }
        it if it.starts_with(b"<!doctype") || it.starts_with(b"<html") => {
            "it is a web page, and not the file that was to be downloaded"
        }
        _ => return Ok(()),
    };
    Err(Error::damaged(path, what))
}

/// A text file, whichever editor wrote it: UTF-8 with or without a mark, or UTF-16 with one.
pub(crate) fn read_text(store: &dyn Store, path: &Path) -> Result<String> {
    let bytes = store.read(path, MAX_TEXT_BYTES).map_err(|error| Error::io("read", path, error))?;
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&Vec::from_iter(rest.as_chunks().0.iter().copied().map(unit))).ok()
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).ok().map(str::to_owned),
    };
    text.ok_or_else(|| Error::invalid(format!("{} is not text in UTF-8", path.display())))
}
