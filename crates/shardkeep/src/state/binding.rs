//! What another language's binding adds to a state: raw memory, ready-made values, and targets
//! that depend on what was saved.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use shardkeep_format::{Attribute, Catalog, DType, Framework, Leaf, Reason, Value};

use super::value::{Access, Encoded, Readable, Writable};
use super::{Buffer, Entry, Owner, Role, State, TensorEntry, ValueRef};
use crate::engine::{Home, Memory};
use crate::{Error, KeyPath, Layout, Mesh, Result};

/// What a binding knows about a leaf, beside its content.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Marks {
    /// The library whose tensor it is.
    pub framework: Framework,
    /// A module's buffer, whose copies may differ and any of which may stand for all.
    pub is_buffer: bool,
    /// Nobody said that it is a replica, so copies of different shapes or dtypes are all kept.
    pub is_undeclared: bool,
    /// An empty container, which gives way if other ranks have items in theirs.
    pub is_empty: bool,
    /// For a generator, the job's whole mesh, which its tensors may show only parts of.
    pub mesh: Option<Mesh>,
    /// An earlier leaf that has the same memory and layout.
    pub tie: Option<KeyPath>,
    /// It is a copy that one rank of some job had, of the leaf that is its parent.
    pub copy: Option<RankCopy>,
}

/// Whose a copy was.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct RankCopy {
    pub rank: usize,
    pub world_size: usize,
    pub reason: Reason,
}

/// What a load can take.
#[derive(Clone, Copy)]
pub struct Offered<'a> {
    /// The source.
    pub catalog: &'a Catalog,
    /// Its chosen leaves, under their new names.
    pub leaves: &'a [Leaf],
    /// Its attributes, under the same names.
    pub attributes: &'a [Attribute],
    /// Positions in `leaves` for which no rank had a target. `None` at the first request.
    pub leftovers: Option<&'a [usize]>,
}

/// An adapter's targets.
pub struct Adapted {
    /// The state to fill.
    pub state: State<'static>,
    /// The paths of the leaves that are to be passed over.
    pub ignored: Vec<KeyPath>,
    /// Whether it would also take leaves for which no rank has a target, as a load hook does.
    pub takes_leftovers: bool,
}

/// Makes a state once the source is known, and takes part in the votes on filling it.
pub trait Adapter: Send + Sync {
    /// The targets for a source. If there are leftovers that some rank takes, all are asked again.
    fn state(&self, offered: Offered<'_>) -> Result<Adapted>;

    /// Called when the slots have their values, and no tensor has been written.
    fn check(&self) -> Result<()>;

    /// Called when the tensors are filled.
    fn commit(&self) -> Result<()>;
}

/// A value to save, or a place for a loaded one.
#[derive(Clone, Default)]
pub struct Slot {
    value: Arc<Mutex<Option<Value>>>,
    /// For a value to save, which may stand under many names, as an optimizer's settings do.
    encoded: Arc<OnceLock<Result<Encoded>>>,
}

impl Slot {
    /// The tag of the seed that a new rank's generator gets in place of a state.
    pub const SEED: &str = "seed";

    /// A slot that has `value`.
    pub fn of(value: Value) -> Self {
        Self { value: Arc::new(Mutex::new(Some(value))), encoded: Arc::default() }
    }

    /// Its value's bytes, and their digest, in which the order of a map's keys does not count.
    pub fn encode(&self) -> Result<Encoded> {
        let encode = |value: Value| Ok((value.encode()?, value.digest()));
        self.encoded.get_or_init(|| encode(self.get()?)).clone()
    }

    /// Empties it.
    pub fn take(&self) -> Option<Value> {
        self.value.lock().take()
    }
}

impl Readable for Slot {
    fn get(&self) -> Result<Value> {
        self.value.lock().clone().ok_or_else(|| Error::invalid("it has no value"))
    }
}

/// A slot is not the user's, so it takes its value early, for [`Adapter::check`] to see.
impl Writable for Slot {
    fn check(&self, value: &Value) -> Result<()> {
        *self.value.lock() = Some(value.clone());
        Ok(())
    }

    fn set(&mut self, _: &Value) -> Result<()> {
        Ok(())
    }
}

/// Whose a slot's value is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Scope {
    Shared,
    PerRank,
    Generator,
}

#[doc(hidden)]
impl<'a> Buffer<'a> {
    /// `len` bytes at `start`. With an `owner`, a background save defers its copy of them.
    ///
    /// # Safety
    /// The bytes must stay valid for `'a`, and for as long as any clone of `owner` lives. Nobody
    /// may write them during a call that has the buffer, nor read them during one that fills it.
    /// Buffers that are filled together must not share an element, unless they are marked as tied.
    pub unsafe fn raw<S: Send + Sync + 'static>(
        start: *mut u8,
        len: usize,
        dtype: DType,
        is_writable: bool,
        owner: Option<&'a Arc<S>>,
    ) -> Self {
        // SAFETY: the caller's promise, and other languages' booleans may hold any byte.
        let memory = unsafe { Memory::new(start, Home::Host, len, is_writable, false) };
        Self { memory, dtype, strides: None, owner: owner.map(|it| it as &dyn Owner), stream: None }
    }
}

#[doc(hidden)]
impl<'a> State<'a> {
    /// A state that fails every call, on all ranks.
    pub fn failed(error: Error) -> Self {
        Self { failure: Some(error), ..Self::new() }
    }

    /// A state to fill, whose leaves `adapter` gives.
    pub fn adaptive(adapter: Arc<dyn Adapter>) -> Self {
        Self { adapter: Some(adapter), ..Self::new() }
    }

    /// A tensor of which this rank has `first`, and perhaps further shards in buffers of their own.
    pub fn marked_tensor(
        &mut self,
        path: KeyPath,
        shape: &[usize],
        first: (Buffer<'a>, Layout),
        further: Vec<(Buffer<'a>, Layout)>,
        marks: Marks,
    ) {
        let entry = TensorEntry { buffer: first.0, shape: shape.into(), layout: first.1, further };
        self.entries.push((path, Entry::Tensor(entry), marks));
    }

    /// Records a fact about the place at `path`.
    pub fn attribute(&mut self, path: KeyPath, name: String, value: Slot) {
        self.attributes.push((path, name, value));
    }

    pub fn slot(&mut self, path: KeyPath, slot: Slot, scope: Scope, marks: Marks) {
        let seed = |seed: u64| Ok(Value::Tagged(Slot::SEED.into(), Value::Int(seed.into()).into()));
        let role = match scope {
            Scope::Shared => Role::Shared,
            Scope::PerRank => Role::PerRank,
            Scope::Generator => Role::Rng(Box::new(seed)),
        };
        self.entries.push((path, Entry::Value(ValueRef(Access::Slot(slot)), role), marks));
    }
}
