//! What the launcher says about the job.

use std::fmt;

/// This process is, or may be, one of several that a launcher started.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Launch {
    /// That many ranks, and more than one.
    Ranks(usize),
    /// The launcher gave only this process's rank, so only MPI knows the size.
    UnknownSize(usize),
}

/// The first of these that is set counts. Each says whether it is a size, and else it is a rank.
/// Slurm sets its other counts in batch scripts too, where a command is not one of the ranks.
const VARIABLES: [(&str, bool); 10] = [
    ("OMPI_COMM_WORLD_SIZE", true),
    ("PMI_SIZE", true),
    ("MV2_COMM_WORLD_SIZE", true),
    ("JSM_NAMESPACE_SIZE", true),
    // These launchers may run inside a step of Slurm's that has one task.
    ("PALS_RANKID", false),
    ("ALPS_APP_PE", false),
    ("SLURM_STEP_NUM_TASKS", true),
    ("PMIX_RANK", false),
    ("PMI_RANK", false),
    ("PMI_ID", false),
];

impl Launch {
    /// `None` if this process is alone, as far as `mpirun`, `srun` and their like have said.
    pub fn of_this_process() -> Option<Self> {
        let number = |name| std::env::var(name).ok()?.parse().ok();
        // Open MPI gives a rank to a process that starts it without a launcher, and to its children.
        let is_singleton = std::env::var("OMPI_MCA_ess").is_ok_and(|it| it == "singleton");
        match VARIABLES.iter().find_map(|&(name, is_size)| Some((number(name)?, is_size)))? {
            (size, true) => (size > 1).then_some(Self::Ranks(size)),
            (rank, false) => (rank > 0 || !is_singleton).then_some(Self::UnknownSize(rank)),
        }
    }

    /// Whether there are other ranks for certain.
    pub fn has_others(self) -> bool {
        self != Self::UnknownSize(0)
    }
}

/// The ranks, as in "the launcher started 4 ranks".
impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ranks(size) => write!(f, "{size} ranks"),
            Self::UnknownSize(0) => f.write_str("an unknown number of ranks"),
            Self::UnknownSize(_) => f.write_str("several ranks"),
        }
    }
}
