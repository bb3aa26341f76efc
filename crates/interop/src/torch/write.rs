//! Arranging a state as `torch.save` would.

use std::collections::{BTreeSet, HashMap};

use shardkeep_core::Result;
use shardkeep_format::Value;
use shardkeep_layout::row_major_strides;

use super::storages::STORAGES;
use super::zip::{self, Record};
use crate::output::{Item, OutputFile};
use crate::pickle::Writer;
use crate::tree::{Tree, number, text};

/// Adds an archive of `tree` to `file`. Returns the tags of the values that lost their type.
pub(crate) fn append(
    file: &mut OutputFile,
    tree: &Tree<usize>,
    items: &[Item],
) -> Result<BTreeSet<String>> {
    let (mut writer, mut pickler) = (Writer::new(), Pickler { items, keys: HashMap::new() });
    pickler.tree(&mut writer, tree)?;
    let simplified = std::mem::take(&mut writer.simplified);
    let (pickle, mut storages) = (writer.finish(), Vec::from_iter(pickler.keys));
    storages.sort_unstable_by_key(|it| it.1);
    let fixed = [("data.pkl", &pickle[..]), ("byteorder", b"little"), ("version", b"3\n")];
    let fixed = fixed.map(|(name, bytes)| (format!("archive/{name}"), Record::Bytes(bytes)));
    let storage =
        |(item, key): (usize, _)| (format!("archive/data/{key}"), Record::Tensor(&items[item]));
    let records = Vec::from_iter(fixed.into_iter().chain(storages.into_iter().map(storage)));
    zip::append(file, &records);
    Ok(simplified)
}

struct Pickler<'a> {
    items: &'a [Item],
    /// The storage key of each item that has been written.
    keys: HashMap<usize, usize>,
}

impl Pickler<'_> {
    fn tree(&mut self, writer: &mut Writer, tree: &Tree<usize>) -> Result<()> {
        match tree {
            Tree::Value(value) => writer.value(value),
            Tree::List(all) => {
                writer.list(|it| all.iter().try_for_each(|item| self.tree(it, item)))
            }
            Tree::Tuple(all) => {
                writer.tuple(|it| all.iter().try_for_each(|item| self.tree(it, item)))
            }
            Tree::Map(all) => writer.dict(|it| self.entries(it, all)),
            Tree::StateDict(all, modules) => {
                writer.ordered_dict(|it| self.entries(it, all))?;
                let versions = modules.iter().flat_map(|it| [text(&it.0), it.1.clone()]);
                let versions = Vec::from_iter(versions);
                writer.attribute("_metadata", |it| it.ordered_dict(|it| it.values(&versions)))
            }
            &Tree::Tensor(item) => {
                let next = self.keys.len();
                tensor(writer, &self.items[item], *self.keys.entry(item).or_insert(next))
            }
        }
    }

    fn entries(&mut self, writer: &mut Writer, all: &[(Value, Tree<usize>)]) -> Result<()> {
        all.iter().try_for_each(|(key, it)| writer.value(key).and_then(|()| self.tree(writer, it)))
    }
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
