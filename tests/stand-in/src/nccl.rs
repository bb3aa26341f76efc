//! The functions of libnccl, for communicators that do not block. Ranks meet in a folder.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_int};
use std::path::{Path, PathBuf};

use crate::machine::{Machine, Operation, current, enter, require};

const SYSTEM_ERROR: u32 = 2;
const INVALID_USAGE: u32 = 5;
const REMOTE_ERROR: u32 = 6;
const IN_PROGRESS: u32 = 7;

/// The folder's path.
#[repr(C)]
pub struct Id([u8; 128]);

#[repr(C)]
pub struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
}

pub struct Comm {
    folder: PathBuf,
    rank: usize,
    size: usize,
    gpu: usize,
    has_joined: bool,
    /// A group that is not in its stream yet, and whether it has been asked about.
    launching: Option<(usize, Vec<Transfer>, bool)>,
    /// The transfers so far, by sender and receiver, and by whether this rank sends.
    counts: HashMap<(usize, usize, bool), usize>,
}

pub struct Transfer {
    is_send: bool,
    address: usize,
    len: usize,
    /// The sender makes it, and the receiver removes it.
    file: PathBuf,
    is_written: bool,
}

thread_local! {
    /// The open group's transfers, each with its communicator and stream.
    static GROUP: RefCell<Option<Vec<(usize, usize, Transfer)>>> = const { RefCell::new(None) };
}

fn publish(path: &Path, bytes: &[u8]) {
    std::fs::write(path.with_extension("part"), bytes).unwrap();
    std::fs::rename(path.with_extension("part"), path).unwrap();
}

fn comm(machine: &mut Machine, handle: usize) -> &mut Comm {
    require!(machine.comms.contains_key(&handle), "{handle:#x} is not a communicator");
    machine.comms.get_mut(&handle).unwrap()
}

