//! The examples run on MPI ranks, and save what the manual says.

use shardkeep_tests::process::{finish, mpirun};

#[test]
fn the_rust_examples_run() {
    let folder = shardkeep_tests::scratch();
    finish(mpirun(2, env!("CARGO_BIN_EXE_manual")).current_dir(&folder)).expect(0);
    let read = |path| shardkeep::read(folder.path().join(path)).unwrap();
    assert_eq!(read("runs/demo").tensor("adam.v").unwrap().shape(), [1000, 64]);
    assert_eq!(read("deferred").tensor("adam.m").unwrap().as_slice(), Ok(&[1f32][..]));
    let kept = shardkeep::ls(folder.path().join("runs/gpt2")).unwrap();
    assert_eq!(Vec::from_iter(kept.iter().map(|it| it.step)), [500, 1500, 2000]);
}
