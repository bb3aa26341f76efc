//! What one rank holds of a state, as its code describes it.

use serde::Serialize;
use serde::de::DeserializeOwned;
use shardkeep_core::{Buffer, Entry, Hints, Scope, ValueAccess};
use shardkeep_format::{KeyPath, to_value};
use shardkeep_layout::{Flat, Layout};

/// One rank's part of a tree of tensors and values. It borrows them, and is cheap to build.
///
/// A path is a string, or an array of [`Key`](crate::Key)s. Mistakes are reported by the call that
/// uses the state, so that every rank learns of them.
#[derive(Default)]
pub struct State<'a>(pub(crate) shardkeep_core::State<'a>);

/// A reference to any serde type converts to this. A mutable one can be loaded as well as saved.
pub struct ValueRef<'a>(ValueAccess<'a>);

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
        self.0.tensor(path.into(), buffer.into(), shape.as_ref(), layout.into());
        self
    }

    /// Adds each tensor of `flat` under `path`. `buffer` is this rank's share, padding included.
    pub fn flat(
        &mut self,
        path: impl Into<KeyPath>,
        buffer: impl Into<Buffer<'a>>,
        flat: &Flat,
    ) -> &mut Self {
        self.0.flat(&path.into(), buffer.into(), flat);
        self
    }

    /// Adds a value that is equal on all ranks that have it. If it is not, every copy is kept.
    pub fn value(&mut self, path: impl Into<KeyPath>, value: impl Into<ValueRef<'a>>) -> &mut Self {
        self.add(path.into(), value.into(), Scope::Shared)
    }

    /// Adds a value that is this rank's own. It loads only at the world size that saved it.
    pub fn per_rank_value(
        &mut self,
        path: impl Into<KeyPath>,
        value: impl Into<ValueRef<'a>>,
    ) -> &mut Self {
        self.add(path.into(), value.into(), Scope::PerRank)
    }

    /// Adds this rank's random number generator.
    ///
    /// A rank that was saved continues its sequence, at any world size. A new rank gets
    /// `from_seed(seed)`, with a seed that follows from the saved state, the rank and the world size.
    /// Generators that were equal along an axis of the tensors' mesh stay equal along it.
    pub fn rng<T: Serialize + DeserializeOwned + Send + Sync + 'static>(
        &mut self,
        path: impl Into<KeyPath>,
        rng: &'a mut T,
        from_seed: impl Fn(u64) -> T + Send + Sync + 'static,
    ) -> &mut Self {
        let scope = Scope::Generator(Box::new(move |seed| Ok(to_value(&from_seed(seed))?)));
        self.add(path.into(), rng.into(), scope)
    }

    /// Adds all of `inner` under `path`.
    pub fn nest(&mut self, path: impl Into<KeyPath>, inner: State<'a>) -> &mut Self {
        let path = path.into();
        self.0.entries.extend(
            inner.0.entries.into_iter().map(|(rest, entry, hints)| (path.join(rest), entry, hints)),
        );
        self
    }

    fn add(&mut self, path: KeyPath, value: ValueRef<'a>, scope: Scope) -> &mut Self {
        self.0.entries.push((path, Entry::Value(value.0, scope), Hints::default()));
        self
    }
}

impl<'a, T: Serialize + Sync> From<&'a T> for ValueRef<'a> {
    fn from(value: &'a T) -> Self {
        Self(ValueAccess::Shared(value))
    }
}

impl<'a, T: Serialize + DeserializeOwned + Send + Sync> From<&'a mut T> for ValueRef<'a> {
    fn from(value: &'a mut T) -> Self {
        Self(ValueAccess::Mutable(value))
    }
}

impl std::fmt::Debug for ValueRef<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ValueRef").finish_non_exhaustive()
    }
}

impl std::fmt::Debug for State<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.0.paths().map(KeyPath::name)).finish()
    }
}
