//! Writes to a server's stdin: on the calling thread while the pipe has room, else from the runtime, in order.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Poll, Waker, ready};

use tokio::io::AsyncWrite;
use tokio::sync::SetOnce;

use super::sys::Stdin;
use crate::lock::Lock;
use crate::rpc::{Frame, Wire, Withdrawn};

/// A server that asks and never reads gets no more answers than this queued for it.
const MOST_WAITING_NOTICE_BYTES: usize = 16 << 20;

pub struct Outbox {
    queue: Lock<Queue>,
    pub closing: SetOnce<()>,
}

#[derive(Default)]
struct Queue {
    pipe: Option<Stdin>,
    backlog: VecDeque<Frame>,
    /// How much of the first frame is in the pipe. A begun frame is always finished, so frames never interleave.
    written: usize,
    notice_bytes: usize,
    flusher: Option<Waker>,
}

impl Outbox {
    pub fn new(pipe: Stdin) -> Self {
        Self { queue: Lock::new(Queue { pipe: Some(pipe), ..Queue::default() }), closing: SetOnce::new() }
    }

    /// Writes the backlog whenever there is one. Returns only when the pipe breaks.
    pub async fn flush(&self) -> io::Result<()> {
        poll_fn(|context| {
            let queue = &mut *self.queue.lock();
            queue.flusher = Some(context.waker().clone());
            while let (Some(pipe), Some(frame)) = (&mut queue.pipe, queue.backlog.front()) {
                queue.written += ready!(Pin::new(&mut pipe.writer).poll_write(context, &frame.body[queue.written..]))?;
                if queue.written == frame.body.len() {
                    queue.notice_bytes -= notice_bytes(frame);
                    queue.written = 0;
                    queue.backlog.pop_front();
                }
            }
            Poll::Pending
        })
        .await
    }

    /// Gives the server its end of input.
    pub fn hang_up(&self) {
        self.queue.lock().pipe = None;
    }
}

impl Wire for Outbox {
    fn send(&self, mut frame: Frame) {
        frame.body.push(b'\n');
        let queue = &mut *self.queue.lock();
        if let (Some(pipe), true) = (&mut queue.pipe, queue.backlog.is_empty()) {
            match pipe.write_now(&frame.body) {
                written if written == frame.body.len() => return,
                written => queue.written = written,
            }
        } else if frame.id.is_none() && queue.notice_bytes > MOST_WAITING_NOTICE_BYTES {
            return;
        }
        queue.notice_bytes += notice_bytes(&frame);
        queue.backlog.push_back(frame);
        if let Some(flusher) = queue.flusher.take() {
            flusher.wake();
        }
    }

    fn withdraw(&self, id: u64) -> Withdrawn {
        let mut queue = self.queue.lock();
        match queue.backlog.iter().position(|frame| frame.id == Some(id)) {
            Some(place) if place > 0 || queue.written == 0 => {
                queue.backlog.remove(place);
                Withdrawn::NeverSent
            }
            _ => Withdrawn::Sent,
        }
    }

    fn close(&self) {
        _ = self.closing.set(());
    }
}

fn notice_bytes(frame: &Frame) -> usize {
    if frame.id.is_none() { frame.body.len() } else { 0 }
}
