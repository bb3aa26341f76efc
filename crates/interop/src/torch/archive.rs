//! Finding the pickle and the storages, in a zip file or in the format before it.

use std::collections::HashMap;
use std::io::{self, BufReader, ErrorKind as IoKind, Read, Seek, SeekFrom};
use std::path::Path;

use ::zip::result::ZipError;
use ::zip::{CompressionMethod, ZipArchive};
use shardkeep::{Error, ErrorKind, Result};
use shardkeep_format::{Framework, printable};
use shardkeep_store::FileReader;

use super::objects::convert;
use super::tensors::reference;
use crate::foreign::{Builder, Stretch, Tensor, Window};
use crate::pickle::{self, Node, Pickle};
use crate::tree::Tree;

const LEGACY_MAGIC: u128 = 0x1950_a86a_20f9_469c_fc6c;

/// By their keys.
pub(super) type Storages = HashMap<String, Stretch>;

/// Whether a file's first bytes are those of a zip file, or of a pickle that may be torch's.
pub(crate) fn may_start_with(start: &[u8]) -> bool {
    // Protocols 0 and 1 have no header, and write the magic number in decimal.
    let in_decimal = format!("L{LEGACY_MAGIC}");
    matches!(start, [b'P', b'K', ..] | [0x80, 2..=5, ..])
        || start.len() > 4 && in_decimal.as_bytes().starts_with(start)
}

/// Reads the archive that is `whole` of `file`. Notes call what it holds `name`.
pub(crate) fn read(
    builder: &mut Builder,
    file: &dyn FileReader,
    whole: Stretch,
    name: &str,
) -> Result<Tree<Tensor>> {
    let (path, mut start) = (builder.file_path(whole.file), [0; 2]);
    let mut input = BufReader::with_capacity(4096, Window::new(file, whole.offset, whole.len));
    input
        .read_exact(&mut start)
        .and_then(|()| input.seek_relative(-2))
        .map_err(|error| failure(&path, error))?;
    builder.framework = Framework::Torch;
    let (pickle, storages) = match &start {
        b"PK" => zipped(builder, input, whole, &path)?,
        _ => legacy(input, whole, &path)?,
    };
    convert(builder, &pickle, &storages, name).map_err(|error| error.about(path.display()))
}

/// Reads a file that is one pickle, with no storages.
pub(crate) fn read_pickle(builder: &mut Builder, path: &Path) -> Result<Tree<Tensor>> {
    let (file, whole) = builder.open(path)?;
    let pickle = pickle::parse(BufReader::new(Window::new(&*file, 0, whole.len)))
        .map_err(|error| failure(path, error))?;
    convert(builder, &pickle, &Storages::new(), "").map_err(|error| error.about(path.display()))
}

fn failure(path: &Path, error: io::Error) -> Error {
    match error.kind() {
        IoKind::UnexpectedEof => Error::damaged(path, "it is cut short"),
        IoKind::InvalidData => Error::damaged(path, format!("its pickle is malformed: {error}")),
        _ => Error::io("read", path, error),
    }
}

fn unsupported(path: &Path, why: &str) -> Error {
    Error::new(ErrorKind::Unsupported, why).about(path.display())
}

const BIG_ENDIAN: &str = "a big-endian machine wrote it; load it with torch, and save it again";

