//! A whole state in one process's memory.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use serde::Serialize;
use serde::de::DeserializeOwned;
use shardkeep_core::{Buffer, Element, Error, ErrorExt, ErrorKind, Result};
use shardkeep_format::{Catalog, Content, KeyPath, Leaf, Value, check_tree, from_value, to_value};
use shardkeep_layout::Mesh;

use crate::tensor::Tensor;

/// A whole state, with every tensor assembled. A leaf is found by its path or by its name.
///
/// ```
/// # use shardkeep::{Communicator, Layout, State, Tree};
/// let mut tree = Tree::new();
/// tree.insert_tensor("bias", &[1f32, 2.0], [2])?;
/// tree.tensor_mut::<f32>("bias")?[1] = 5.0;
///
/// let (mut bias, mut state) = ([0f32; 2], State::new());
/// state.tensor("bias", &mut bias, [2], Layout::whole());
/// shardkeep::scatter(&Communicator::solo(), Some(&tree), &mut state, 0)?;
/// drop(state);
/// assert_eq!(bias, [1.0, 5.0]);
/// # Ok::<(), shardkeep::Error>(())
/// ```
pub struct Tree {
    pub(crate) inner: shardkeep_core::Tree,
    by_name: HashMap<String, Vec<usize>>,
    /// Of the first leaves. Only insertions need it, so they bring it up to date.
    paths: BTreeSet<KeyPath>,
}

impl Tree {
    /// An empty tree.
    pub fn new() -> Self {
        let (catalog, (arrays, notes)) = (Catalog::new(Mesh::line(1)), Default::default());
        Self::of(shardkeep_core::Tree { catalog, arrays, notes })
    }

    /// The paths of the leaves, in order.
    pub fn paths(&self) -> impl Iterator<Item = &KeyPath> {
        self.inner.catalog.leaves.iter().map(|leaf| &leaf.path)
    }

    /// The step, if the checkpoint or the state recorded one.
    pub fn step(&self) -> Option<u64> {
        self.inner.catalog.step
    }

    /// What a user should know about how it was read or gathered, as in a [`Report`](crate::Report).
    pub fn notes(&self) -> &[String] {
        &self.inner.notes
    }

