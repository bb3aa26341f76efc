//! What one rank holds of a state, as its code describes it.

mod binding;
mod buffer;
#[cfg(feature = "cuda")]
mod cuda;
mod local;
mod streams;
mod targets;
mod value;

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use shardkeep_format::{Value, check_tree};
use shardkeep_layout::{Dims, Shard};

pub use binding::{Adapted, Adapter, Marks, Offered, RankCopy, Scope, Slot};
pub(crate) use buffer::Owner;
pub use buffer::{Buffer, Element};
pub(crate) use local::{Data, Declared, DeclaredAttribute, Form, Local, Place};
pub(crate) use targets::{Target, TensorTarget, ValueTarget};
pub use value::ValueRef;

use crate::error::ensure;
use crate::{Error, Flat, KeyPath, Layout, Mesh, Result};
use value::Readable;

/// One rank's part of a tree of tensors and values. It borrows them, and is cheap to build.
///
/// A path is a string, or an array of [`Key`](crate::Key)s. Mistakes are reported by the call that
/// uses the state, so that every rank learns of them.
#[derive(Default)]
pub struct State<'a> {
    entries: Vec<(KeyPath, Entry<'a>, Marks)>,
    attributes: Vec<(KeyPath, String, Slot)>,
    /// Why a binding could not describe it.
    failure: Option<Error>,
    pub(crate) adapter: Option<Arc<dyn Adapter>>,
}

#[expect(clippy::large_enum_variant, reason = "most entries are tensors")]
enum Entry<'a> {
    Tensor(TensorEntry<'a>),
    Value(ValueRef<'a>, Role),
}

struct TensorEntry<'a> {
    buffer: Buffer<'a>,
    shape: Dims,
    layout: Layout,
    /// This rank's other shards, which have the same dtype.
    further: Vec<(Buffer<'a>, Layout)>,
}

/// Whose a value is.
pub(crate) enum Role {
    Shared,
    PerRank,
    /// Per-rank, with the way to make a new rank's from a seed.
    Rng(Box<dyn Fn(u64) -> Result<Value> + Send + Sync>),
}

impl<'a> State<'a> {
    /// An empty state.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor of the global `shape`, of which `buffer` is this rank's part under `layout`.
    pub fn tensor(
        &mut self,
        path: impl Into<KeyPath>,
        buffer: impl Into<Buffer<'a>>,
        shape: impl AsRef<[usize]>,
        layout: impl Into<Layout>,
    ) -> &mut Self {
        let entry = TensorEntry {
            buffer: buffer.into(),
            shape: shape.as_ref().into(),
            layout: layout.into(),
            further: Vec::new(),
        };
        self.add(path.into(), Entry::Tensor(entry))
    }

    /// Adds each tensor of `flat` under `path`. `buffer` is this rank's share, padding included.
    pub fn flat(
        &mut self,
        path: impl Into<KeyPath>,
        buffer: impl Into<Buffer<'a>>,
        flat: &Flat,
    ) -> &mut Self {
        let (path, whole) = (path.into(), buffer.into());
        for (name, shape, layout) in flat.members() {
            // The members' layouts give each a part of the buffer that no other touches.
            let buffer =
                Buffer { strides: whole.strides.clone(), stream: whole.stream.clone(), ..whole };
            self.tensor(path.join(name), buffer, shape, layout);
        }
        self
    }

    /// Adds a value that is equal on all ranks that have it. If it is not, every copy is kept.
    pub fn value(&mut self, path: impl Into<KeyPath>, value: impl Into<ValueRef<'a>>) -> &mut Self {
        self.add(path.into(), Entry::Value(value.into(), Role::Shared))
    }

    /// Adds a value that is this rank's own. It loads only at the world size that saved it.
    pub fn per_rank_value(
        &mut self,
        path: impl Into<KeyPath>,
        value: impl Into<ValueRef<'a>>,
    ) -> &mut Self {
        self.add(path.into(), Entry::Value(value.into(), Role::PerRank))
    }

    /// Adds this rank's random number generator.
    ///
    /// A rank that was saved continues its stream, at any world size. A new rank gets
    /// `from_seed(seed)`, with a seed that follows from the saved state, the rank and the world size.
    /// Streams that were equal along an axis of the tensors' mesh stay equal along it.
    pub fn rng<T: Serialize + DeserializeOwned + Send + Sync + 'static>(
        &mut self,
        path: impl Into<KeyPath>,
        rng: &'a mut T,
        from_seed: impl Fn(u64) -> T + Send + Sync + 'static,
    ) -> &mut Self {
        let role = Role::Rng(Box::new(move |seed| from_seed(seed).get()));
        self.add(path.into(), Entry::Value(rng.into(), role))
    }

    /// Adds all of `inner` under `path`.
    pub fn nest(&mut self, path: impl Into<KeyPath>, inner: State<'a>) -> &mut Self {
        let path = path.into();
        self.entries.extend(
            inner.entries.into_iter().map(|(rest, entry, marks)| (path.join(rest), entry, marks)),
        );
        self
    }

    fn add(&mut self, path: KeyPath, entry: Entry<'a>) -> &mut Self {
        self.entries.push((path, entry, Marks::default()));
        self
    }

    /// The paths of its leaves.
    pub(crate) fn paths(&self) -> impl Iterator<Item = &KeyPath> {
        self.entries.iter().map(|entry| &entry.0)
    }

    /// For each leaf, the owner of its memory if it is deferred.
    pub(crate) fn owners(&self) -> Vec<Option<&dyn Owner>> {
        let owner = |entry: &(KeyPath, Entry<'a>, Marks)| match &entry.1 {
            Entry::Tensor(tensor) => tensor.buffer.owner.filter(|_| tensor.further.is_empty()),
            Entry::Value(..) => None,
        };
        self.entries.iter().map(owner).collect()
    }

    /// The mesh that a save of it would record.
    pub(crate) fn mesh(&self, world_size: usize) -> Mesh {
        let of_tensors = self.entries.iter().filter_map(|(_, entry, _)| match entry {
            Entry::Tensor(tensor) => tensor.layout.mesh(),
            Entry::Value(..) => None,
        });
        let meshes =
            self.entries.iter().filter_map(|entry| entry.2.mesh.as_ref()).chain(of_tensors);
        let mesh = Mesh::main(meshes, world_size);
        if mesh.check_in_world(world_size).is_ok() { mesh } else { Mesh::line(world_size) }
    }

    fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        Ok(check_tree(self.paths())?)
    }
}

impl<'a> TensorEntry<'a> {
    /// Each of its buffers, with the layout of what is in it.
    fn buffers(&self) -> impl Iterator<Item = (&Buffer<'a>, &Layout)> {
        let further = self.further.iter().map(|(buffer, layout)| (buffer, layout));
        std::iter::once((&self.buffer, &self.layout)).chain(further)
    }

    /// Checks each buffer, and gives it with its boxes and whether each element has its own place.
    fn placed(
        &self,
        rank: usize,
        world_size: usize,
    ) -> impl Iterator<Item = Result<(&Buffer<'a>, Shard, bool)>> {
        self.buffers().map(move |(buffer, layout)| {
            ensure!(buffer.dtype == self.buffer.dtype, "its shards differ in their dtype");
            layout.mesh().map(|mesh| mesh.check_in_world(world_size)).transpose()?;
            let (shard, is_distinct) = buffer.place(&self.shape, layout, rank)?;
            Ok((buffer, shard, is_distinct))
        })
    }
}

impl std::fmt::Debug for State<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.entries.iter().map(|entry| entry.0.name())).finish()
    }
}