fn zipped(
    builder: &mut Builder,
    input: impl Read + Seek,
    whole: Stretch,
    path: &Path,
) -> Result<(Pickle, Storages)> {
    let failed = |what: &str, error| match error {
        ZipError::Io(error) if error.raw_os_error().is_some() => Error::io("read", path, error),
        error => Error::damaged(path, format!("{what} ({error})")),
    };
    let mut archive = ZipArchive::new(input)
        .map_err(|it| failed("it is cut short, or its zip directory is damaged", it))?;
    let (mut pickle, mut storages) = (None, Storages::new());
    for number in 0..archive.len() {
        let mut record =
            archive.by_index_raw(number).map_err(|it| failed("a zip record is malformed", it))?;
        let full_name = String::from_utf8_lossy(record.name_raw()).into_owned();
        let (name, len, crc) = (
            full_name.split_once('/').map_or("", |it| it.1),
            record.compressed_size(),
            record.crc32(),
        );
        let key = name.strip_prefix("data/").filter(|key| !key.is_empty());
        if name == "constants.pkl" {
            return Err(unsupported(
                path,
                "it is a TorchScript program; save its `state_dict()` with torch.save",
            ));
        }
        if key.is_none() && !["data.pkl", "byteorder"].contains(&name) {
            continue;
        }
        if record.compression() != CompressionMethod::Stored || record.encrypted() {
            return Err(unsupported(
                path,
                "another tool has compressed its records; load it with torch, and save it again",
            ));
        }
        let start = record
            .data_start()
            .filter(|start| start.checked_add(len).is_some_and(|end| end <= whole.len));
        let stretch = Stretch {
            offset: whole.offset
                + start.ok_or_else(|| failure(path, IoKind::UnexpectedEof.into()))?,
            len,
            ..whole
        };
        // torch can be told to write zeros in their place.
        let has_crc = crc != 0 || len == 0;
        if let Some(key) = key {
            builder.records.extend(has_crc.then(|| (stretch, crc, printable(name).into_owned())));
            storages.insert(key.to_owned(), stretch);
            continue;
        }
        let mut bytes = Vec::new();
        (&mut record)
            .take(pickle::MAX_BYTES)
            .read_to_end(&mut bytes)
            .map_err(|error| failure(path, error))?;
        match name {
            _ if len > pickle::MAX_BYTES => {
                return Err(unsupported(path, "its pickle is longer than 1 GiB"));
            }
            _ if has_crc && crc32fast::hash(&bytes) != crc => {
                return Err(Error::damaged(path, format!("CRC mismatch in its record {name}")));
            }
            "byteorder" if bytes == b"big" => return Err(unsupported(path, BIG_ENDIAN)),
            "data.pkl" => {
                pickle = Some(pickle::parse(&bytes[..]).map_err(|error| failure(path, error))?)
            }
            _ => {}
        }
        if !has_crc {
            builder.note(
                "it was written without CRCs, so its tensors cannot be checked",
                path.display(),
            );
        }
    }
    let not_torchs =
        || Error::invalid(format!("{} is a zip file, but not one of torch.save", path.display()));
    Ok((pickle.ok_or_else(not_torchs)?, storages))
}

/// Five pickles, of which the last lists the storages. Each then follows its number of elements.
fn legacy(
    mut input: BufReader<Window<'_>>,
    whole: Stretch,
    path: &Path,
) -> Result<(Pickle, Storages)> {
    let mut next = || pickle::parse(&mut input).map_err(|error| failure(path, error));
    let magic = next()?;
    if !matches!(magic.node(magic.root), Node::BigInt(number) if **number == LEGACY_MAGIC.into()) {
        return Err(Error::invalid(format!(
            "{} is a pickle, but not one of torch.save",
            path.display()
        )));
    }
    let (_version, system, pickle, keys) = (next()?, next()?, next()?, next()?);
    let is_false = |pair: &[_]| {
        system.text(pair[0]) == Some("little_endian")
            && matches!(system.node(pair[1]), Node::Bool(false))
    };
    if matches!(system.node(system.root), Node::Dict(entries) if entries.chunks(2).any(is_false)) {
        return Err(unsupported(path, BIG_ENDIAN));
    }
    let dtypes: HashMap<_, _> =
        pickle.ids().filter_map(|id| reference(&pickle, id)).map(|it| (it.key, it.dtype)).collect();
    let mut storages = Storages::new();
    for &key in keys.sequence(keys.root).unwrap_or_default() {
        let known = keys.text(key).and_then(|key| dtypes.get_key_value(key));
        let (key, dtype) =
            known.ok_or_else(|| Error::damaged(path, "it lists a storage that nothing uses"))?;
        let mut skip = || {
            let mut count = [0; 8];
            input.read_exact(&mut count)?;
            let (start, len) = (
                input.stream_position()?,
                u64::from_le_bytes(count).saturating_mul(dtype.size() as u64),
            );
            let end = start
                .checked_add(len)
                .filter(|&end| end <= whole.len)
                .ok_or(IoKind::UnexpectedEof)?;
            input.seek(SeekFrom::Start(end)).map(|_| Stretch {
                offset: whole.offset + start,
                len,
                ..whole
            })
        };
        storages.insert((*key).to_owned(), skip().map_err(|error| failure(path, error))?);
    }
    Ok((pickle, storages))
}
