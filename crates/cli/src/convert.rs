//! The commands that write: import, reshard and export.

use shardkeep_core::{Call, Report, Result};
use shardkeep_interop::{self as interop, NewLayout, Rules, Stored};

use crate::arguments::{Export, Rewrite};
use crate::output::{Output, bytes, counted};

pub(crate) fn rewrite(call: &mut Call<'_>, arguments: &Rewrite) -> Result<Output> {
    let rules = arguments.rules.as_deref().map(Rules::read).transpose();
    let rules = call.ranks.vote(rules)?.unwrap_or_default();
    let (size, layout) = match (&arguments.mesh, arguments.world_size.unwrap_or(1) as usize) {
        (Some(mesh), _) => (mesh.size(), NewLayout::Mesh(mesh.clone())),
        (None, size) => (size, NewLayout::WorldSize(size)),
    };
    let stored = Stored::open_checked(call, &arguments.src)?;
    let report =
        interop::reshard(call, &stored, &arguments.dst, &layout, &rules, arguments.overwrite)?;
    let report = call.close("resharded", report)?;
    Ok(summary(&stored, report, &format!(" for {}", counted(size, "rank"))))
}

pub(crate) fn export(call: &mut Call<'_>, arguments: &Export) -> Result<Output> {
    let Export { src, dst, format, only, dtype, rank, max_file_size, overwrite, .. } = arguments;
    let settings = interop::Export {
        target: format.map(Into::into),
        only: only.clone(),
        dtype: *dtype,
        rank: *rank,
        max_file_size: *max_file_size,
        overwrite: *overwrite,
    };
    let stored = Stored::open_checked(call, src)?;
    let report = interop::export(call, stored.source(), dst, &settings)?;
    Ok(summary(&stored, call.close("exported", report)?, ""))
}

fn summary(stored: &Stored, report: Report, detail: &str) -> Output {
    let text = format!(
        "wrote {}{detail} from {}: {}, stored in {}, in {:.2?}",
        report.path.unwrap_or_default().display(),
        stored.source().path().display(),
        bytes(report.raw_bytes),
        bytes(report.stored_bytes),
        report.duration
    );
    Output { text, notes: [stored.notes(), &report.notes].concat(), status: 0 }
}