    /// A tensor.
    pub fn tensor(&self, path: impl Into<KeyPath>) -> Result<Tensor<'_>> {
        self.stored(self.leaf(&path.into())?, None, false)
    }

    /// A tensor's elements, for changing them.
    pub fn tensor_mut<T: Element>(&mut self, path: impl Into<KeyPath>) -> Result<&mut [T]> {
        let leaf = self.leaf(&path.into())?;
        self.stored(leaf, None, false)?.as_slice::<T>()?;
        let array = leaf.content.arrays()[0];
        Ok(bytemuck::checked::cast_slice_mut(
            self.inner.arrays.get_mut(array).expect("a leaf's array is kept"),
        ))
    }

    /// A value.
    pub fn value<T: DeserializeOwned>(&self, path: impl Into<KeyPath>) -> Result<T> {
        self.decode(self.leaf(&path.into())?, None)
    }

    /// The ranks that have a copy of their own of a leaf, ascending. Empty if it is not per-rank.
    pub fn ranks(&self, path: impl Into<KeyPath>) -> Result<Vec<usize>> {
        let Content::PerRank(per_rank) = &self.leaf(&path.into())?.content else {
            return Ok(Vec::new());
        };
        Ok(per_rank.ranks())
    }

    /// A tensor as `rank` had it: its own copy if it is per-rank.
    pub fn tensor_of(&self, path: impl Into<KeyPath>, rank: usize) -> Result<Tensor<'_>> {
        self.stored(self.leaf(&path.into())?, Some(rank), false)
    }

    /// A value or a generator as `rank` had it: its own copy if it is per-rank.
    pub fn value_of<T: DeserializeOwned>(
        &self,
        path: impl Into<KeyPath>,
        rank: usize,
    ) -> Result<T> {
        self.decode(self.leaf(&path.into())?, Some(rank))
    }

    /// Adds a copy of a whole tensor.
    pub fn insert_tensor<'b>(
        &mut self,
        path: impl Into<KeyPath>,
        buffer: impl Into<Buffer<'b>>,
        shape: impl AsRef<[usize]>,
    ) -> Result<()> {
        let path = path.into();
        self.check_free(&path)?;
        let array = self.inner.push_tensor(&path, buffer.into(), shape.as_ref())?;
        self.push(Leaf::new(path, Content::Tensor(array)));
        Ok(())
    }

    /// Adds a copy of a value.
    pub fn insert_value(&mut self, path: impl Into<KeyPath>, value: &impl Serialize) -> Result<()> {
        let path = path.into();
        self.check_free(&path)?;
        let content =
            Content::Value(to_value(value).map_err(|error| Error::from(error).about(&path))?);
        self.push(Leaf::new(path, content));
        Ok(())
    }

    pub(crate) fn of(mut inner: shardkeep_core::Tree) -> Self {
        let leaves = std::mem::take(&mut inner.catalog.leaves);
        let mut tree = Self { inner, by_name: HashMap::new(), paths: BTreeSet::new() };
        leaves.into_iter().for_each(|leaf| tree.push(leaf));
        tree
    }

    fn push(&mut self, leaf: Leaf) {
        self.by_name.entry(leaf.path.name()).or_default().push(self.inner.catalog.leaves.len());
        self.inner.catalog.leaves.push(leaf);
    }

    fn named(&self, path: &KeyPath) -> impl ExactSizeIterator<Item = &Leaf> + use<'_> {
        let positions = self.by_name.get(&path.name()).map_or(&[][..], Vec::as_slice);
        positions.iter().map(|&at| &self.inner.catalog.leaves[at])
    }

    fn check_free(&mut self, path: &KeyPath) -> Result<()> {
        self.paths
            .extend(self.inner.catalog.leaves[self.paths.len()..].iter().map(|it| it.path.clone()));
        check_tree([path].into_iter())?;
        if self.paths.contains(path) {
            return Err(Error::invalid(format!("{path} is already in the tree")));
        }
        // In this order, what a path holds comes right after it.
        let neighbours = [self.paths.range(..path).next_back(), self.paths.range(path..).next()];
        check_tree(neighbours.into_iter().flatten().chain([path]))?;
        Ok(())
    }

    fn leaf(&self, path: &KeyPath) -> Result<&Leaf> {
        let count = self.named(path).len();
        self.named(path).find(|leaf| count == 1 || leaf.path == *path).ok_or_else(|| match count {
            0 => Error::new(ErrorKind::NotFound, format!("the tree has no {path}")),
            _ => mismatch(path, "the name of several leaves, so it must be given as keys"),
        })
    }

    /// A leaf's array, or one rank's row of it.
    fn stored<'t>(
        &'t self,
        leaf: &'t Leaf,
        rank: Option<usize>,
        is_value: bool,
    ) -> Result<Tensor<'t>> {
        let whole = |position: usize| {
            let array = &self.inner.catalog.arrays[position];
            let bytes = self.inner.arrays.get(position).expect("a leaf's array is kept");
            Tensor { dtype: array.dtype, shape: &array.shape, bytes }
        };
        match (&leaf.content, is_value) {
            (Content::Tensor(array), false) | (Content::LargeValue(array), true) => {
                Ok(whole(*array))
            }
            (Content::PerRank(per_rank), _) if per_rank.is_value == is_value => {
                let rank = rank
                    .ok_or_else(|| mismatch(&leaf.path, "per-rank, so ask for one rank's copy"))?;
                let [(stack, row)] = per_rank.copies_of(rank).collect::<Vec<_>>()[..] else {
                    let message = format!("rank {rank} has no single copy of {}", leaf.path);
                    return Err(Error::new(ErrorKind::NotFound, message));
                };
                let all = whole(stack.array);
                let len = all.bytes.len() / stack.ranks.len();
                Ok(Tensor { shape: &all.shape[1..], bytes: &all.bytes[row * len..][..len], ..all })
            }
            _ => Err(mismatch(
                &leaf.path,
                if is_value { "a tensor, not a value" } else { "a value, not a tensor" },
            )),
        }
    }

    fn decode<T: DeserializeOwned>(&self, leaf: &Leaf, rank: Option<usize>) -> Result<T> {
        let value = match &leaf.content {
            Content::Value(value) => value,
            _ => &Value::decode(self.stored(leaf, rank, true)?.bytes)?,
        };
        from_value(value)
            .map_err(|error| mismatch(&leaf.path, &format!("not of the type asked for: {error}")))
    }
}

fn mismatch(path: &KeyPath, what: &str) -> Error {
    Error::new(ErrorKind::Mismatch, format!("{path} is {what}"))
}

impl Default for Tree {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Tree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.paths().map(KeyPath::name)).finish()
    }
}
