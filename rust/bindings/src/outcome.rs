//! The one place where a request's outcome becomes a Python value or exception.

use ferrule_core::rpc::{self, Ending, Outcome, Reply};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::json::{loads, outline};

pyo3::create_exception!(ferrule._core, Failure, PyException);

#[pyclass(frozen, name = "Reply", module = "ferrule._core")]
pub struct PyReply(Reply);

#[pymethods]
impl PyReply {
    #[getter]
    fn is_error(&self) -> bool {
        self.0.is_error
    }

    #[getter]
    fn complete(&self) -> bool {
        self.0.complete
    }

    fn lone_text<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyString>> {
        self.0.with_lone_text(|text| PyString::new(py, text))
    }

    #[pyo3(signature = (depth=None))]
    fn value<'py>(&self, py: Python<'py>, depth: Option<usize>) -> PyResult<Bound<'py, PyAny>> {
        depth.map_or_else(|| loads(py, &self.0.json), |depth| outline(py, &self.0.json, depth))
    }
}

pub fn convert(py: Python<'_>, outcome: Outcome) -> PyResult<Py<PyAny>> {
    match outcome {
        Ok(reply) => Ok(Py::new(py, PyReply(reply))?.into_any()),
        Err(failure) => Err(exception(py, failure)?),
    }
}

/// `Failure(kind, details)`.
pub fn exception(py: Python<'_>, failure: rpc::Failure) -> PyResult<PyErr> {
    let details = PyDict::new(py);
    let kind = match failure {
        rpc::Failure::Rpc(error) => {
            details.set_item("error", loads(py, &error)?)?;
            "rpc"
        }
        rpc::Failure::Invalid(reason) => {
            details.set_item("reason", reason)?;
            "invalid"
        }
        rpc::Failure::Refused(reason) => {
            details.set_item("reason", reason)?;
            "refused"
        }
        rpc::Failure::Http { status, challenge, authorization, reason } => {
            details.set_item("status", status)?;
            details.set_item("challenge", challenge)?;
            details.set_item("authorization", authorization.as_ref().and_then(|value| value.to_str().ok()))?;
            details.set_item("reason", reason)?;
            "http"
        }
        rpc::Failure::TimedOut { sent, progress, oddity } => {
            details.set_item("sent", sent)?;
            details.set_item("progress", progress.map(|params| loads(py, &params)).transpose()?)?;
            details.set_item("oddity", oddity)?;
            "timeout"
        }
        rpc::Failure::Lost { sent, ending } => {
            details.set_item("sent", sent)?;
            details.update(describe(py, &ending)?.as_mapping())?;
            "lost"
        }
    };
    Ok(Failure::new_err((kind, details.unbind())))
}

pub fn describe<'py>(py: Python<'py>, ending: &Ending) -> PyResult<Bound<'py, PyDict>> {
    let details = PyDict::new(py);
    details.set_item("reason", &ending.reason)?;
    details.set_item("exit_status", ending.exit_status)?;
    details.set_item("stderr", &ending.stderr)?;
    Ok(details)
}
