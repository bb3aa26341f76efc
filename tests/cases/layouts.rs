//! Layouts that real jobs use, with their expected content written out.

use shardkeep::{Buffer, Communicator, Compression, Flat, Layout, Mesh, Options, Region, State};
use shardkeep_tests::{data_file, everywhere, numbered, on_ranks, rows, scratch};

use crate::{load_numbered, save_numbered, shardkeep};

#[test]
fn flat_adam_survives_four_world_sizes() {
    let folder = scratch();
    for (turn, size) in [4, 3, 8, 1].into_iter().enumerate() {
        on_ranks(size, |comm| {
            let flat = Flat::new(&Mesh::new([("dp", size)]), "dp")
                .tensor("weight", [7, 3])
                .tensor("bias", [5]);
            let share = |base: f32| {
                flat.range(comm.rank())
                    .unwrap()
                    .map(|at| if at < 26 { base + at as f32 } else { 0.0 })
                    .collect::<Vec<_>>()
            };
            let expected = ([share(100.0), share(200.0), share(300.0)], 17u64);
            let (mut buffers, mut step) = if turn == 0 {
                expected.clone()
            } else {
                (expected.0.clone().map(|it| vec![-1.0; it.len()]), 0)
            };
            let mut state = State::new();
            for (name, buffer) in ["model", "m", "v"].into_iter().zip(&mut buffers) {
                state.flat(name, buffer, &flat);
            }
            state.value("step", &mut step);
            if turn > 0 {
                shardkeep::load(comm, &mut state, folder.path())?;
            }
            shardkeep::save(comm, &state, folder.path())?;
            assert_eq!((buffers, step), expected);
            Ok(())
        });
    }
    let tree = shardkeep::read(folder.path()).unwrap();
    assert_eq!(
        tree.tensor("m.bias").unwrap().as_slice::<f32>().unwrap(),
        [221.0, 222.0, 223.0, 224.0, 225.0]
    );
    assert_eq!((tree.tensor("v.weight").unwrap().shape(), tree.step()), (&[7, 3][..], Some(17)));
}

#[test]
fn alignment_gaps_in_a_flat_buffer_are_not_data() {
    let folder = scratch();
    let flat = |size| {
        Flat::new(&Mesh::new([("dp", size)]), "dp")
            .tensor("a", [3])
            .tensor("b", [2])
            .align(4)
            .pad_to_multiple(8)
    };
    on_ranks(2, |comm| {
        let share = [[1, 2, 3, 99], [4, 5, 99, 99]][comm.rank()];
        shardkeep::save(comm, State::new().flat("p", &share, &flat(2)), folder.path())
    });
    let mut buffer = [-1; 8];
    shardkeep::load(
        &Communicator::solo(),
        State::new().flat("p", &mut buffer, &flat(1)),
        folder.path(),
    )
    .unwrap();
    assert_eq!(buffer, [1, 2, 3, 0, 4, 5, 0, 0]);
}

#[test]
fn empty_shard_does_not_hide_its_neighbour() {
    let folder = scratch();
    for shape in [&[6][..], &[1], &[0, 4]] {
        save_numbered(&Options::new(), 4, shape, folder.path());
        for size in [3, 8] {
            on_ranks(size, |comm| load_numbered(&Options::new(), comm, shape, folder.path()));
        }
    }
}

#[test]
fn fused_halves_stay_whole_when_tensor_parallelism_goes() {
    let folder = scratch();
    let fused = |dp, tp| {
        Layout::on(&Mesh::new([("dp", dp), ("tp", tp)]))
            .split_sections("tp", 0, [8, 8])
            .split("dp", 0)
    };
    let four_rows_from = |row: i32| Vec::from_iter(row * 4..row * 4 + 16);
    on_ranks(4, |comm| {
        // Tensor rank 0 has gate rows 0..4 and up rows 8..12, and data rank 0 takes the gate's.
        let own = four_rows_from([0, 4, 8, 12][comm.rank()]);
        shardkeep::save(
            comm,
            State::new().tensor("gate_up", &own, [16, 4], fused(2, 2)),
            folder.path(),
        )?;
        let mut loaded = [0; 16];
        shardkeep::load(
            comm,
            State::new().tensor("gate_up", &mut loaded, [16, 4], fused(4, 1)),
            folder.path(),
        )?;
        assert_eq!(loaded[..], four_rows_from(4 * comm.rank() as i32));
        Ok(())
    });
    let sections = Layout::on(&Mesh::new([("tp", 2)])).split_sections("tp", 0, [8, 8]);
    let halves = on_ranks(2, |comm| {
        let mut loaded = vec![0; 32];
        shardkeep::load(
            comm,
            State::new().tensor("gate_up", &mut loaded, [16, 4], &sections),
            folder.path(),
        )?;
        Ok(loaded)
    });
    assert_eq!(halves, [[0, 8], [4, 12]].map(|rows| rows.map(four_rows_from).concat()));
}

