//! Python objects to JSON and back, with no tree in between.

use std::collections::TryReserveError;

use jiter::{Jiter, JiterError, JiterResult, JsonWriter, Peek, PythonParse, StringCacheMode};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyMemoryError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyMapping, PyString, PyTuple};

use crate::text::utf8;

/// As deep as the parser reads.
pub const MAX_DEPTH: usize = 200;

#[pyfunction]
pub fn dumps<'py>(value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
    Ok(PyBytes::new(value.py(), &to_vec(value)?))
}

#[pyfunction]
pub fn loads<'py>(py: Python<'py>, json: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    let parser = PythonParse { allow_inf_nan: true, cache_mode: StringCacheMode::All, ..PythonParse::default() };
    let parsed = parser.python_parse(py, json).or_else(|_| parser.python_parse(py, &ferrule_core::rpc::repair(json)));
    parsed.map_err(|error| jiter::map_json_error(json, &error))
}

/// A copy of a JSON value with None for NaN and the infinities, which servers send and JSON does not have.
#[pyfunction]
pub fn finite<'py>(value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    finite_within(value, MAX_DEPTH)
}

fn finite_within<'py>(value: &Bound<'py, PyAny>, depth: usize) -> PyResult<Bound<'py, PyAny>> {
    let py = value.py();
    if let Ok(dict) = value.cast::<PyDict>() {
        let copy = PyDict::new(py);
        dict.iter().try_for_each(|(key, item)| copy.set_item(key, finite_within(&item, deeper(depth)?)?))?;
        Ok(copy.into_any())
    } else if let Ok(list) = value.cast::<PyList>() {
        let items: PyResult<Vec<_>> = list.iter().map(|item| finite_within(&item, deeper(depth)?)).collect();
        Ok(PyList::new(py, items?)?.into_any())
    } else if value.cast::<PyFloat>().is_ok_and(|number| !number.value().is_finite()) {
        Ok(py.None().into_bound(py))
    } else {
        Ok(value.clone())
    }
}

/// The items of a list; the keys of those that have no name, or an `inputSchema` that is no object; the next cursor.
pub type Page<'py> = (Option<Bound<'py, PyDict>>, Vec<Bound<'py, PyAny>>, Option<Bound<'py, PyAny>>);

/// Splits a valid result that lists things under `member`. Each item stays as JSON, under the text of its `key`, or
/// without one under its position. Converting every schema would take half the time of connecting.
pub fn page<'py>(py: Python<'py>, json: &[u8], member: &str, key: &str) -> PyResult<Page<'py>> {
    let invalid = |error: JiterError| PyValueError::new_err(error.to_string());
    let (mut items, mut unusable, mut cursor) = (Some(PyDict::new(py)), Vec::new(), None);
    let mut jiter = Jiter::new(json).with_allow_inf_nan();
    let mut next = jiter.next_object().map_err(invalid)?.map(str::to_owned);
    while let Some(name) = next {
        if name == "nextCursor" {
            cursor = Some(loads(py, raw_value(&mut jiter).map_err(invalid)?)?);
        } else if name != member {
            jiter.next_skip().map_err(invalid)?;
        } else if jiter.peek().map_err(invalid)? != Peek::Array {
            let value = loads(py, raw_value(&mut jiter).map_err(invalid)?)?;
            items = (!value.is_truthy()?).then(|| PyDict::new(py));
        } else {
            let found = items.insert(PyDict::new(py));
            let mut peek = jiter.known_array().map_err(invalid)?;
            while peek.is_some() {
                let start = jiter.current_index();
                let (name, is_usable) = item(py, &mut jiter, key).map_err(invalid)?;
                let name = name.map_or_else(|| found.len().into_bound_py_any(py), |name| Ok(name.into_any()))?;
                if !found.contains(&name)? {
                    unusable.extend((!is_usable).then(|| name.clone()));
                    found.set_item(name, PyBytes::new(py, jiter.slice_to_current(start)))?;
                }
                peek = jiter.array_step().map_err(invalid)?;
            }
        }
        next = jiter.next_key().map_err(invalid)?.map(str::to_owned);
    }
    Ok((items, unusable, cursor))
}

