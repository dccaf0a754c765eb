//! Carries finished work from the runtime to one event loop, waking it once a batch.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use ferrule_core::lock::Lock;
use ferrule_core::stdio::gather;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use crate::blocking::spin_until;

/// The fewest and the most resumed tasks that share their writes. Between those it is a third of all, so that the
/// servers work on some while the loop resumes others.
const GATHERED: (usize, usize) = (16, 128);

/// Runs on the loop's thread.
pub type Delivery = Box<dyn FnOnce(Python<'_>) -> PyResult<()> + Send>;

/// One for each loop in use, with its latest [`running_loop_record`].
/// It is locked only while attached to the interpreter, so never across a `fork`.
static INBOXES: Lock<Vec<(Arc<Inbox>, Py<PyAny>)>> = Lock::new(Vec::new());

pub struct Inbox {
    pub event_loop: Py<PyAny>,
    /// Requests made on this loop that have not yet ended.
    pub open_requests: AtomicUsize,
    queue: Lock<Queue>,
    has_mail: AtomicBool,
    poll_scheduled: AtomicBool,
    bell: Option<bell::Bell>,
}

#[derive(Default)]
struct Queue {
    deliveries: VecDeque<Delivery>,
    /// The loop has been woken, or is looking, so that it need not be woken again.
    awake: bool,
    loop_closed: bool,
}

impl Inbox {
    pub fn of_running_loop(py: Python<'_>) -> PyResult<Arc<Self>> {
        static GET_RUNNING_LOOP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let record = running_loop_record(py);
        if let Some(record) = &record
            && let Some((inbox, _)) = INBOXES.lock().iter().find(|(_, seen)| seen.is(record))
        {
            return Ok(inbox.clone());
        }
        let event_loop = GET_RUNNING_LOOP.import(py, "asyncio", "get_running_loop")?.call0()?;
        let known = INBOXES.lock().extract_if(.., |(inbox, _)| inbox.event_loop.is(&event_loop)).next();
        let inbox = known.map_or_else(|| Self::open(event_loop), |(inbox, _)| Ok(inbox))?;
        INBOXES.lock().push((inbox.clone(), record.map_or_else(|| py.None(), Bound::unbind)));
        Ok(inbox)
    }

    fn open(event_loop: Bound<'_, PyAny>) -> PyResult<Arc<Self>> {
        forget_closed_loops(event_loop.py())?;
        let with_bell = |bell| Self {
            event_loop: event_loop.clone().unbind(),
            open_requests: AtomicUsize::new(0),
            queue: Lock::default(),
            has_mail: AtomicBool::new(false),
            poll_scheduled: AtomicBool::new(false),
            bell,
        };
        let mut inbox = Arc::new(with_bell(bell::Bell::new()?));
        if let Some(bell) = &inbox.bell
            && event_loop.call_method1("add_reader", (bell.descriptor(), Visit(inbox.clone(), None))).is_err()
        {
            inbox = Arc::new(with_bell(None));
        }
        Ok(inbox)
    }

    pub fn post(self: &Arc<Self>, delivery: Delivery) {
        let mut queue = self.queue.lock();
        if queue.loop_closed {
            return;
        }
        queue.deliveries.push_back(delivery);
        let asleep = !std::mem::replace(&mut queue.awake, true);
        drop(queue);
        self.has_mail.store(true, Relaxed);
        if asleep {
            self.wake();
        }
    }

    /// Has the loop watch for a reply for a moment, once its other ready work is done, rather than sleep.
    pub fn poll_soon(self: &Arc<Self>, py: Python<'_>, patience: Duration) -> PyResult<()> {
        if !self.poll_scheduled.swap(true, Relaxed) {
            self.event_loop.call_method1(py, intern!(py, "call_soon"), (Visit(self.clone(), Some(patience)),))?;
        }
        Ok(())
    }

    fn wake(self: &Arc<Self>) {
        if let Some(bell) = &self.bell {
            return bell.ring();
        }
        // From a thread of its own, so that the runtime never waits for the interpreter. A closed loop refuses.
        let visit = Visit(self.clone(), None);
        ferrule_core::runtime::get().spawn_blocking(move || {
            Python::try_attach(|py| {
                _ = visit.0.event_loop.clone_ref(py).call_method1(py, "call_soon_threadsafe", (visit,));
            })
        });
    }

    /// Runs one batch. What arrives meanwhile waits for the loop's next pass, so other work is never starved.
    fn deliver(self: &Arc<Self>, py: Python<'_>) -> PyResult<()> {
        self.has_mail.store(false, Relaxed);
        let count = {
            let mut queue = self.queue.lock();
            queue.awake = false;
            queue.deliveries.len()
        };
        if count > 1 {
            // A task may run a nested loop, or raise KeyboardInterrupt. This visit then finishes the batch.
            self.poll_soon(py, Duration::ZERO)?;
        }
        let gathered = self.open_requests.load(Relaxed).div_ceil(3).clamp(GATHERED.0, GATHERED.1);
        let delivered = (0..count).try_for_each(|done| {
            if count > 1 && done % gathered == 0 {
                gather::end();
                gather::begin(gathered);
            }
            let delivery = self.queue.lock().deliveries.pop_front();
            delivery.map_or(Ok(()), |delivery| delivery(py))
        });
        gather::end();
        delivered
    }
}

/// Python 3.11 makes a system call in `get_running_loop`, which is an eighth of a call's cost. It also keeps an object
/// for each run of a loop, by which we know that loop again. Later versions do neither.
#[allow(unsafe_code, reason = "the thread's own dict, which is borrowed while the thread is attached")]
fn running_loop_record(py: Python<'_>) -> Option<Bound<'_, PyAny>> {
    let state = unsafe { Bound::from_borrowed_ptr_or_opt(py, pyo3::ffi::PyThreadState_GetDict()) }?;
    state.cast::<PyDict>().ok()?.get_item(intern!(py, "__asyncio_running_event_loop__")).ok()?
}

fn forget_closed_loops(py: Python<'_>) -> PyResult<()> {
    let inboxes: Vec<_> = INBOXES.lock().iter().map(|(inbox, _)| inbox.clone()).collect();
    for inbox in inboxes {
        if inbox.event_loop.call_method0(py, "is_closed")?.is_truthy(py)? {
            INBOXES.lock().retain(|(other, _)| !Arc::ptr_eq(other, &inbox));
            let undelivered =
                std::mem::replace(&mut *inbox.queue.lock(), Queue { loop_closed: true, ..Queue::default() });
            drop(undelivered);
        }
    }
    Ok(())
}

pub fn after_fork() {
    std::mem::forget(std::mem::take(&mut *INBOXES.lock()));
}

/// What the loop calls: when the bell has rung, or else to watch for a reply for so long.
#[pyclass(frozen, module = "ferrule._core")]
struct Visit(Arc<Inbox>, Option<Duration>);

#[pymethods]
impl Visit {
    fn __call__(&self, py: Python<'_>) -> PyResult<()> {
        let inbox = &self.0;
        match self.1 {
            None => inbox.bell.iter().for_each(bell::Bell::silence),
            Some(patience) => {
                inbox.poll_scheduled.store(false, Relaxed);
                if !patience.is_zero() && inbox.open_requests.load(Relaxed) == 1 {
                    inbox.queue.lock().awake = true;
                    py.detach(|| spin_until(&inbox.has_mail, patience));
                }
            }
        }
        inbox.deliver(py)
    }
}

#[cfg(unix)]
mod bell {
    use std::io::{self, Read, Write};
    use std::os::fd::AsRawFd;
    use std::os::unix::net::UnixStream;

    /// A socket that the loop watches.
    pub struct Bell(UnixStream, UnixStream);

    impl Bell {
        pub fn new() -> io::Result<Option<Self>> {
            let (watched, rung) = UnixStream::pair()?;
            watched.set_nonblocking(true)?;
            rung.set_nonblocking(true)?;
            Ok(Some(Self(watched, rung)))
        }

        pub fn descriptor(&self) -> i32 {
            self.0.as_raw_fd()
        }

        pub fn ring(&self) {
            _ = (&self.1).write(&[0]);
        }

        pub fn silence(&self) {
            _ = (&self.0).read(&mut [0; 64]);
        }
    }
}

/// The default loop on Windows watches no descriptors, so there is never a bell.
#[cfg(not(unix))]
mod bell {
    pub enum Bell {}

    impl Bell {
        pub fn new() -> std::io::Result<Option<Self>> {
            Ok(None)
        }

        pub fn descriptor(&self) -> i32 {
            match *self {}
        }

        pub fn ring(&self) {}

        pub fn silence(&self) {}
    }
}