#[test]
fn fsdp_over_tensor_parallelism_cuts_as_torch_does() {
    let layout = Layout::on(&Mesh::new([("dp", 2), ("tp", 2)])).split("tp", 0).split("dp", 0);
    let held = [0, 2, 1, 3]
        .map(|rank| layout.shard([9], rank).unwrap().regions().next().unwrap().to_string());
    assert_eq!(held, ["[0..3]", "[3..5]", "[5..7]", "[7..9]"]);
}

#[test]
fn vocabulary_padding_changes_and_is_never_stored() {
    let (folder, shape) = (scratch(), [50_257, 4]);
    let path = folder.path().join("saved");
    on_ranks(4, |comm| {
        let own = Vec::from_iter((0..50_688).map(|at| (comm.rank() * 50_688 + at) as i32 + 1));
        shardkeep::save(
            comm,
            State::new().tensor("wte", &own, shape, rows(comm).pad(0, 50_688)),
            &path,
        )
    });
    let loaded = on_ranks(3, |comm| {
        let mut own = vec![-1; 50_304 / 3 * 4];
        shardkeep::load(
            comm,
            State::new().tensor("wte", &mut own, shape, rows(comm).pad(0, 50_304)),
            &path,
        )?;
        Ok(own)
    });
    assert!(loaded.concat().into_iter().eq((1..=50_257 * 4).chain([0; 47 * 4])));
    shardkeep(folder.path(), "export saved out.safetensors").expect(0);
    let bytes = std::fs::read(folder.path().join("out.safetensors")).unwrap();
    assert_eq!(
        safetensors::SafeTensors::deserialize(&bytes).unwrap().tensor("wte").unwrap().shape(),
        shape
    );
}

#[test]
fn pipeline_stages_name_only_their_own_tensors() {
    let (folder, mesh) = (scratch(), Mesh::new([("pp", 2), ("tp", 2)]));
    on_ranks(4, |comm| {
        let stage = comm.rank() / 2;
        let (layout, own) =
            (Layout::on(&mesh).only("pp", stage).split("tp", 0), [comm.rank() as u8]);
        shardkeep::save(
            comm,
            State::new().tensor(format!("layer{stage}"), &own, [2], layout),
            folder.path(),
        )
    });
    let tree = shardkeep::read(folder.path()).unwrap();
    assert_eq!(
        ["layer0", "layer1"].map(|name| tree.tensor(name).unwrap().bytes()),
        [[0, 1], [2, 3]]
    );
}

#[test]
fn strided_buffers_are_read_and_written_in_place() {
    let (folder, comm) = (scratch(), Communicator::solo());
    let column_major = [1, 4, 2, 5, 3, 6];
    let buffer = Buffer::from(&column_major).with_strides([1, 2]);
    shardkeep::save(
        &comm,
        State::new().tensor("t", buffer, [2, 3], Layout::whole()),
        folder.path(),
    )
    .unwrap();

    let mut sparse = [0; 12];
    let buffer = Buffer::from(&mut sparse).with_strides([7, 2]);
    shardkeep::load(
        &comm,
        State::new().tensor("t", buffer, [2, 3], Layout::whole()),
        folder.path(),
    )
    .unwrap();
    assert_eq!(sparse, [1, 0, 2, 0, 3, 0, 0, 4, 0, 5, 0, 6]);

    let (mut with_halo, inner) =
        ([9; 12], Layout::placed_boxes([3, 4], [(Region::new([0, 1], [2, 2]), [1, 1])]));
    shardkeep::load(&comm, State::new().tensor("t", &mut with_halo, [2, 3], inner), folder.path())
        .unwrap();
    assert_eq!(with_halo, [9, 9, 9, 9, 9, 2, 3, 9, 9, 5, 6, 9]);
}

#[test]
fn replicas_are_stored_once_and_evenly() {
    let (folder, shape) = (scratch(), [4096, 1024]);
    let reports = on_ranks(4, |comm| {
        let (options, all) =
            (Options::new().compression(Compression::None), numbered(&everywhere(comm), &shape, 0));
        options.save(
            comm,
            State::new().tensor("weight", &all, shape, everywhere(comm)),
            folder.path(),
        )
    });
    assert_eq!(reports[0].raw_bytes, 16 << 20);
    let mebibytes =
        [0, 1, 2, 3].map(|rank| data_file(folder.path(), rank).metadata().unwrap().len() >> 20);
    assert_eq!(mebibytes, [4; 4]);
    on_ranks(3, |comm| load_numbered(&Options::new(), comm, &shape, folder.path()));
}

#[test]
fn the_manifest_grows_with_tensors_plus_ranks() {
    let folder = scratch();
    let manifest_bytes = |size: usize| {
        on_ranks(size, |comm| {
            let (own, mut state) = (vec![0u8; 64 / size], State::new());
            for number in 0..500 {
                state.tensor(format!("t{number}"), &own, [64], rows(comm));
            }
            shardkeep::save(comm, &state, folder.path())
        });
        folder.path().join("manifest.pb").metadata().unwrap().len()
    };
    assert!(manifest_bytes(32) < manifest_bytes(2) + 30 * 100);
}
