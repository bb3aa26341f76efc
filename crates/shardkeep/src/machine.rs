//! Where a rank runs.

/// Identifies this host.
pub(crate) fn host() -> u64 {
    shardkeep_format::checksum(rustix::system::uname().nodename().to_bytes()) as u64
}

/// Identifies this host, and the cores that this thread may run on.
pub(crate) fn place() -> u64 {
    let mut place = host().to_le_bytes().to_vec();
    #[cfg(target_os = "linux")]
    if let Ok(cores) = rustix::thread::sched_getaffinity(None) {
        place.extend((0..rustix::thread::CpuSet::MAX_CPU).map(|core| u8::from(cores.is_set(core))));
    }
    shardkeep_format::checksum(&place) as u64
}
