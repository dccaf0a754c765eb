//! The one place where a request's outcome becomes a Python value or exception.

use ferrule_core::rpc::{self, Ending, Outcome, Reply};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::{PyTypeInfo, create_exception};

use crate::json::{self, loads};

create_exception!(ferrule._core, Failure, PyException);
create_exception!(ferrule._core, RpcFailure, Failure);
create_exception!(ferrule._core, HttpFailure, Failure);
create_exception!(ferrule._core, Invalid, Failure);
create_exception!(ferrule._core, Refused, Failure);
create_exception!(ferrule._core, Unreachable, Failure);
create_exception!(ferrule._core, TimedOut, Failure);
create_exception!(ferrule._core, Lost, Failure);
create_exception!(ferrule._core, Forked, Failure);

#[pyclass(frozen, name = "Reply", module = "ferrule._core")]
pub struct PyReply(pub Reply);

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

    #[getter]
    fn ttl_ms(&self) -> f64 {
        self.0.ttl_ms
    }

    #[getter]
    fn size(&self) -> usize {
        self.0.json.len()
    }

    fn value<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        loads(py, &self.0.json)
    }

    fn page<'py>(&self, py: Python<'py>, member: &str, key: &str) -> PyResult<json::Page<'py>> {
        json::page(py, &self.0.json, member, key)
    }
}

#[pyclass(frozen, get_all, name = "Ending", module = "ferrule._core")]
pub struct PyEnding {
    reason: String,
    exit_status: Option<i32>,
    stderr: String,
}

impl From<&Ending> for PyEnding {
    fn from(ending: &Ending) -> Self {
        Self { reason: ending.reason.clone(), exit_status: ending.exit_status, stderr: ending.stderr.clone() }
    }
}

pub fn convert(py: Python<'_>, outcome: Outcome) -> PyResult<Py<PyAny>> {
    match outcome {
        Ok(reply) => Ok(Py::new(py, PyReply(reply))?.into_any()),
        Err(failure) => Err(exception(py, failure)?),
    }
}

/// A `Reply`, or a `Failure` that has not been raised.
pub fn value(py: Python<'_>, outcome: Outcome) -> Py<PyAny> {
    convert(py, outcome).unwrap_or_else(|error| error.into_value(py).into_any())
}

pub fn exception(py: Python<'_>, failure: rpc::Failure) -> PyResult<PyErr> {
    macro_rules! raised {
        ($class:ident($reason:expr) $(, $name:ident: $value:expr)*) => {{
            let error = $class::type_object(py).call1(($reason,))?;
            $(error.setattr(stringify!($name), $value)?;)*
            PyErr::from_value(error)
        }};
    }
    Ok(match failure {
        rpc::Failure::Rpc(error) => raised!(RpcFailure("the server refused"), error: loads(py, &error)?),
        rpc::Failure::Invalid(reason) => Invalid::new_err(reason),
        rpc::Failure::Refused(reason) => Refused::new_err(reason),
        rpc::Failure::Http { status, challenge, authorization, reason } => {
            let authorization = authorization.as_ref().and_then(|value| value.to_str().ok());
            raised!(HttpFailure(reason), status: status, challenge: challenge, authorization: authorization)
        }
        rpc::Failure::TimedOut { sent, progress, stray } => {
            let progress = progress.map(|params| loads(py, &params)).transpose()?;
            raised!(TimedOut("no reply came in time"), sent: sent, progress: progress, stray: stray)
        }
        rpc::Failure::Lost { sent, ending } => {
            raised!(Lost(&ending.reason), sent: sent, ending: PyEnding::from(&*ending))
        }
    })
}
