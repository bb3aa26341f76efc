//! Reading a DCP folder.

use std::collections::HashMap;
use std::path::Path;

use shardkeep_core::{Error, ErrorExt, Result};
use shardkeep_format::{Key, KeyPath, Value, printable};
use shardkeep_layout::{Dims, MAX_RANKS, Region};

use crate::files::unsupported;
use crate::foreign::{Builder, Piece, Tensor};
use crate::names::DCP_METADATA;
use crate::torch;
use crate::tree::{Tree, as_text};

/// A leaf's name, and for a tensor's chunk its offset.
type Index = (String, Option<Dims>);

/// Where an item is: its file's name, and its offset and length there.
type Place<'a> = (&'a str, u64, u64);

pub(crate) fn read(builder: &mut Builder, folder: &Path, names: &[String]) -> Result<()> {
    let path = &folder.join(DCP_METADATA);
    if !names.iter().any(|name| name == DCP_METADATA) {
        if names.iter().any(|name| name.ends_with(DCP_METADATA)) {
            let why = "each rank has metadata of its own; save it with `use_collectives=True`";
            return Err(unsupported(folder, why));
        }
        let cause = "the save did not finish or a copy left out hidden files";
        return Err(Error::damaged(folder, format!("{DCP_METADATA} is missing, so {cause}")));
    }
    let metadata = torch::read_pickle(builder, path)?;
    // The notes so far are about DCP's own classes, which do not concern the user.
    builder.notes.clear();
    let malformed = || Error::damaged(path, "it is not what DCP writes");
    let leaves = metadata.get("state_dict_metadata").ok_or_else(malformed)?;
    let stored = metadata.get("storage_data").ok_or_else(malformed)?;
    let mut transforms = stored.entries().iter().filter_map(|it| it.1.get("transform_descriptors"));
    if transforms.any(|all| !all.items().is_empty()) {
        let why =
            "its items are compressed or otherwise transformed; save it with no `_extensions`";
        return Err(unsupported(folder, why));
    }
    let mut places: HashMap<_, _> =
        stored.entries().iter().map(place).collect::<Option<_>>().ok_or_else(malformed)?;

    // Each file is opened once, and read from its start to its end.
    let mut wanted = Vec::new();
    for (name, entry) in leaves.named() {
        let offsets = chunks(entry)
            .ok_or_else(malformed)?
            .map_or(vec![None], |all| all.iter().map(|it| Some(it.offset().into())).collect());
        for index in offsets.into_iter().map(|offset| (name.to_owned(), offset)) {
            let lacking = || {
                Error::damaged(path, format!("it has no place for a part of {}", printable(name)))
            };
            wanted.push((places.remove(&index).ok_or_else(lacking)?, index));
        }
    }
    wanted.sort_unstable();
    let mut items = HashMap::new();
    for of_file in wanted.chunk_by(|a, b| a.0.0 == b.0.0) {
        let (file_name, file_path) = (of_file[0].0.0, Builder::beside(path, of_file[0].0.0)?);
        let rank = file_name.strip_prefix("__").and_then(|it| it.split('_').next()?.parse().ok());
        let rank = rank.filter(|&it| it < MAX_RANKS).unwrap_or(0);
        let (file, whole) = builder.open(&file_path)?;
        for ((_, offset, len), index) in of_file {
            let Some(range) = whole.checked_slice(*offset, *len) else {
                let (size, name) = (whole.len, printable(&index.0));
                let what = format!("it is cut short at {size} bytes, before the end of {name}");
                return Err(Error::damaged(&file_path, what));
            };
            let item = torch::read(builder, &*file, range, &index.0)?;
            items.insert(index.clone(), (rank, item));
        }
    }

    let paths: HashMap<_, _> =
        metadata.get("planner_data").into_iter().flat_map(Tree::named).collect();
    for (name, entry) in leaves.named() {
        let leaf = paths.get(name).and_then(|keys| key_path(keys));
        let leaf = leaf.filter(|it| it.name() == name).unwrap_or(name.into());
        let mut item =
            |offset: Option<&[usize]>| items.remove(&(name.to_owned(), offset.map(Into::into)));
        match chunks(entry).flatten() {
            None => builder.add(leaf, &item(None).ok_or_else(malformed)?.1)?,
            Some(regions) => {
                let Some(tensor) = join(entry, regions, item) else {
                    let what =
                        format!("the parts of {leaf} are not those that {DCP_METADATA} lists");
                    return Err(Error::damaged(folder, what));
                };
                builder.tensor(leaf, &tensor)?;
            }
        }
    }
    Ok(())
}

fn place((index, place): &(Value, Tree<Tensor>)) -> Option<(Index, Place<'_>)> {
    let index = Tree::<()>::from(index.clone());
    let [offset, len] = ["offset", "length"].map(|field| Some(place.get(field)?.count()? as u64));
    Some((
        (index.get("fqn")?.text()?.to_owned(), index.get("offset").and_then(Tree::dims)),
        (place.get("relative_path")?.text()?, offset?, len?),
    ))
}

/// Returns `None` if `entry` is malformed, and `Some(None)` if it is not a tensor. Empty chunks
/// are left out, because one may have the same offset as another chunk.
fn chunks(entry: &Tree<Tensor>) -> Option<Option<Vec<Region>>> {
    let Some(chunks) = entry.get("chunks") else { return Some(None) };
    let region = |chunk: &Tree<Tensor>| {
        Some(Region::new(chunk.get("offsets")?.dims()?, chunk.get("sizes")?.dims()?))
    };
    let all = chunks.items().iter().map(region).collect::<Option<Vec<_>>>()?;
    Some(Some(all.into_iter().filter(|it| !it.is_empty()).collect()))
}

fn join(
    entry: &Tree<Tensor>,
    regions: Vec<Region>,
    mut item: impl FnMut(Option<&[usize]>) -> Option<(usize, Tree<Tensor>)>,
) -> Option<Tensor> {
    let properties = entry.get("properties")?;
    let dtype = properties.items().first().or(properties.get("dtype"))?;
    let Tree::Value(Value::Tagged(_, name)) = dtype else { return None };
    let (dtype, shape) = (torch::dtype_named(as_text(name)?)?, entry.get("size")?.dims()?);
    shardkeep_layout::element_count(&shape).ok()?;
    let piece = |region: Region| {
        let (rank, item) = item(Some(region.offset()))?;
        let chunk =
            item.tensor().filter(|it| it.dtype == dtype && it.shape[..] == *region.shape())?;
        Some(Piece { region, rank, ..chunk.pieces.first()?.clone() })
    };
    let pieces = regions.into_iter().map(piece).collect::<Option<_>>()?;
    Some(Tensor { dtype, shape, is_numpy: false, pieces })
}

fn key_path(keys: &Tree<Tensor>) -> Option<KeyPath> {
    let key = |key: &Tree<Tensor>| key.text().map(Key::from).or(key.count().map(Key::ListItem));
    keys.items().iter().map(key).collect()
}
