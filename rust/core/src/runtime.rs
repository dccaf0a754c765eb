//! The one background runtime that serves every connection.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};

use crate::lock::Lock;

static RUNTIME: Lock<Option<&'static Runtime>> = Lock::new(None);
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// Starts the runtime on first use. It is never stopped: its threads hold nothing that an exit must release.
pub fn get() -> &'static Runtime {
    RUNTIME.lock().get_or_insert_with(|| {
        crate::stdio::reserve_descriptors();
        // Half the cores are left to the caller and the servers.
        let workers = std::thread::available_parallelism().map_or(1, |cores| cores.get() / 2).clamp(1, 4);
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
            .build();
        Box::leak(Box::new(runtime.expect("the system refused ferrule a thread or a descriptor")))
    })
}

/// Changes at each `fork`. Whatever was made in an earlier generation belongs to the parent.
pub fn generation() -> u64 {
    GENERATION.load(Ordering::Relaxed)
}

pub(crate) fn abandon() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    *RUNTIME.lock() = None;
}
