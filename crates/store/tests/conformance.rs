//! What every store must do.

use std::io::ErrorKind;
use std::path::Path;

use shardkeep_store::{AlignedBuffer, LocalStore, Store};

fn put(store: &dyn Store, path: &Path, bytes: &[u8]) {
    let file = store.create(path, bytes.len() as u64).unwrap();
    file.write_at(0, bytes).unwrap();
    file.finish(bytes.len() as u64).unwrap();
}

fn creating_is_exclusive(store: &dyn Store, root: &Path) {
    put(store, &root.join("a"), b"first");
    assert_eq!(store.create(&root.join("a"), 0).err().unwrap().kind(), ErrorKind::AlreadyExists);
    assert_eq!(store.read(&root.join("a"), 100).unwrap(), b"first");
    assert_eq!(store.read(&root.join("a"), 2).unwrap(), b"fi");
}

fn missing_files_are_not_found(store: &dyn Store, root: &Path) {
    let path = root.join("missing");
    let errors = [
        store.open(&path).err(),
        store.reopen(&path).err(),
        store.list(&path).err(),
        store.remove(&path).err(),
        store.rename(&path, &root.join("other")).err(),
        store.create(&path.join("inner"), 0).err(),
    ];
    assert_eq!(errors.map(|error| error.unwrap().kind()), [ErrorKind::NotFound; 6]);
}

fn renaming_replaces_and_open_readers_keep_the_old_file(store: &dyn Store, root: &Path) {
    put(store, &root.join("old"), b"old");
    put(store, &root.join("new"), b"newer");
    let reader = store.open(&root.join("old")).unwrap();
    store.rename(&root.join("new"), &root.join("old")).unwrap();
    assert_eq!(store.list(root).unwrap(), ["old"]);
    assert_eq!(store.read(&root.join("old"), 100).unwrap(), b"newer");
    assert_eq!(reader.read_span(0, 3, &mut AlignedBuffer::default()).unwrap(), b"old");
}

fn folders_nest_and_go_only_when_empty(store: &dyn Store, root: &Path) {
    let folder = root.join("run[1]/é t");
    assert!(store.make_folder(&folder).unwrap());
    assert!(!store.make_folder(&folder).unwrap());
    put(store, &folder.join("a"), b"");
    store.sync_folder(&folder).unwrap();
    assert_eq!(store.list(&folder.join("a")).unwrap_err().kind(), ErrorKind::NotADirectory);
    assert!(store.remove_folder(&folder).is_err());
    store.remove(&folder.join("a")).unwrap();
    store.remove_folder(&folder).unwrap();
    assert!(store.list(&root.join("run[1]")).unwrap().is_empty());
}

fn parallel_writes_and_unaligned_reads_agree(store: &dyn Store, root: &Path) {
    const PIECE: usize = 1 << 20;
    let size = 9 * PIECE + 77;
    let mut content = AlignedBuffer::default();
    let content = content.first(size).unwrap();
    content.iter_mut().enumerate().for_each(|(at, byte)| *byte = (at % 251) as u8);
    let file = store.create(&root.join("big"), 2 * size as u64).unwrap();
    std::thread::scope(|scope| {
        for (at, piece) in content.chunks(PIECE).enumerate().rev() {
            let file = &file;
            scope.spawn(move || file.write_at((at * PIECE) as u64, piece).unwrap());
        }
    });
    file.finish(size as u64).unwrap();

    let (file, mut buffer) = (store.open(&root.join("big")).unwrap(), AlignedBuffer::default());
    assert_eq!(file.size(), size as u64);
    for (offset, len) in [(0, size), (4097, 3 * PIECE), (size - PIECE, PIECE), (5, 9), (size, 0)] {
        let span = file.read_span(offset as u64, len, &mut buffer).unwrap();
        assert!(span == &content[offset..offset + len], "{len} bytes at {offset}");
    }
    let past_the_end = file.read_span(PIECE as u64, size, &mut buffer).unwrap_err();
    assert_eq!(past_the_end.kind(), ErrorKind::UnexpectedEof);
}

macro_rules! conformance {
    ($($name:ident: $store:expr, $parent:expr;)+) => {$(
        mod $name {
            use super::*;

            conformance!(@cases $store, $parent,
                creating_is_exclusive
                missing_files_are_not_found
                renaming_replaces_and_open_readers_keep_the_old_file
                folders_nest_and_go_only_when_empty
                parallel_writes_and_unaligned_reads_agree
            );
        }
    )+};
    (@cases $store:expr, $parent:expr, $($case:ident)+) => {$(
        #[test]
        fn $case() {
            let (store, root) = ($store, tempfile::tempdir_in($parent).unwrap());
            store.make_folder(root.path()).unwrap();
            super::$case(&store, root.path());
        }
    )+};
}

conformance! {
    direct: LocalStore::default(), env!("CARGO_TARGET_TMPDIR");
    buffered: LocalStore { direct_io: false }, env!("CARGO_TARGET_TMPDIR");
    simulated: shardkeep_store::simulated::SimulatedStore::default(), env!("CARGO_TARGET_TMPDIR");
    tmpfs: LocalStore::default(), "/dev/shm";
}
