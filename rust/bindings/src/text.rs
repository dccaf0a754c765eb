//! Secrets and log files.

use std::borrow::Cow;
use std::path::PathBuf;

use ferrule_core::log::RotatingLog;
use ferrule_core::secrets;
use pyo3::prelude::*;
use pyo3::types::PyString;

/// A string's UTF-8, with U+FFFD for each lone surrogate.
pub fn utf8<'a>(text: &'a Bound<'_, PyString>) -> PyResult<Cow<'a, str>> {
    text.to_str().map(Cow::Borrowed).or_else(|_| {
        let units = text.call_method1("encode", ("utf-16", "surrogatepass"))?;
        units.call_method1("decode", ("utf-16", "replace"))?.extract().map(Cow::Owned)
    })
}

#[pyfunction]
pub fn add_secret(value: &Bound<'_, PyString>) -> PyResult<()> {
    secrets::add(&utf8(value)?);
    Ok(())
}

#[pyfunction]
pub fn scrub<'py>(text: &Bound<'py, PyString>) -> PyResult<Bound<'py, PyString>> {
    Ok(match secrets::scrub(utf8(text)?.as_bytes()) {
        Cow::Borrowed(_) => text.clone(),
        Cow::Owned(clean) => PyString::from_bytes(text.py(), &clean)?,
    })
}

#[pyfunction]
pub fn append_log(path: PathBuf, lines: &[u8], max_bytes: u64) -> PyResult<()> {
    Ok(RotatingLog { path, max_bytes }.append(&secrets::scrub(lines))?)
}
