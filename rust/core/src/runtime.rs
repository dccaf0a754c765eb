//! The one background runtime that serves every connection.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use tokio::runtime::{Builder, Handle, Runtime};

use crate::lock::Lock;
use crate::threads;

/// A stdio server takes four and a request in flight one, and a process often starts with room for 256 or 1,024.
const DESCRIPTORS: u64 = 16_384;

/// The child of a `fork` takes a new lock, since the old one may have been copied while held.
static RUNTIME: LazyLock<ArcSwap<Lock<Option<&'static Runtime>>>> = LazyLock::new(ArcSwap::default);
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// Starts the runtime, unless it is running. It is never stopped: its threads hold nothing that an exit must release.
pub fn start() -> io::Result<&'static Runtime> {
    let slot = RUNTIME.load();
    let mut running = slot.lock();
    if let Some(runtime) = *running {
        return Ok(runtime);
    }
    // If the system refuses, whatever passes the limit will say so.
    _ = rlimit::increase_nofile_limit(DESCRIPTORS);
    crate::stdio::reserve_descriptors();
    // Half the cores are left to the caller and the servers.
    let workers = thread::available_parallelism().map_or(1, |cores| cores.get() / 2).clamp(1, 4);
    // One more is for the host's own loop.
    threads::try_out(workers + 1)?;
    let runtime = Builder::new_multi_thread()
        .worker_threads(workers)
        // Past 256 ready servers the rest wait in the global queue, which by default is seldom looked at.
        // At 2, though, HTTP calls ran at half the rate.
        .global_queue_interval(4)
        // On Windows each pipe is read on a thread of its own.
        .max_blocking_threads(16_384)
        .thread_keep_alive(Duration::from_millis(500))
        .thread_name("ferrule")
        .enable_all()
        .build()?;
    Ok(running.insert(Box::leak(Box::new(runtime))))
}

/// For code that runs after [`start`] has succeeded.
pub fn get() -> &'static Runtime {
    start().expect("the system refused ferrule a thread or a descriptor")
}

/// Has a worker watch for the caller's next request for a moment. Waking it again would take a third of a quick call.
pub(crate) fn linger() {
    let (start, queue) = (Instant::now(), Handle::current().metrics());
    while queue.global_queue_depth() == 0 && start.elapsed() < Duration::from_micros(30) {
        thread::yield_now();
    }
}

/// Changes at each `fork`. Whatever was made in an earlier generation belongs to the parent.
pub fn generation() -> u64 {
    GENERATION.load(Ordering::Relaxed)
}

pub(crate) fn abandon() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    std::mem::forget(RUNTIME.swap(Arc::default()));
}
