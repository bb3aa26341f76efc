//! The settings of a call, from keyword arguments.

use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use shardkeep::Compression;
use shardkeep::internal::Nccl;

use crate::call::invalid;

#[pyclass(frozen, module = "shardkeep._native")]
pub(crate) struct Options(pub(crate) shardkeep::Options);

/// Applies each keyword argument that is not `None`, and names the one that does not fit.
pub(crate) fn fold<T>(
    start: T,
    arguments: Option<&Bound<'_, PyDict>>,
    apply: impl Fn(T, &str, &Bound<'_, PyAny>) -> PyResult<Option<T>>,
) -> PyResult<T> {
    arguments.into_iter().flatten().filter(|(_, value)| !value.is_none()).try_fold(
        start,
        |all, (name, value)| {
            let (py, name) = (value.py(), name.extract::<String>()?);
            let misfit = |error: PyErr| {
                invalid(py, format!("`{name}` cannot be {value:?}: {}", error.value(py)))
            };
            let applied = apply(all, &name, &value).map_err(misfit)?;
            applied.ok_or_else(|| {
                PyTypeError::new_err(format!("unexpected keyword argument '{name}'"))
            })
        },
    )
}

/// From seconds, or a `timedelta`.
pub(crate) fn duration(value: &Bound<'_, PyAny>) -> PyResult<Duration> {
    value.extract().or_else(|_| {
        let seconds = value.extract::<f64>()?;
        let duration = if seconds == f64::INFINITY {
            Ok(Duration::MAX)
        } else {
            Duration::try_from_secs_f64(seconds)
        };
        duration.map_err(|_| PyTypeError::new_err("it must be a number of seconds, from 0"))
    })
}

#[pymethods]
impl Options {
    #[new]
    #[pyo3(signature = (**settings))]
    fn new(settings: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let apply = |options: shardkeep::Options, name: &str, value: &Bound<'_, PyAny>| {
            Ok(Some(match name {
                "timeout" => options.timeout(duration(value)?),
                "memory" => options.memory(value.extract()?),
                "threads" => options.threads(value.extract()?),
                "direct_io" => options.direct_io(value.extract()?),
                "shared_folder" => options.shared_folder(value.extract()?),
                "verify" => options.verify(value.extract()?),
                "compression" => options.compression(match value.extract()? {
                    "auto" => Compression::Auto,
                    "none" => Compression::None,
                    "zstd" => Compression::Zstd,
                    _ => return Err(PyTypeError::new_err("choose 'auto', 'none' or 'zstd'")),
                }),
                "step" => options.step(value.extract()?),
                "compare_replicas_fully" => options.compare_replicas_fully(value.extract()?),
                "nccl" => {
                    options.using_nccl(if value.extract()? { Nccl::Required } else { Nccl::Never })
                }
                "strict" => options.strict(value.extract()?),
                "cast" => options.cast(value.extract()?),
                "subtree" => options.subtree(value.extract()?),
                "only" => {
                    value.extract::<Vec<String>>()?.iter().fold(options, |all, it| all.only(it))
                }
                "rename" => {
                    let names: std::collections::BTreeMap<String, String> = value.extract()?;
                    names.iter().fold(options, |all, (from, to)| all.rename(from, to))
                }
                _ => return Ok(None),
            }))
        };
        fold(shardkeep::Options::new().quiet().using_nccl(Nccl::IfPossible), settings, apply)
            .map(Self)
    }
}
