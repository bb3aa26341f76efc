//! A whole state in one process's memory.

mod storage;
mod tensor;

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use shardkeep_format::{Array, Catalog, Content, Leaf, Value, check_tree, from_value, to_value};
use shardkeep_layout::{Distribution, Mesh, Region, Rule, element_count};

use crate::engine::{Block, BlockMut, Holdings, Want, pack};
use crate::error::ensure;
use crate::restore::Origin;
use crate::state::Target;
use crate::team::Team;
use crate::{Buffer, Element, Error, ErrorKind, KeyPath, Layout, Options, Result, State};
use storage::Storage;
pub use tensor::Tensor;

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
    catalog: Catalog,
    /// For each of the catalog's arrays, its bytes if a leaf refers to it.
    arrays: Storage,
    by_name: HashMap<String, Vec<usize>>,
    /// Of the first leaves. Only insertions need it, so they bring it up to date.
    paths: BTreeSet<KeyPath>,
    pub(crate) notes: Vec<String>,
}

/// Gives some of a tree's tensors memory of a binding's own, such as a GPU's.
pub trait Placer: Send + Sync {
    /// Some arrays of `leaves`, and a state with a whole tensor for each, in the same order.
    fn place(&self, catalog: &Catalog, leaves: &[Leaf]) -> Result<(Vec<usize>, State<'static>)>;
}

impl Tree {
    /// An empty tree.
    pub fn new() -> Self {
        Self {
            catalog: Catalog::new(Mesh::line(1)),
            arrays: Storage::default(),
            by_name: HashMap::new(),
            paths: BTreeSet::new(),
            notes: Vec::new(),
        }
    }

    /// The paths of the leaves, in order.
    pub fn paths(&self) -> impl Iterator<Item = &KeyPath> {
        self.catalog.leaves.iter().map(|leaf| &leaf.path)
    }

    /// The step, if the checkpoint or the state recorded one.
    pub fn step(&self) -> Option<u64> {
        self.catalog.step
    }

    /// What a user should know about how it was read or gathered, as in a [`Report`](crate::Report).
    pub fn notes(&self) -> &[String] {
        &self.notes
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
            self.arrays.get_mut(array).expect("a leaf's array is kept"),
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
        let (path, shape, buffer) = (path.into(), shape.as_ref(), buffer.into());
        let (dtype, mut state) = (buffer.dtype(), State::new());
        self.check_free(&path)?;
        let local = state.tensor(&path, buffer, shape, Layout::whole()).local(
            0,
            1,
            Options::new().timeout,
        )?;
        let (_, bytes) =
            self.arrays.extend([Some(element_count(shape)? * dtype.size())])?.remove(0);
        pack(local.data[0].blocks().iter(), bytes).inspect_err(|_| self.arrays.forget_last())?;
        let whole = Arc::new(Distribution::Rule(Rule::replicated(Mesh::line(1))));
        let array = self.catalog.push_array(Array::new(dtype, shape, whole));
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

    /// Assembles the chosen leaves, on the ranks where it `is_wanted`. Collective.
    pub(crate) fn fetch(
        team: &mut Team<'_>,
        catalog: &Catalog,
        origin: &Origin<'_>,
        is_wanted: bool,
    ) -> Result<Self> {
        let leaves = team.options.shared.choice.apply(catalog)?;
        let leaves = if is_wanted { leaves } else { Vec::new() };
        let mut lens = vec![None; catalog.arrays.len()];
        for array in leaves.iter().flat_map(|leaf| leaf.content.arrays()) {
            lens[array] = Some(catalog.arrays[array].byte_len());
        }
        let placed = team.options.placer.as_ref().map(|placer| placer.place(catalog, &leaves));
        let (placed, mut elsewhere) = placed
            .unwrap_or_else(|| Ok(Default::default()))
            .unwrap_or_else(|error| (Vec::new(), State::failed(error)));
        placed.iter().for_each(|&array| lens[array] = None);
        let attributes = team.options.shared.choice.attributes(catalog);
        let chosen = Catalog { leaves: Vec::new(), attributes, ..catalog.clone() };
        let mut tree = Self { catalog: chosen, ..Self::new() };
        leaves.into_iter().for_each(|leaf| tree.push(leaf));
        let targets = elsewhere.targets(0, 1, team.options.timeout, |_| true);
        let (targets, own) =
            team.vote(targets.and_then(|it| Ok((it, tree.arrays.extend(lens)?))))?;
        let mut wants = Vec::from_iter(own.into_iter().map(|(array, bytes)| {
            let Array { dtype, shape, .. } = &catalog.arrays[array];
            Want { array, into: BlockMut::dense(*dtype, Region::whole(shape), bytes).cold() }
        }));
        for (array, (_, _, target)) in placed.into_iter().zip(targets) {
            let Target::Tensor(target) = target else { continue };
            wants.extend(target.blocks.into_iter().map(|into| Want { array, into }));
        }
        origin.prepare(team, &wants)?;
        origin.fetch(team, catalog, wants)?;
        team.phase("read");
        Ok(tree)
    }

    #[doc(hidden)]
    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    /// The bytes of an array that a leaf refers to.
    #[doc(hidden)]
    pub fn array_mut(&mut self, array: usize) -> Option<&mut [u8]> {
        self.arrays.get_mut(array)
    }

    pub(crate) fn holdings(&self) -> Holdings<'_> {
        let mut holdings = Holdings::default();
        for (position, array) in self.catalog.arrays.iter().enumerate() {
            let block = self
                .arrays
                .get(position)
                .map(|bytes| Block::dense(array.dtype, Region::whole(&array.shape), bytes));
            holdings.insert(position, block.into_iter().collect());
        }
        holdings
    }

    fn push(&mut self, leaf: Leaf) {
        self.by_name.entry(leaf.path.name()).or_default().push(self.catalog.leaves.len());
        self.catalog.leaves.push(leaf);
    }

    fn named(&self, path: &KeyPath) -> impl ExactSizeIterator<Item = &Leaf> + use<'_> {
        self.by_name
            .get(&path.name())
            .map_or(&[][..], Vec::as_slice)
            .iter()
            .map(|&at| &self.catalog.leaves[at])
    }

    fn check_free(&mut self, path: &KeyPath) -> Result<()> {
        self.paths.extend(self.catalog.leaves[self.paths.len()..].iter().map(|it| it.path.clone()));
        check_tree([path].into_iter())?;
        ensure!(!self.paths.contains(path), "{path} is already in the tree");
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
            let (array, bytes) = (&self.catalog.arrays[position], self.arrays.get(position));
            Tensor {
                dtype: array.dtype,
                shape: &array.shape,
                bytes: bytes.expect("a leaf's array is kept"),
            }
        };
        match (&leaf.content, is_value) {
            (Content::Tensor(array), false) | (Content::LargeValue(array), true) => {
                Ok(whole(*array))
            }
            (Content::PerRank(per_rank), _) if per_rank.is_value == is_value => {
                let rank = rank
                    .ok_or_else(|| mismatch(&leaf.path, "per-rank, so ask for one rank's copy"))?;
                let [(stack, row)] = per_rank.copies_of(rank).collect::<Vec<_>>()[..] else {
                    return Err(Error::new(
                        ErrorKind::NotFound,
                        format!("rank {rank} has no single copy of {}", leaf.path),
                    ));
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
