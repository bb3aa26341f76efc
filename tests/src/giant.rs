//! A job of thousands of ranks, simulated: Llama 3.1 405B with Adam, over pipeline, data and tensor
//! parallelism. The planner, the manifest and the reader are the real ones, and every element is zero.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, ErrorKind::NotFound, ErrorKind::Unsupported};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use shardkeep::{Buffer, Communicator, Layout, Mesh, Region, State};
use shardkeep_core::files_of;
use shardkeep_format::{
    Catalog, Chunk, ChunkIndex, ChunkKey, Commit, DataFile, Encoding, Manifest,
};
use shardkeep_store::{FileReader, FileWriter, Files, Medium, Store};

use crate::agreement::Agreement;

const STAGES: usize = 16;
const TP: usize = 8;
const LAYERS: usize = 126;
const WIDTH: usize = 16_384;
const HIDDEN: usize = 53_248;
const VOCABULARY: usize = 128_256;

/// About the size of AdamW's, which Python saves for each parameter, as it does a step count.
const SETTINGS: [(&str, f64); 10] = [("weight_decay", 0.1); 10];

/// One rank's tensors, each with its path, shape and layout.
type Tensors = Vec<([String; 2], Vec<usize>, Layout)>;

/// How the ranks of each pipeline stage share its tensors.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Sharding {
    /// As FSDP2 over tensor parallelism lays it out, with a mesh for each stage.
    Rules,
    /// The same shards, each given by its offset.
    Boxes,
    /// Each layer is flattened into one buffer, of which each rank has an equal range.
    Fsdp1,
}

pub struct Job {
    pub size: usize,
    sharding: Sharding,
    stages: Vec<Tensors>,
    seeds: Vec<[u64; 2]>,
}

impl Job {
    /// `size` is a multiple of 128.
    pub fn new(size: usize, sharding: Sharding) -> Self {
        let stage = |stage: usize| {
            let each = size / STAGES;
            let mesh = Mesh::new([("dp", each / TP), ("tp", TP)])
                .with_ranks(stage * each..(stage + 1) * each);
            let layers = (0..LAYERS).filter(|layer| layer * STAGES / LAYERS == stage);
            let mut weights = Vec::from_iter(layers.flat_map(|layer| {
                [
                    ("attention.wq", vec![WIDTH, WIDTH], Some(0)),
                    ("attention.wk", vec![1024, WIDTH], Some(0)),
                    ("attention.wv", vec![1024, WIDTH], Some(0)),
                    ("attention.wo", vec![WIDTH, WIDTH], Some(1)),
                    ("feed_forward.w1", vec![HIDDEN, WIDTH], Some(0)),
                    ("feed_forward.w2", vec![WIDTH, HIDDEN], Some(1)),
                    ("feed_forward.w3", vec![HIDDEN, WIDTH], Some(0)),
                    ("attention_norm", vec![WIDTH], None),
                    ("ffn_norm", vec![WIDTH], None),
                ]
                .map(|(name, shape, dim)| (format!("layers.{layer}.{name}"), shape, dim))
            }));
            let ends = [(0, "tok_embeddings"), (STAGES - 1, "output")]
                .into_iter()
                .filter(|it| it.0 == stage);
            weights
                .extend(ends.map(|(_, name)| (name.to_owned(), vec![VOCABULARY, WIDTH], Some(0))));
            weights.extend((stage == STAGES - 1).then(|| ("norm".to_owned(), vec![WIDTH], None)));
            let tensors = weights.into_iter().flat_map(|(name, shape, dim)| {
                let layout = dim
                    .into_iter()
                    .fold(Layout::on(&mesh), |it, dim| it.split("tp", dim))
                    .split("dp", 0);
                ["model", "exp_avg", "exp_avg_sq"]
                    .map(|kind| ([kind.to_owned(), name.clone()], shape.clone(), layout.clone()))
            });
            tensors.collect()
        };
        Self {
            size,
            sharding,
            stages: (0..STAGES).map(stage).collect(),
            seeds: (0..size as u64).map(|it| [it, 0]).collect(),
        }
    }

    fn tensors(&self, rank: usize) -> &Tensors {
        &self.stages[rank * STAGES / self.size]
    }

