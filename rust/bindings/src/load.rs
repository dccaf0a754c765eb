//! `Load`: one timed run of the load generator.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use ferrule_core::load::{Entry, Latencies, Load, Plan, Route, Tally};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::connection::{PyConnection, PyTemplate, seconds};
use crate::pending::{self, Pending};
use crate::{json, outcome};

#[pyclass(frozen, name = "Load", module = "ferrule._core")]
pub struct PyLoad {
    load: Arc<Load>,
    servers: usize,
    copies: usize,
    /// The indexes of each group's entries.
    entries: Vec<Vec<usize>>,
    quantiles: Vec<f64>,
}

#[derive(IntoPyObject)]
struct Figures {
    successes: u64,
    errors: BTreeMap<&'static str, u64>,
    latency_ms: Vec<f64>,
}

#[derive(IntoPyObject)]
struct Totals {
    overall: Figures,
    groups: Vec<Figures>,
    servers: Vec<Figures>,
    entries: Vec<Figures>,
    lag_ms: Vec<f64>,
    held: u64,
    unsent: u64,
    unfinished: u64,
    seconds: f64,
}

#[pymethods]
impl PyLoad {
    #[new]
    fn new(
        fleet: (usize, usize),
        mix: Vec<(usize, u32, Bound<'_, PyAny>, f64)>,
        concurrency: usize,
        rate: Option<f64>,
        duration: f64,
        quantiles: Vec<f64>,
    ) -> PyResult<Self> {
        let (groups, copies) = fleet;
        if mix.is_empty() || copies == 0 || concurrency == 0 || mix.iter().any(|entry| entry.0 >= groups) {
            return Err(PyValueError::new_err("a load needs calls to make, servers for them, and room for one"));
        }
        let (mut entries, mut by_group) = (Vec::new(), vec![Vec::new(); groups]);
        for (group, weight, arguments, timeout) in mix {
            by_group[group].push(entries.len());
            entries.push(Entry { group, weight, arguments: json::to_vec(&arguments)?, timeout: seconds(timeout)? });
        }
        let load = Load::new(Plan { groups, copies, entries, concurrency, rate, duration: seconds(duration)? });
        Ok(Self { load, servers: groups * copies, copies, entries: by_group, quantiles })
    }

    fn attach(&self, server: usize, connection: &PyConnection, templates: Vec<PyRef<'_, PyTemplate>>) -> PyResult<()> {
        if server >= self.servers || templates.len() != self.entries[server / self.copies].len() {
            return Err(PyValueError::new_err("a server needs one template for each entry of its group"));
        }
        let in_turn = templates.iter().any(|each| each.in_turn);
        let indexes = self.entries[server / self.copies].iter().copied();
        let templates = indexes.zip(templates.iter().map(|each| each.template.clone())).collect();
        self.load.attach(server, Route { connection: connection.get()?.clone(), templates, in_turn });
        Ok(())
    }

    fn run(&self, py: Python<'_>) -> PyResult<Py<Pending>> {
        let load = self.load.clone();
        load.start()?;
        pending::spawn(py, async move { load.finished().await }, |py, ()| Ok(py.None()))
    }

    fn stop(&self) {
        self.load.stop();
    }

    #[getter]
    fn in_flight(&self) -> usize {
        self.load.in_flight()
    }

    fn take_interval(&self) -> Figures {
        self.figures(&self.load.take_interval())
    }

    fn successes(&self) -> Vec<u64> {
        self.load.totals(|totals| totals.servers.iter().map(|tally| tally.latencies.count()).collect())
    }

    fn totals(&self) -> Totals {
        let each = |tallies: &[Tally]| tallies.iter().map(|tally| self.figures(tally)).collect();
        self.load.totals(|totals| Totals {
            overall: self.figures(&totals.overall),
            groups: totals.servers.chunks(self.copies).map(|copies| self.figures(&Tally::sum(copies))).collect(),
            servers: each(&totals.servers),
            entries: each(&totals.entries),
            lag_ms: self.milliseconds(&totals.lag),
            held: totals.held,
            unsent: totals.unsent,
            unfinished: totals.unfinished,
            seconds: totals.elapsed.as_secs_f64(),
        })
    }

    fn examples(&self, py: Python<'_>) -> HashMap<(usize, &'static str), Py<PyAny>> {
        let examples = self.load.totals(|totals| totals.examples.clone());
        examples.into_iter().map(|(key, example)| (key, outcome::value(py, example))).collect()
    }
}

impl PyLoad {
    fn figures(&self, tally: &Tally) -> Figures {
        let latency_ms = self.milliseconds(&tally.latencies);
        Figures { successes: tally.latencies.count(), errors: tally.errors.clone(), latency_ms }
    }

    fn milliseconds(&self, latencies: &Latencies) -> Vec<f64> {
        let quantiles = if latencies.count() == 0 { &[][..] } else { &self.quantiles };
        let milliseconds = |latency: Duration| latency.as_nanos() as f64 / 1e6;
        quantiles.iter().map(|&quantile| milliseconds(latencies.quantile(quantile))).collect()
    }
}

impl Drop for PyLoad {
    fn drop(&mut self) {
        self.load.stop();
    }
}
