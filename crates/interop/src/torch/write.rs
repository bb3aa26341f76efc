//! Arranging a state as `torch.save` would.

use std::collections::{BTreeSet, HashMap};

use shardkeep::Result;
use shardkeep_format::Value;
use shardkeep_layout::row_major_strides;

use super::STORAGES;
use super::zip::{self, Record};
use crate::export::{Item, OutputFile};
use crate::pickle::Writer;
use crate::tree::{Tree, number, text};

/// Adds an archive of `tree` to `file`. Returns the tags of the values that lost their type.
pub(crate) fn append(
    file: &mut OutputFile,
    tree: &Tree<usize>,
    items: &[Item],
) -> Result<BTreeSet<String>> {
    let (mut writer, mut keys) = (Writer::new(), HashMap::new());
    write(&mut writer, tree, items, &mut keys)?;
    let simplified = std::mem::take(&mut writer.simplified);
    let (pickle, mut storages) = (writer.finish(), Vec::from_iter(keys));
    storages.sort_unstable_by_key(|it| it.1);
    let mut records = Vec::from(
        [("data.pkl", &pickle[..]), ("byteorder", b"little"), ("version", b"3\n")]
            .map(|(name, bytes)| (format!("archive/{name}"), Record::Bytes(bytes))),
    );
    records.extend(
        storages
            .into_iter()
            .map(|(item, key)| (format!("archive/data/{key}"), Record::Tensor(&items[item]))),
    );
    zip::append(file, &records);
    Ok(simplified)
}

/// `keys` has the key of each item's storage.
fn write(
    writer: &mut Writer,
    tree: &Tree<usize>,
    items: &[Item],
    keys: &mut HashMap<usize, usize>,
) -> Result<()> {
    match tree {
        Tree::Value(value) => writer.value(value),
        Tree::List(all) => {
            writer.list(|it| all.iter().try_for_each(|item| write(it, item, items, keys)))
        }
        Tree::Tuple(all) => {
            writer.tuple(|it| all.iter().try_for_each(|item| write(it, item, items, keys)))
        }
        Tree::Map(all) => writer.dict(|it| entries(it, all, items, keys)),
        Tree::StateDict(all, modules) => {
            writer.ordered_dict(|it| entries(it, all, items, keys))?;
            writer.attribute("_metadata", |it| {
                it.ordered_dict(|it| {
                    modules.iter().try_for_each(|(prefix, facts)| {
                        it.text(prefix).and_then(|()| it.value(facts))
                    })
                })
            })
        }
        &Tree::Tensor(item) => {
            let next = keys.len();
            tensor(writer, &items[item], *keys.entry(item).or_insert(next))
        }
    }
}

fn entries(
    writer: &mut Writer,
    all: &[(Value, Tree<usize>)],
    items: &[Item],
    keys: &mut HashMap<usize, usize>,
) -> Result<()> {
    all.iter().try_for_each(|(key, item)| {
        writer.value(key).and_then(|()| write(writer, item, items, keys))
    })
}

fn tensor(writer: &mut Writer, item: &Item, key: usize) -> Result<()> {
    let class = STORAGES.iter().find(|it| it.0 == item.dtype).map(|it| it.1);
    let (function, module, storage, len) = match class {
        Some(class) => ("_rebuild_tensor_v2", "torch", class, item.region.len() as u64),
        None => ("_rebuild_tensor_v3", "torch.storage", "UntypedStorage", item.bytes()),
    };
    writer.call("torch._utils", function, |it| {
        it.persistent(|it| {
            it.text("storage")?;
            it.global(module, storage)?;
            it.values(&[text(key.to_string()), text("cpu"), number(len)])
        })?;
        it.value(&number(0))?;
        it.counts(&item.shape)?;
        it.counts(&row_major_strides(&item.shape))?;
        it.value(&Value::Bool(false))?;
        it.call("collections", "OrderedDict", |_| Ok(()))?;
        if class.is_none() { it.global("torch", item.dtype.name()) } else { Ok(()) }
    })
}
