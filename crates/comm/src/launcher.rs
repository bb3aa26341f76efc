//! What the launcher says about the job.

/// The number of ranks that `mpirun`, `mpiexec` or `srun` started this process with, if any did.
pub fn launched_size() -> Option<usize> {
    // Slurm sets its other counts in batch scripts too, where a command is not one of the ranks.
    const VARIABLES: [&str; 4] =
        ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];
    VARIABLES.iter().find_map(|name| std::env::var(name).ok()?.parse().ok())
}
