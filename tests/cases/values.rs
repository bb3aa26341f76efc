//! Plain values and the keys of the tree.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Debug;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use shardkeep::{Buffer, Communicator, DType, ErrorKind, Key, KeyPath, Layout, State};
use shardkeep_tests::{assert_says, on_ranks, scratch};

fn through_a_checkpoint<T: Serialize + DeserializeOwned + Sync>(value: &T) -> T {
    let folder = scratch();
    shardkeep::save(&Communicator::solo(), State::new().value("v", value), folder.path()).unwrap();
    shardkeep::read(folder.path()).unwrap().value("v").unwrap()
}

fn assert_returns<T: Serialize + DeserializeOwned + Sync + PartialEq + Debug>(value: T) {
    assert_eq!(through_a_checkpoint(&value), value);
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Schedule {
    Constant,
    Warmup(u32),
    Between(f32, f32),
    Cosine { floor: f64, restarts: Option<Option<u8>> },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Settings {
    name: String,
    schedules: Vec<Schedule>,
    groups: BTreeMap<(i8, bool), char>,
    nothing: (),
}

#[test]
fn any_serde_type_returns_as_it_was() {
    let cosine = |restarts| Schedule::Cosine { floor: 0.1, restarts };
    let schedules = vec![
        Schedule::Constant,
        Schedule::Warmup(9),
        Schedule::Between(1.0, 0.1),
        cosine(None),
        cosine(Some(None)),
        cosine(Some(Some(3))),
    ];
    assert_returns(Settings {
        name: "é\n".into(),
        schedules,
        groups: [((-1, true), 'x')].into(),
        nothing: (),
    });
    assert_returns((u128::MAX, i128::MIN, u64::MAX, Some(()), Vec::<u8>::new()));
    assert_returns(serde_json::json!({"a": [1, -2, 0.5, null, {"b": "c"}]}));
    assert_returns(Vec::from_iter(0..100_000u32));
}

#[test]
fn floats_keep_their_bits() {
    let (single, double) = through_a_checkpoint(&(
        [f32::from_bits(0x7fa0_0123), -0.0],
        f64::from_bits(0xfff0_0000_0000_0007),
    ));
    assert_eq!(
        (single.map(f32::to_bits), double.to_bits()),
        ([0x7fa0_0123, 1 << 31], 0xfff0_0000_0000_0007)
    );
}

#[test]
fn equal_hash_maps_are_replicas_whatever_their_order() {
    let folder = scratch();
    let map = |len: u32| HashMap::<_, _>::from_iter((0..len).map(|at| (at, at)));
    let reports = on_ranks(3, |comm| {
        shardkeep::save(
            comm,
            State::new().value("small", &map(50)).value("large", &map(9000)),
            folder.path(),
        )
    });
    assert_eq!(reports[0].notes, [""; 0]);
    assert_eq!(shardkeep::read(folder.path()).unwrap().value("large"), Ok(map(9000)));
}

#[test]
fn a_value_of_another_type_changes_nothing() {
    let (folder, comm) = (scratch(), Communicator::solo());
    shardkeep::save(
        &comm,
        State::new().value("a", &1).value("b", &300).tensor("t", &[1u8], [1], Layout::whole()),
        folder.path(),
    )
    .unwrap();
    let (mut a, mut b, mut t) = (0, 0u8, [0u8]);
    let outcome = shardkeep::load(
        &comm,
        State::new().value("a", &mut a).value("b", &mut b).tensor(
            "t",
            &mut t,
            [1],
            Layout::whole(),
        ),
        folder.path(),
    );
    assert_eq!((outcome.as_ref().unwrap_err().kind(), a, b, t), (ErrorKind::Mismatch, 0, 0, [0]));
    assert_says(outcome.unwrap_err(), &["b: the saved 300", "u8"]);
}

#[test]
fn keys_keep_their_types_and_names_decide_only_when_paths_do_not() {
    let (folder, comm) = (scratch(), Communicator::solo());
    let paths = [Key::Int(0), Key::from("0")].map(|key| KeyPath::from([Key::from("state"), key]));
    let mut inner = State::new();
    inner.value("weight", &3);
    let mut state = State::new();
    state.value(&paths[0], &1).value(&paths[1], &2).nest("model", inner);
    shardkeep::save(&comm, &state, folder.path()).unwrap();

    let [mut a, mut b, mut c] = [0; 3];
    let mut state = State::new();
    shardkeep::load(
        &comm,
        state.value(&paths[1], &mut b).value(&paths[0], &mut a).value("model.weight", &mut c),
        folder.path(),
    )
    .unwrap();
    assert_eq!([a, b, c], [1, 2, 3]);
    let error =
        shardkeep::load(&comm, State::new().value("state.0", &mut a), folder.path()).unwrap_err();
    assert_says(error, &["several leaves are named state.0"]);
    assert!(shardkeep::read(folder.path()).unwrap().paths().take(2).eq(&paths));
}

#[test]
fn a_rust_bool_never_gets_another_bit_pattern() {
    let (folder, comm) = (scratch(), Communicator::solo());
    let odd = Buffer::from(&[0u8, 1, 2]).with_dtype(DType::Bool);
    shardkeep::save(&comm, State::new().tensor("mask", odd, [3], Layout::whole()), folder.path())
        .unwrap();
    let mut mask = [true, false, false];
    shardkeep::load(
        &comm,
        State::new().tensor("mask", &mut mask, [3], Layout::whole()),
        folder.path(),
    )
    .unwrap();
    assert_eq!(bytemuck::cast_slice::<_, u8>(&mask), [0, 1, 1]);
}
