//! Finding and reading all ranks' files of a DeepSpeed checkpoint.

use std::collections::BTreeMap;
use std::path::Path;

use shardkeep_core::{Error, ErrorExt, Result};

use crate::files::unsupported;
use crate::foreign::{Builder, Tensor};
use crate::names::{ZERO_MODEL_SUFFIX, ZERO_SHARD_SUFFIX};
use crate::torch;
use crate::tree::Tree;

pub(super) type State = Tree<Tensor>;

pub(super) struct Files {
    /// Each rank's `optimizer_state_dict`.
    pub(super) shards: Vec<State>,
    /// The model states: a single one, or at stage 3 one for each rank.
    pub(super) models: Vec<State>,
    pub(super) is_stage_3: bool,
}

/// The data-parallel rank in a file's name.
fn rank_of(name: &str) -> Option<usize> {
    name.split_once("zero_pp_rank_")?.1.split('_').next()?.parse().ok()
}

pub(super) fn read(builder: &mut Builder, folder: &Path, names: &[String]) -> Result<Files> {
    let is_split = |name: &&String| {
        let has_experts = name.contains("expp_rank_") || name.contains("_expert_");
        name.ends_with("_states.pt") && (!name.contains("mp_rank_00_") || has_experts)
    };
    if let Some(name) = names.iter().filter(is_split).min() {
        let what = "tensor, pipeline or expert parallelism, whose layout DeepSpeed does not record";
        return Err(unsupported(folder, format!("{name:?} shows {what}")));
    }
    let shards = names.iter().filter(|it| it.ends_with(ZERO_SHARD_SUFFIX));
    let shards: BTreeMap<_, _> = shards.filter_map(|it| Some((rank_of(it)?, it))).collect();
    let Some((&first, example)) = shards.first_key_value() else {
        let advice =
            format!("if it was saved without ZeRO, name its file mp_rank_00{ZERO_MODEL_SUFFIX}");
        let what = format!("the ranks' *{ZERO_SHARD_SUFFIX} files are missing");
        return Err(Error::damaged(folder, what).and(advice));
    };
    let mut open = |name: String| {
        let (file, whole) = builder.open(&folder.join(name))?;
        torch::read(builder, &*file, whole, "")
    };
    let malformed =
        || Error::damaged(folder, "its files are not those that DeepSpeed's ZeRO writes");
    let mut shard = |rank: usize| {
        let state =
            open(example.replacen(&format!("pp_rank_{first}_"), &format!("pp_rank_{rank}_"), 1))?;
        state.get("optimizer_state_dict").cloned().ok_or_else(malformed)
    };
    let lowest = shard(0)?;
    let counts = lowest.get("partition_count");
    let counts = counts.and_then(|it| it.dims().or(it.count().map(|count| [count][..].into())));
    let size =
        *counts.as_ref().and_then(|it| it.first()).filter(|&&it| it > 0).ok_or_else(malformed)?;
    if counts.iter().flatten().any(|&it| it != size) || shards.len() > size {
        let why =
            format!("its {} ranks' files are not one partition over {size} ranks", shards.len());
        return Err(unsupported(folder, why));
    }
    let is_stage_3 = lowest.get("fp32_flat_groups").is_some();
    let shards = std::iter::once(Ok(lowest)).chain((1..size).map(shard)).collect::<Result<_>>()?;
    let models = match is_stage_3 {
        true => (0..size)
            .map(|rank| open(format!("zero_pp_rank_{rank}_mp_rank_00{ZERO_MODEL_SUFFIX}")))
            .collect::<Result<_>>()?,
        false => vec![open(format!("mp_rank_00{ZERO_MODEL_SUFFIX}"))?],
    };
    Ok(Files { shards, models, is_stage_3 })
}