    /// The layout of each of the rank's tensors.
    fn layouts(&self, rank: usize) -> Vec<Layout> {
        let (tensors, each) = (self.tensors(rank), self.size / STAGES);
        let len = |it: &(_, Vec<usize>, _)| it.1.iter().product::<usize>();
        let is_same_layer = |a: &([String; 2], _, _), b: &([String; 2], _, _)| {
            a.0[1].split('.').take(2).eq(b.0[1].split('.').take(2))
        };
        let flattened = |layer: &[_]| {
            let weights = || layer.iter().step_by(3).map(len);
            let (share, mut start) = (weights().sum::<usize>().div_ceil(each), 0);
            let own = share * (rank % each)..share * (rank % each + 1);
            Vec::from_iter(weights().flat_map(|len| {
                let [first, last] =
                    [own.start, own.end].map(|it| it.saturating_sub(start).min(len));
                start += len;
                std::iter::repeat_n(Layout::flat_range(first..last), 3)
            }))
        };
        let listed = |(_, shape, layout): &(_, Vec<usize>, Layout)| {
            Layout::boxes(layout.shard(shape, rank).unwrap().regions().cloned())
        };
        match self.sharding {
            Sharding::Rules => tensors.iter().map(|it| it.2.clone()).collect(),
            Sharding::Boxes => tensors.iter().map(listed).collect(),
            Sharding::Fsdp1 => tensors.chunk_by(is_same_layer).flat_map(flattened).collect(),
        }
    }

    fn state(&self, rank: usize) -> State<'_> {
        let mut state = State::new();
        for ((path, shape, _), layout) in self.tensors(rank).iter().zip(self.layouts(rank)) {
            let dims = if self.sharding == Sharding::Fsdp1 { 1 } else { shape.len() };
            if path[0] == "model" {
                state.tensor(["steps", &path[1]], &[0f32], [], Layout::whole());
                state.value(["param_groups", &path[1]], &SETTINGS);
            }
            state.tensor(
                path.clone(),
                Buffer::from(&[0f32]).with_strides(vec![0; dims]),
                shape,
                layout,
            );
        }
        state.value("step", &1000u64).per_rank_value("rng", &self.seeds[rank]);
        state
    }

    pub fn agree<'a>(&'a self) -> Agreement<impl Fn(usize) -> shardkeep_core::State<'a>> {
        Agreement::simulate(self.size, |rank| self.state(rank).into()).unwrap()
    }

    fn boxes(&self, rank: usize) -> impl Iterator<Item = (&[String; 2], &[usize], Region)> {
        self.tensors(rank).iter().flat_map(move |(path, shape, layout)| {
            let region = layout.shard(shape, rank).unwrap().regions().next().cloned();
            region.map(|region| (path, &shape[..], region))
        })
    }
}

/// A checkpoint that exists only as it is read.
#[derive(Debug)]
pub struct Imaginary {
    catalog: Catalog,
    pub manifest: Vec<u8>,
    opened: Mutex<BTreeSet<usize>>,
}

/// The index of each file of `rank`, with its entry in the manifest.
fn indexes(
    catalog: &Catalog,
    rank: usize,
    zeros: &mut HashMap<usize, Encoding>,
) -> Vec<(Vec<u8>, DataFile)> {
    Vec::from_iter(files_of(catalog, rank, catalog.world_size).map(|plan| {
        let (name, mut end) = (format!("rank-{rank:05}.1-00000000.{}.data", plan.part), 0);
        let chunks = plan.into_tiles().map(|(array, tile)| {
            let len = tile.len() * catalog.arrays[array].dtype.size();
            let key = ChunkKey { array, start: tile.start_in(&catalog.arrays[array].shape) };
            let encoding = zeros.entry(len).or_insert_with(|| Encoding::raw(&vec![0; len])).clone();
            end += len as u64;
            Chunk { key, offset: end - len as u64, len, encoding }
        });
        ChunkIndex::encode(chunks.collect(), name, rank)
    }))
}