/// Reads one item, for the text of its `key` and whether its `inputSchema`, if it has one, is an object.
fn item<'py>(py: Python<'py>, jiter: &mut Jiter, key: &str) -> JiterResult<(Option<Bound<'py, PyString>>, bool)> {
    let (mut name, mut is_usable) = (None, true);
    if jiter.peek()? != Peek::Object {
        return jiter.next_skip().map(|()| (None, false));
    }
    let mut next = jiter.known_object()?;
    while let Some(member) = next {
        let (is_key, is_schema) = (member == key, member == "inputSchema");
        if is_key && jiter.peek()? == Peek::String {
            name = Some(jiter.known_str()?).filter(|text| !text.is_empty()).map(|text| PyString::new(py, text));
        } else {
            let value = raw_value(jiter)?;
            name = name.filter(|_| !is_key);
            if is_schema {
                is_usable = matches!(value, [b'{', ..] | b"null" | b"false" | b"0" | b"\"\"");
            }
        }
        next = jiter.next_key()?;
    }
    is_usable &= name.is_some();
    Ok((name, is_usable))
}

fn raw_value<'j>(jiter: &mut Jiter<'j>) -> JiterResult<&'j [u8]> {
    let peek = jiter.peek()?;
    let start = jiter.current_index();
    jiter.known_skip(peek)?;
    Ok(jiter.slice_to_current(start))
}

pub fn to_vec(value: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
    let mut json = Vec::with_capacity(256);
    append(&mut json, value, MAX_DEPTH)?;
    Ok(json)
}

pub fn append(json: &mut Vec<u8>, value: &Bound<'_, PyAny>, max_depth: usize) -> PyResult<()> {
    let mut writer = JsonWriter::new(json);
    let written = write(&mut writer, value, max_depth);
    writer.finish();
    written.map_err(|Unwritable(error)| error)
}

struct Unwritable(PyErr);

impl From<PyErr> for Unwritable {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<TryReserveError> for Unwritable {
    fn from(error: TryReserveError) -> Self {
        Self(PyMemoryError::new_err(error.to_string()))
    }
}

fn write(writer: &mut JsonWriter, value: &Bound<'_, PyAny>, depth: usize) -> Result<(), Unwritable> {
    if let Ok(text) = value.cast::<PyString>() {
        writer.write_str(&utf8(text)?)?;
    } else if let Ok(dict) = value.cast::<PyDict>() {
        write_object(writer, dict.iter(), deeper(depth)?)?;
    } else if let Ok(flag) = value.cast::<PyBool>() {
        writer.write_bool(flag.is_true())?;
    } else if value.is_instance_of::<PyInt>() {
        match value.extract() {
            Ok(small) => writer.write_i64(small)?,
            Err(_) => writer.write_raw(value.py().get_type::<PyInt>().call1((value,))?.str()?.to_str()?)?,
        }
    } else if let Ok(list) = value.cast::<PyList>() {
        write_array(writer, list.iter(), deeper(depth)?)?;
    } else if value.is_none() {
        writer.write_null()?;
    } else if let Ok(number) = value.cast::<PyFloat>() {
        if !number.value().is_finite() {
            return Err(PyValueError::new_err(format!("JSON has no {number}")).into());
        }
        writer.write_f64(number.value())?;
    } else if let Ok(tuple) = value.cast::<PyTuple>() {
        write_array(writer, tuple.iter(), deeper(depth)?)?;
    } else if let Ok(mapping) = value.cast::<PyMapping>() {
        write_object(writer, mapping.items()?.extract::<Vec<_>>()?.into_iter(), deeper(depth)?)?;
    } else {
        return Err(PyTypeError::new_err(format!("JSON has no type for {}", value.get_type().name()?)).into());
    }
    Ok(())
}

fn write_object<'py>(
    writer: &mut JsonWriter,
    members: impl Iterator<Item = (Bound<'py, PyAny>, Bound<'py, PyAny>)>,
    depth: usize,
) -> Result<(), Unwritable> {
    writer.start_object()?;
    for (key, value) in members {
        match key.cast::<PyString>() {
            Ok(key) => writer.write_key(&utf8(key)?)?,
            Err(_) if key.is_exact_instance_of::<PyInt>() => writer.write_key(key.str()?.to_str()?)?,
            Err(_) => return Err(PyTypeError::new_err(format!("a key is {}, not str", key.get_type().name()?)).into()),
        }
        write(writer, &value, depth)?;
    }
    Ok(writer.end_object()?)
}

fn write_array<'py>(
    writer: &mut JsonWriter,
    mut items: impl Iterator<Item = Bound<'py, PyAny>>,
    depth: usize,
) -> Result<(), Unwritable> {
    writer.start_array()?;
    items.try_for_each(|item| write(writer, &item, depth))?;
    Ok(writer.end_array()?)
}

fn deeper(depth: usize) -> PyResult<usize> {
    depth
        .checked_sub(1)
        .ok_or_else(|| PyValueError::new_err("the value contains itself, or is past limits.max_json_depth"))
}
