//! Settings for the calls.

use std::sync::Arc;
use std::time::Duration;

use shardkeep_store::{AnyStore, LocalStore, Store};

use crate::Result;
use crate::engine::Nccl;
use crate::error::ensure;
use crate::tree::Placer;

/// Whether chunks are compressed. Compression is lossless.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum Compression {
    /// While the store is the bottleneck and the cores have time to spare.
    #[default]
    Auto,
    /// Never.
    None,
    /// Wherever it gains.
    Zstd,
}

/// Told the bytes done and the bytes to do, on this rank.
type Progress = Arc<dyn Fn(u64, u64) + Send + Sync>;

/// Settings, with each call as a method. A call ignores the settings that do not concern it,
/// but a save refuses `only`, `subtree` and `rename`, because it writes all of its state.
///
/// ```no_run
/// # let (comm, mut state) = (shardkeep::Communicator::solo(), shardkeep::State::new());
/// shardkeep::Options::new().subtree("model").cast(true).load(&comm, &mut state, "runs/gpt2")?;
/// # Ok::<(), shardkeep::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Options {
    pub(crate) timeout: Duration,
    pub(crate) memory: usize,
    pub(crate) threads: Option<usize>,
    pub(crate) compression: Compression,
    /// Unset, only what is loaded into a GPU is checked.
    pub(crate) verify: Option<bool>,
    pub(crate) shared: Shared,
    pub(crate) store: Arc<dyn Store>,
    pub(crate) progress: Option<Progress>,
    pub(crate) placer: Option<Arc<dyn Placer>>,
    /// Free text for the manifest of a save.
    pub(crate) metadata: Vec<(String, String)>,
    /// The caller shows notes and failures itself, so none need be printed.
    pub(crate) is_quiet: bool,
}

/// The settings that all ranks must give alike.
#[derive(Debug, Clone, Default)]
pub(crate) struct Shared {
    pub(crate) step: Option<u64>,
    pub(crate) compare_fully: bool,
    pub(crate) lenient: bool,
    pub(crate) cast: bool,
    pub(crate) choice: Choice,
    pub(crate) nccl: Nccl,
    /// Only rank 0 touches the store.
    pub(crate) through_first: bool,
}

impl Shared {
    /// Each as `name=value`, under the name that users know.
    pub(crate) fn listed(&self) -> Vec<String> {
        let Self { step, compare_fully, lenient, cast, choice, nccl, through_first } = self;
        let Choice { subtree, rename, only } = choice;
        vec![
            format!("step={step:?}"),
            format!("compare_replicas_fully={compare_fully}"),
            format!("strict={}", !lenient),
            format!("cast={cast}"),
            format!("subtree={subtree:?}"),
            format!("rename={rename:?}"),
            format!("only={only:?}"),
            format!("nccl={nccl:?}"),
            format!("shared_folder={}", !through_first),
        ]
    }
}