impl Imaginary {
    /// Also returns the time that rank 0 takes to plan its own files, read the list of all, and encode the manifest.
    pub fn save(catalog: Catalog) -> (Arc<Self>, Duration) {
        let zeros = &mut HashMap::new();
        let files =
            (0..catalog.world_size).flat_map(|rank| indexes(&catalog, rank, zeros)).map(|it| it.1);
        let message = postcard::to_stdvec(&Vec::from_iter(files)).unwrap();
        let started = Instant::now();
        let mut files: Vec<DataFile> = postcard::from_bytes(&message).unwrap();
        files.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        assert!(files_of(&catalog, 0, catalog.world_size).count() > 0);
        let manifest = Manifest { commit: Commit::default(), catalog: catalog.clone(), files }
            .encode()
            .unwrap();
        let time = started.elapsed();
        (Arc::new(Self { catalog, manifest, opened: Mutex::default() }), time)
    }

    /// Loads the weights of `rank` of another job. Returns the ranks whose files it opened, and the
    /// time that it took to read the manifest and to plan.
    pub fn load(self: &Arc<Self>, job: &Job, rank: usize) -> (BTreeSet<usize>, Duration) {
        let weights = job.boxes(rank).filter(|it| it.0[0] == "model");
        let mut targets = Vec::from_iter(
            weights.map(|(path, shape, region)| (path, shape, vec![1f32; region.len()], region)),
        );
        let mut state = State::new();
        for (path, shape, buffer, region) in &mut targets {
            state.tensor(path.clone(), buffer, *shape, Layout::boxes([region.clone()]));
        }
        let options = crate::below::options_on(self.clone()).strict(false);
        let report = options.load(&Communicator::solo(), &mut state, "imaginary").unwrap();
        assert!(targets.iter().all(|it| it.2.iter().all(|&element| element == 0.0)));
        let planning = report.phases.iter().filter(|it| ["open", "plan"].contains(&it.0));
        (std::mem::take(&mut self.opened.lock().unwrap()), planning.map(|it| it.1).sum())
    }
}

/// The ranks of `saver` that hold any of the weights of `rank` of `loader`, found by trying them all.
pub fn holders(saver: &Job, loader: &Job, rank: usize) -> BTreeSet<usize> {
    let wanted: HashMap<_, _> =
        loader.boxes(rank).filter(|it| it.0[0] == "model").map(|it| (it.0, it.2)).collect();
    let meets = |(path, _, region): (_, _, Region)| {
        wanted.get(path).is_some_and(|it| it.intersect(&region).is_some())
    };
    (0..saver.size).filter(|&other| saver.boxes(other).any(meets)).collect()
}

/// Zeros, and then some bytes.
struct File(u64, Vec<u8>);

impl FileReader for File {
    fn size(&self) -> u64 {
        self.0 + self.1.len() as u64
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        match offset.checked_sub(self.0) {
            Some(at) => bytes.copy_from_slice(&self.1[at as usize..][..bytes.len()]),
            None => bytes.fill(0),
        }
        Ok(())
    }

    fn is_cached(&self, _: u64, _: usize) -> bool {
        true
    }
}

macro_rules! unsupported {
    ($($name:ident($($parameter:ty),+) -> $result:ty;)+) => {$(
        fn $name(&self, $(_: $parameter),+) -> io::Result<$result> {
            Err(Unsupported.into())
        }
    )+};
}

impl Files for Imaginary {
    fn open(&self, path: &Path) -> io::Result<Box<dyn FileReader>> {
        let name = path.file_name().unwrap().to_str().unwrap();
        if name == "manifest.pb" {
            return Ok(Box::new(File(0, self.manifest.clone())));
        }
        let rank = name.get(5..10).and_then(|it| it.parse().ok()).ok_or(NotFound)?;
        self.opened.lock().unwrap().insert(rank);
        let mut files = indexes(&self.catalog, rank, &mut HashMap::new()).into_iter();
        let (index, entry) = files.find(|it| it.1.name == name).ok_or(NotFound)?;
        Ok(Box::new(File(entry.size - index.len() as u64, index)))
    }

    fn medium(&self, _: &Path) -> Medium {
        Medium::Memory
    }

    unsupported! {
        create(&Path, u64) -> Box<dyn FileWriter>;
    }
}

impl Store for Imaginary {
    fn list(&self, _: &Path) -> io::Result<Vec<String>> {
        Ok(vec!["manifest.pb".into()])
    }

    unsupported! {
        make_folder(&Path) -> bool;
        sync_folder(&Path) -> ();
        remove(&Path) -> ();
        remove_folder(&Path) -> ();
    }
}