/// Returns whether the group is over.
pub fn progress(machine: &mut Machine, handle: usize, transfers: &mut Vec<Transfer>) -> bool {
    let Some(gpu) = machine.comms.get(&handle).map(|comm| comm.gpu) else { return true };
    if machine.get("nccl_stall") != 0 || machine.get("nccl_error") != 0 {
        return false;
    }
    transfers.retain_mut(|it| {
        let buffer = unsafe {
            std::slice::from_raw_parts_mut(machine.reach(gpu, it.address, it.len), it.len)
        };
        if it.is_send {
            if !std::mem::replace(&mut it.is_written, true) {
                publish(&it.file, buffer);
            }
            return it.file.exists();
        }
        let Ok(bytes) = std::fs::read(&it.file) else { return true };
        require!(
            bytes.len() == it.len,
            "a send of {} bytes meets a receive of {}",
            bytes.len(),
            it.len
        );
        buffer.copy_from_slice(&bytes);
        std::fs::remove_file(&it.file).unwrap();
        *machine.number("nccl_bytes") += it.len as i64;
        *machine.number("nccl_longest") = machine.get("nccl_longest").max(it.len as i64);
        false
    });
    transfers.is_empty()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclGetVersion(version: *mut c_int) -> u32 {
    enter("ncclGetVersion", SYSTEM_ERROR, |_| {
        unsafe { *version = 22203 };
        0
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclGetUniqueId(id: *mut Id) -> u32 {
    enter("ncclGetUniqueId", SYSTEM_ERROR, |machine| {
        // In the working folder, which a test's ranks share and which is removed after them.
        let name = format!("nccl-{}-{}", std::process::id(), machine.new_handle());
        std::fs::create_dir(&name).unwrap();
        unsafe {
            *id = Id(std::array::from_fn(|at| name.as_bytes().get(at).copied().unwrap_or(0)))
        };
        0
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommInitRankConfig(
    handle: *mut usize,
    size: c_int,
    id: Id,
    rank: c_int,
    config: &Config,
) -> u32 {
    enter("ncclCommInitRankConfig", SYSTEM_ERROR, |machine| {
        require!(
            config.size >= size_of::<Config>()
                && config.magic == 0xcafe_beef
                && config.version >= 21400,
            "the settings are not initialised"
        );
        // As in NCCL, the variable overrides the program's choice.
        let is_forced = std::env::var("NCCL_COMM_BLOCKING").is_ok_and(|it| it == "1");
        require!(
            config.blocking == 0 && !is_forced,
            "a blocking communicator cannot keep a deadline"
        );
        require!((0..size).contains(&rank), "there is no rank {rank} of {size}");
        let folder = PathBuf::from(CStr::from_bytes_until_nul(&id.0).unwrap().to_str().unwrap());
        let (rank, size, gpu) = (rank as usize, size as usize, current());
        publish(&folder.join(rank.to_string()), &[gpu as u8]);
        let new = machine.new_handle();
        machine.comms.insert(
            new,
            Comm {
                folder,
                rank,
                size,
                gpu,
                has_joined: false,
                launching: None,
                counts: HashMap::new(),
            },
        );
        unsafe { *handle = new };
        IN_PROGRESS
    })
}

fn status(machine: &mut Machine, handle: usize) -> u32 {
    let has_failed = machine.get("nccl_error") != 0;
    let comm = comm(machine, handle);
    if has_failed {
        return REMOTE_ERROR;
    }
    if !comm.has_joined {
        let gpus =
            (0..comm.size).map(|rank| std::fs::read(comm.folder.join(rank.to_string())).ok());
        let Some(gpus) = gpus.collect::<Option<std::collections::HashSet<_>>>() else {
            return IN_PROGRESS;
        };
        comm.has_joined = gpus.len() == comm.size;
        return if comm.has_joined { 0 } else { INVALID_USAGE };
    }
    let Some((key, transfers, was_asked)) = comm.launching.take() else { return 0 };
    if !was_asked {
        comm.launching = Some((key, transfers, true));
        return IN_PROGRESS;
    }
    let gpu = comm.gpu;
    let mut queued = machine.streams.values().filter(|it| it.gpu == gpu).flat_map(|it| &it.queue);
    let is_rival = |it: &Operation| matches!(it, Operation::Nccl(other, _) if *other != handle && machine.comms.contains_key(other));
    require!(
        !queued.any(is_rival),
        "two communicators run at once on GPU {gpu}, which can deadlock"
    );
    let stream = machine.streams.get_mut(&key).unwrap();
    stream.is_launching = false;
    stream.queue.push_back(Operation::Nccl(handle, transfers));
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommGetAsyncError(handle: usize, answer: &mut u32) -> u32 {
    enter("ncclCommGetAsyncError", SYSTEM_ERROR, |machine| {
        *answer = status(machine, handle);
        0
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommAbort(handle: usize) -> u32 {
    enter("ncclCommAbort", SYSTEM_ERROR, |machine| {
        if let Some((key, ..)) = comm(machine, handle).launching {
            machine.streams.get_mut(&key).unwrap().is_launching = false;
        }
        machine.comms.remove(&handle);
        0
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupStart() -> u32 {
    enter("ncclGroupStart", SYSTEM_ERROR, |_| {
        require!(GROUP.replace(Some(Vec::new())).is_none(), "a group was left open");
        0
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupEnd() -> u32 {
    let group = GROUP.take();
    enter("ncclGroupEnd", SYSTEM_ERROR, |machine| {
        require!(group.is_some(), "no group is open");
        for (handle, key, transfer) in group.unwrap() {
            comm(machine, handle)
                .launching
                .get_or_insert((key, Vec::new(), false))
                .1
                .push(transfer);
            machine.streams.get_mut(&key).unwrap().is_launching = true;
        }
        IN_PROGRESS
    })
}

macro_rules! transfers {
    ($($name:ident: $is_send:literal),+) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name(address: usize, len: usize, dtype: u32, peer: c_int, handle: usize, stream: usize) -> u32 {
            enter(stringify!($name), SYSTEM_ERROR, |machine| {
                require!(dtype <= 1, "only bytes are supported");
                add(machine, $is_send, (address, len), peer as usize, handle, stream);
                0
            })
        }
    )+};
}

transfers!(ncclSend: true, ncclRecv: false);

fn add(
    machine: &mut Machine,
    is_send: bool,
    (address, len): (usize, usize),
    peer: usize,
    handle: usize,
    stream: usize,
) {
    let (key, gpu) = (machine.stream(stream), machine.gpu_of(address));
    let comm = comm(machine, handle);
    require!(
        comm.has_joined && comm.launching.is_none(),
        "a communicator is used while it is in progress"
    );
    require!(
        comm.gpu == current() && gpu == Some(comm.gpu),
        "a buffer or a stream is not on the communicator's GPU"
    );
    require!(peer < comm.size, "there is no rank {peer}");
    let (from, to) = if is_send { (comm.rank, peer) } else { (peer, comm.rank) };
    let count = comm.counts.entry((from, to, is_send)).or_default();
    *count += 1;
    let file = comm.folder.join(format!("{from}-{to}-{count}"));
    GROUP.with_borrow_mut(|group| {
        require!(group.is_some(), "a transfer outside a group can deadlock");
        group.as_mut().unwrap().push((
            handle,
            key,
            Transfer { is_send, address, len, file, is_written: false },
        ));
    });
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetErrorString(code: u32) -> *const c_char {
    match code {
        INVALID_USAGE => c"invalid usage",
        REMOTE_ERROR => c"remote error",
        _ => c"system error",
    }
    .as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetLastError(_handle: usize) -> *const c_char {
    c"".as_ptr()
}
