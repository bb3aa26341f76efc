//! The engine's checkpointer, with its schedule and retention from keyword arguments.

use std::path::PathBuf;

use parking_lot::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat};
use shardkeep::{BestMode, Error, ErrorKind, Result, Retention, Schedule, State, Step};

use crate::call;
use crate::communicator::Communicator;
use crate::leaves::Description;
use crate::offers::adaptive;
use crate::open::Open;
use crate::options::{Options, duration, fold};
use crate::report::{Pending, Report};

#[pyclass(frozen, module = "shardkeep._native")]
pub(crate) struct Checkpointer {
    inner: Open<shardkeep::Checkpointer>,
    comm: Py<Communicator>,
    /// The latest step that came with a metric. Reading one may wait for a GPU, so it is kept as
    /// it was given until that step is saved.
    last_metric: Mutex<Option<(u64, Py<PyAny>)>>,
}

fn apply(
    (schedule, retention): (Schedule, Retention),
    name: &str,
    value: &Bound<'_, PyAny>,
) -> PyResult<Option<(Schedule, Retention)>> {
    Ok(Some(match name {
        "every_steps" => (schedule.every_steps(value.extract()?), retention),
        "every_seconds" => (schedule.every(duration(value)?), retention),
        "every_epoch" => (schedule.every_epoch(value.is_truthy()?), retention),
        "on_signals" => (schedule.on_signals(value.extract()?), retention),
        "background" => (schedule.background(value.extract()?), retention),
        "keep_last" => (schedule, retention.keep_last(value.extract()?)),
        "keep_seconds" => (schedule, retention.keep_younger_than(duration(value)?)),
        "keep_every" => (schedule, retention.keep_every(value.extract()?)),
        "keep_best" => (schedule, retention.keep_best(value.extract()?)),
        "best_mode" => match value.extract()? {
            "min" => (schedule, retention.best_mode(BestMode::Min)),
            "max" => (schedule, retention.best_mode(BestMode::Max)),
            _ => return Err(PyTypeError::new_err("choose 'min' or 'max'")),
        },
        _ => return Ok(None),
    }))
}

/// The state and the metric of a save. A metric that is no number fails it on all ranks.
fn contents<'a>(
    from: &'a Description,
    metric: Option<&Py<PyAny>>,
    rank: usize,
) -> (State<'a>, Option<f64>) {
    let number = |it| call::callback(|py| py.get_type::<PyFloat>().call1((it,))?.extract());
    match metric.map(number).transpose() {
        Ok(metric) => (from.state(rank), metric),
        Err(error) => (State::failed(error.about("the metric is not a number")), None),
    }
}

impl Checkpointer {
    /// The metric that was given for `step`, now or before.
    fn metric_of(&self, py: Python<'_>, step: u64, given: Option<Py<PyAny>>) -> Option<Py<PyAny>> {
        // Dropping an object may run Python code, so the earlier one outlives the lock.
        let _earlier = given.map(|metric| self.last_metric.lock().replace((step, metric)));
        self.last_metric.lock().as_ref().filter(|it| it.0 == step).map(|it| it.1.clone_ref(py))
    }

    fn run<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut shardkeep::Checkpointer, &shardkeep::Communicator) -> Result<T> + Send,
    ) -> PyResult<T> {
        if self.comm.get().is_broken() {
            let message = "the ranks lost each other in an earlier call; make a new checkpointer and resume, or use `save`";
            return Err(call::raise(py, &Error::new(ErrorKind::Communication, message)));
        }
        self.comm.get().run(py, |comm| {
            self.inner.with(|inner| {
                let closed = || Error::invalid("the checkpointer is closed");
                work(inner.as_mut().ok_or_else(closed)?, comm)
            })
        })
    }
}

#[pymethods]
impl Checkpointer {
    #[new]
    #[pyo3(signature = (comm, run, options, **policy))]
    fn new(
        py: Python<'_>,
        comm: Py<Communicator>,
        run: PathBuf,
        options: &Options,
        policy: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let (schedule, retention) = fold((Schedule::new(), Retention::new()), policy, apply)?;
        let inner =
            comm.get().run(py, |comm| options.0.checkpointer(comm, run, schedule, retention))?;
        Ok(Self { inner: Open::new(inner), comm, last_metric: Mutex::default() })
    }

    fn resume(
        &self,
        py: Python<'_>,
        loader: Py<PyAny>,
        step: Option<u64>,
    ) -> PyResult<(u64, Option<Report>)> {
        let resumed = self.run(py, |inner, comm| match (step, &mut adaptive(loader, comm)) {
            (Some(step), state) => inner.resume_at(step, state),
            (None, state) => inner.resume(state),
        })?;
        let _earlier = self.last_metric.lock().take();
        Ok((resumed.step, resumed.report.map(Report::from)))
    }

    fn step(
        &self,
        py: Python<'_>,
        describe: Py<PyAny>,
        step: u64,
        metric: Option<Py<PyAny>>,
        epoch_end: bool,
    ) -> PyResult<(bool, Option<Pending>)> {
        let (from, metric) = (Description::new(describe), self.metric_of(py, step, metric));
        let step = Step::new(step).epoch_end(epoch_end);
        self.run(py, |inner, comm| {
            let stepped = inner
                .step_with_late_metric(step, || contents(&from, metric.as_ref(), comm.rank()))?;
            Ok((stepped.stop, stepped.save.map(Pending::of).transpose()?))
        })
    }

    fn save(
        &self,
        py: Python<'_>,
        describe: Py<PyAny>,
        step: u64,
        metric: Option<Py<PyAny>>,
    ) -> PyResult<Pending> {
        let (from, metric) = (Description::new(describe), self.metric_of(py, step, metric));
        self.run(py, |inner, comm| {
            let (state, metric) = contents(&from, metric.as_ref(), comm.rank());
            Pending::of(inner.save(Step::new(step).metric(metric), &state)?)
        })
    }

    /// Collective. Returns whether a stop was asked for too late.
    fn finish(&self, py: Python<'_>) -> PyResult<bool> {
        self.comm.get().run(py, |_| {
            self.inner
                .with(|inner| inner.take().map_or(Ok(false), |inner| Ok(inner.finish()?.stop)))
        })
    }

    /// Waits for the save in flight, without meeting the other ranks.
    fn abandon(&self, py: Python<'_>) -> PyResult<()> {
        call::run(py, || self.inner.close())
    }

    fn request_stop(&self, py: Python<'_>) -> PyResult<()> {
        self.run(py, |inner, _| {
            inner.request_stop();
            Ok(())
        })
    }
}
