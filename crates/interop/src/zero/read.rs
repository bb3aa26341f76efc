//! Checking a ZeRO checkpoint's files, and adding their contents to a catalog.

use std::path::Path;

use shardkeep_core::{Error, ErrorExt, Result};
use shardkeep_format::KeyPath;

use super::files::{self, State};
use crate::foreign::Builder;
use crate::tree::{Tree, as_text, text};

/// The keys that become `model` and `optimizer`. All others are kept under `deepspeed`.
const USED: &str = "module param_shapes buffer_names frozen_param_shapes frozen_param_fragments shared_params \
    optimizer base_optimizer_state single_partition_of_fp32_groups optimizer_state_dict fp32_flat_groups \
    param_slice_mappings group_paddings param_alignment_paddings ds_config";

pub(crate) fn read(builder: &mut Builder, folder: &Path, names: &[String]) -> Result<()> {
    let files = files::read(builder, folder, names)?;
    // Drop the notes on DeepSpeed's own classes, and keep those on what the training job added.
    builder.notes.values_mut().for_each(|all| {
        all.retain(|it| {
            !it.contains("(deepspeed.")
                && !it.starts_with("optimizer_state_dict.")
                && !it.ends_with("(OrderedDict)")
        })
    });
    builder.notes.retain(|_, subjects| !subjects.is_empty());
    let steps = |model: &State| model.get("global_steps").and_then(Tree::count);
    let misfit = |what: &str| {
        Error::damaged(folder, format!("its {what} do not fit the parameters that it lists"))
            .and("its files may be from different saves")
    };
    let counts =
        files.shards.iter().map(|it| files.step_counts(builder, it)).collect::<Result<Vec<_>>>()?;
    if files.models.iter().any(|it| steps(it) != steps(&files.models[0]))
        || counts.iter().any(|it| *it != counts[0])
    {
        return Err(Error::damaged(folder, "its ranks' files are from different steps"));
    }
    let parameters = files.parameters().ok_or_else(|| misfit("flat buffers"))?;
    let model = files.model(&parameters).ok_or_else(|| misfit("weights"))?;
    let optimizer =
        files.optimizer(builder, &parameters).ok_or_else(|| misfit("optimizer's tensors"))?;
    let rest = |state: &State| {
        let unused = state.named().filter(|it| USED.split_whitespace().all(|used| used != it.0));
        Vec::from_iter(unused.map(|(key, it)| (text(key), it.clone())))
    };
    let mut others = rest(&files.models[0]);
    for (key, _) in files.models[1..].iter().flat_map(rest).filter(|it| !others.contains(it)) {
        let note = "it may differ by rank, and only the first rank's is kept";
        builder.note(note, as_text(&key).unwrap_or_default());
    }
    others.push((text("optimizer"), Tree::Map(rest(&files.shards[0]))));
    others.extend(files.models[0].get("ds_config").map(|it| (text("ds_config"), it.clone())));
    let trees = [("model", model), ("optimizer", optimizer), ("deepspeed", Tree::Map(others))];
    for (key, tree) in trees {
        builder.add(KeyPath::from(key), &tree)?;
    }
    builder.catalog.step = steps(&files.models[0]).map(|it| it as u64);
    Ok(())
}