/// Which of a source's leaves are loaded, and under which names.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Choice {
    pub(crate) subtree: Option<String>,
    pub(crate) rename: Vec<(String, String)>,
    pub(crate) only: Vec<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(600),
            memory: 256 << 20,
            threads: None,
            compression: Compression::Auto,
            verify: None,
            shared: Shared::default(),
            store: Arc::new(AnyStore::default()),
            progress: None,
            placer: None,
            metadata: Vec::new(),
            is_quiet: false,
        }
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long a rank may be silent before the others fail. The default is 10 minutes.
    ///
    /// A rank that makes progress is not silent, so a call may take much longer than this.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The memory that a rank may use beside the state. The default is 256 MiB, and the least 32.
    pub fn memory(self, bytes: usize) -> Self {
        Self { memory: bytes, ..self }
    }

    /// The cores that a rank keeps busy. By default, ranks share the cores that they may run on.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Whether large transfers bypass the page cache, where that is possible. They do by default.
    pub fn direct_io(self, direct_io: bool) -> Self {
        Self { store: Arc::new(AnyStore::with_local(LocalStore { direct_io })), ..self }
    }

    /// Whether all ranks see the checkpoint's folder, as they must by default.
    ///
    /// Otherwise only rank 0 touches it, and the others stream their shards to it and from it,
    /// within the memory budget. The checkpoint is the same either way.
    pub fn shared_folder(mut self, is_shared: bool) -> Self {
        self.shared.through_first = !is_shared;
        self
    }

    /// Checks everything a second time, against faults in this host's memory or in the store.
    ///
    /// A save reads its files back before it commits, and a load hashes the tensors where they lie.
    /// By default, only tensors that are loaded into a GPU are read back and checked.
    pub fn verify(self, verify: bool) -> Self {
        Self { verify: Some(verify), ..self }
    }

    /// Saving: whether to compress.
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression, ..self }
    }

    /// Saving: the step to record. The default is the state's value named `step`, if it has one.
    pub fn step(mut self, step: u64) -> Self {
        self.shared.step = Some(step);
        self
    }

    /// Saving: compares every byte of large declared replicas. By default they are sampled.
    pub fn compare_replicas_fully(mut self, fully: bool) -> Self {
        self.shared.compare_fully = fully;
        self
    }

    /// Loading: whether a name on one side only is an error, as it is by default.
    ///
    /// Otherwise such leaves are left alone and listed in the report, and so is per-rank state from
    /// another world size. A wrong shape or dtype is always an error.
    pub fn strict(mut self, strict: bool) -> Self {
        self.shared.lenient = !strict;
        self
    }

    /// Loading: converts between floating-point types, rounding to the nearest.
    pub fn cast(mut self, cast: bool) -> Self {
        self.shared.cast = cast;
        self
    }

    /// Loading: ignores, on both sides, names that are not `prefix` or below it. It can be repeated.
    pub fn only(mut self, prefix: &str) -> Self {
        self.shared.choice.only.push(prefix.to_owned());
        self
    }

    /// Loading: takes the part of the source below `prefix` for all of it, so that with `model`,
    /// the saved `model.weight` fills `weight`. It applies before [`only`](Self::only).
    pub fn subtree(mut self, prefix: &str) -> Self {
        self.shared.choice.subtree = Some(prefix.to_owned());
        self
    }

    /// Loading: takes the saved name `from`, and the names below it, for `to`. It can be repeated,
    /// and the longest match wins. It applies after [`subtree`](Self::subtree), and before `only`.
    pub fn rename(mut self, from: &str, to: &str) -> Self {
        self.shared.choice.rename.push((from.to_owned(), to.to_owned()));
        self
    }

    pub(crate) fn check(&self) -> Result<()> {
        ensure!(
            self.memory >= 32 << 20,
            "a memory budget of {} bytes is below the least, 32 MiB",
            self.memory
        );
        ensure!(self.threads != Some(0), "the number of threads must be at least 1");
        ensure!(!self.timeout.is_zero(), "the timeout must be more than 0");
        Ok(())
    }
}

#[doc(hidden)]
impl Options {
    pub fn with_store(self, store: Arc<dyn Store>) -> Self {
        Self { store, ..self }
    }

    pub fn with_progress(self, progress: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(progress)), ..self }
    }

    pub fn using_nccl(mut self, nccl: Nccl) -> Self {
        self.shared.nccl = nccl;
        self
    }

    pub fn with_placer(self, placer: Arc<dyn Placer>) -> Self {
        Self { placer: Some(placer), ..self }
    }

    pub fn with_metadata(mut self, key: String, text: String) -> Self {
        self.metadata.push((key, text));
        self
    }

    pub fn quiet(self) -> Self {
        Self { is_quiet: true, ..self }
    }

    pub fn store(&self) -> &Arc<dyn Store> {
        &self.store
    }
}

impl std::fmt::Debug for Options {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Options")
            .field("timeout", &self.timeout)
            .field("memory", &self.memory)
            .field("threads", &self.threads)
            .field("compression", &self.compression)
            .field("verify", &self.verify)
            .field("shared", &self.shared)
            .finish_non_exhaustive()
    }
}
