//! Where a rank runs.

/// Identifies this host.
pub(crate) fn host_id() -> u64 {
    shardkeep_format::checksum(rustix::system::uname().nodename().to_bytes()) as u64
}

/// Identifies this host, and the cores that this thread may run on.
pub(crate) fn cpu_set_id() -> u64 {
    let mut bytes = host_id().to_le_bytes().to_vec();
    #[cfg(target_os = "linux")]
    if let Ok(cores) = rustix::thread::sched_getaffinity(None) {
        bytes.extend((0..rustix::thread::CpuSet::MAX_CPU).map(|core| u8::from(cores.is_set(core))));
    }
    shardkeep_format::checksum(&bytes) as u64
}
