//! Random damage to stored files, and damage on the way in or out.

use std::fs;
use std::path::Path;

use fastrand::Rng;
use shardkeep::{Buffer, Communicator, Compression, DType, ErrorKind, Layout, Options, State};
use shardkeep_core::{Call, Checkpoint, Location, Settings, verify};
use shardkeep_tests::model::Shards;
use shardkeep_tests::simulated::{Fate, Operation, SimulatedStore};
use shardkeep_tests::trainee::{Trainee, on_store};
use shardkeep_tests::{assert_says, contents, on_ranks, random, scratch, shared_error};

#[test]
fn a_thousand_flips_and_truncations_are_all_noticed() {
    let (folder, rng, comm, options) =
        (scratch(), &mut Rng::with_seed(0), Communicator::solo(), Options::new());
    let files =
        Vec::from_iter(contents(&Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/version-1")));
    files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
    for turn in 0..1000 {
        let (name, whole) = &files[turn % files.len()];
        // Half of the harm falls near a file's end, where its index is.
        let at =
            if rng.bool() { rng.usize(..whole.len()) } else { whole.len() - rng.usize(1..200) };
        let mut bytes = whole.clone();
        match rng.u8(..4) {
            0 => bytes.truncate(at),
            _ => bytes[at] ^= 1 << rng.u8(..8),
        }
        fs::write(folder.path().join(name), bytes).unwrap();
        let error = shardkeep::read(folder.path()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Corrupt, "turn {turn}");
        assert_says(error, &[name]);
        let (comm, settings) =
            (shardkeep_core::Communicator::from(&comm), Settings::from(options.clone()));
        let call = &mut Call::open(&comm.channel, &settings, "a check").unwrap();
        let location = Location::new(&settings, folder.path()).unwrap();
        let verdict =
            Checkpoint::open(call, &location).and_then(|checkpoint| verify(call, &checkpoint));
        assert_says(format!("{verdict:?}"), &[name]);
        fs::write(folder.path().join(name), whole).unwrap();
    }
    shardkeep::read(folder.path()).unwrap();
}

#[test]
fn a_save_that_reads_back_wrong_is_not_committed() {
    let store = SimulatedStore::default();
    on_ranks(2, |comm| on_store(&store).save(comm, &Trainee::small(comm).at(1), "/a"));
    for (file, verifies) in [("rank-00001", true), ("manifest", false)] {
        let garbling = store.with_hook(move |operation, path| {
            match operation == Operation::Write && path.to_string_lossy().contains(file) {
                true => Fate::Garble,
                false => Fate::Fine,
            }
        });
        let error = shared_error(2, |comm| {
            on_store(&garbling).verify(verifies).save(comm, &Trainee::small(comm).at(2), "/a")
        });
        assert_eq!(error.kind(), ErrorKind::Storage);
        assert_says(error, &["reads back wrong", file]);
        assert_eq!(
            (on_store(&store).read("/a").unwrap().value("version"), store.files().len()),
            (Ok(1), 3)
        );
    }
}

#[test]
fn memory_that_changes_during_a_load_is_noticed() {
    let (options, comm, file) =
        (on_store(&SimulatedStore::default()), Communicator::solo(), tempfile::tempfile().unwrap());
    let mut state = State::new();
    options
        .save(
            &comm,
            state.tensor("a", &[1u8; 64], [64], Layout::whole()).tensor(
                "b",
                &[2u8; 64],
                [64],
                Layout::whole(),
            ),
            "/a",
        )
        .unwrap();
    file.set_len(64).unwrap();
    // SAFETY: the file is ours. Its two maps stand in for memory whose address lines are faulty.
    let [mut a, mut b] = [(); 2].map(|()| unsafe { memmap2::MmapMut::map_mut(&file) }.unwrap());
    for len in [64, 10] {
        let mut state = State::new();
        state.tensor("a", &mut a[..len], [64], Layout::flat_range(0..len)).tensor(
            "b",
            &mut b[..len],
            [64],
            Layout::flat_range(0..len),
        );
        assert_says(
            options.clone().verify(true).load(&comm, &mut state, "/a").unwrap_err(),
            &["changed in memory", "the checkpoint is whole"],
        );
    }
}

#[test]
fn verifying_passes_every_honest_layout_and_cast() {
    let folder = scratch();
    let options = Options::new().verify(true).compression(Compression::Zstd);
    on_ranks(3, |comm| {
        for seed in 4000..4040 {
            let rng = &mut Rng::with_seed(seed);
            let models = random::models(rng);
            options.save(
                comm,
                &Shards::filled(&models, &random::schemes(rng, &models, 3), comm.rank()).state(),
                folder.path(),
            )?;
            let mut shards =
                Shards::garbage(&models, &random::schemes(rng, &models, 3), comm.rank());
            options.load(comm, &mut shards.state(), folder.path())?;
            shards.assert_loaded();
        }
        options.save(
            comm,
            State::new().tensor("t", &[1.5f32], [1], Layout::whole()),
            folder.path(),
        )?;
        let mut bits = [0u16];
        let narrow = Buffer::from(&mut bits).with_dtype(DType::BF16);
        options.clone().cast(true).load(
            comm,
            State::new().tensor("t", narrow, [1], Layout::whole()),
            folder.path(),
        )?;
        assert_eq!(bits, [0x3fc0]);
        Ok(())
    });
}
