//! Lets a thread that is about to send many requests write each server's share in one system call.
//!
//! A lone request is never held back. This is for the requests that a batch of replies sets off.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::outbox::Outbox;
use crate::lock::Lock;
use crate::runtime;

/// The gathering thread runs the user's code, which may block it.
const LONGEST_HOLD: Duration = Duration::from_millis(25);

thread_local! {
    static FRAMES_A_WRITE: Cell<usize> = const { Cell::new(1) };
    static GATHERED: RefCell<Arc<Lock<Gathered>>> = RefCell::default();
}

#[derive(Default)]
struct Gathered {
    outboxes: Vec<Arc<Outbox>>,
    /// One for the thread: a timer for each outbox would cost a tenth more CPU with 100 servers.
    has_timer: bool,
}

impl Gathered {
    fn write(&mut self) {
        self.outboxes.drain(..).for_each(|outbox| outbox.write_gathered());
    }
}

/// From now until [`end`], what this thread sends waits in its outbox, until `frames` are there. The server then
/// works on those while more are made.
pub fn begin(frames: usize) {
    FRAMES_A_WRITE.set(frames);
}

/// Writes what has been gathered. The thread must call it before it waits for anything.
pub fn end() {
    FRAMES_A_WRITE.set(1);
    GATHERED.with_borrow(|gathered| gathered.lock().write());
}

/// The parent's timer does not run here, and may have been holding the lock.
pub fn after_fork() {
    std::mem::forget(GATHERED.take());
}

pub(super) fn frames_a_write() -> usize {
    FRAMES_A_WRITE.get()
}

/// Promises to write `outbox` at the end, or when it has waited too long.
pub(super) fn enlist(outbox: &Weak<Outbox>) {
    GATHERED.with_borrow(|shared| {
        let mut gathered = shared.lock();
        if gathered.outboxes.last().is_none_or(|last| Arc::as_ptr(last) != outbox.as_ptr()) {
            gathered.outboxes.extend(outbox.upgrade());
        }
        if !std::mem::replace(&mut gathered.has_timer, true) {
            runtime::get().spawn(write_later(shared.clone()));
        }
    });
}

async fn write_later(gathered: Arc<Lock<Gathered>>) {
    tokio::time::sleep(LONGEST_HOLD).await;
    let mut gathered = gathered.lock();
    gathered.has_timer = false;
    gathered.write();
}
