//! Lets a thread that is about to send many requests write each server's share in one system call.
//!
//! A lone request is never held back. This is for the requests that a batch of replies sets off.

use std::cell::RefCell;
use std::sync::Arc;

use super::outbox::Outbox;

thread_local! {
    static GATHERING: RefCell<(bool, Vec<Arc<Outbox>>)> = const { RefCell::new((false, Vec::new())) };
}

/// From now until [`end`], what this thread sends waits in its outbox.
pub fn begin() {
    GATHERING.with_borrow_mut(|(active, _)| *active = true);
}

/// Writes what has been gathered. The thread must call it before it waits for anything.
pub fn end() {
    GATHERING.with_borrow_mut(|(active, outboxes)| {
        *active = false;
        outboxes.drain(..).for_each(|outbox| outbox.write_gathered());
    });
}

/// Returns whether this thread is gathering, and if so promises to write `outbox` at the end.
pub(super) fn enlist(outbox: &std::sync::Weak<Outbox>) -> bool {
    GATHERING.with_borrow_mut(|(active, outboxes)| {
        if *active && outboxes.last().is_none_or(|last| Arc::as_ptr(last) != outbox.as_ptr()) {
            outboxes.extend(outbox.upgrade());
        }
        *active
    })
}
