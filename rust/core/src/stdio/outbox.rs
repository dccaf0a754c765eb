//! Writes to a server's stdin: on the calling thread while the pipe has room, else from the runtime, in order.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker, ready};

use tokio::io::AsyncWrite;
use tokio::sync::SetOnce;

use super::gather;
use super::sys::Stdin;
use crate::lock::Lock;
use crate::rpc::{Frame, Wire, Withdrawn};

/// A server that asks and never reads gets no more answers than this queued for it.
const MOST_WAITING_NOTICE_BYTES: usize = 16 << 20;
const MOST_FRAMES_A_WRITE: usize = 64;
/// Past this the copying costs more than the system call, and the server may as well start on it.
const LARGEST_GATHERED: usize = 16 << 10;

pub struct Outbox {
    this: Weak<Self>,
    queue: Lock<Queue>,
    pub closing: SetOnce<()>,
}

/// A request's place is its id, so that it can be found and withdrawn. A notice follows all that was sent before it.
type Place = (u64, u64);
/// The place of a frame that is partly written.
const BEGUN: Place = (0, 0);

#[derive(Default)]
struct Queue {
    pipe: Option<Stdin>,
    backlog: BTreeMap<Place, Frame>,
    /// The highest id so far, and how many notices there have been.
    last_place: Place,
    /// How much of the first frame is in the pipe. A begun frame is always finished, so frames never interleave.
    written: usize,
    notice_bytes: usize,
    flusher: Option<Waker>,
}

impl Outbox {
    pub fn new(pipe: Stdin) -> Arc<Self> {
        let queue = Lock::new(Queue { pipe: Some(pipe), ..Queue::default() });
        Arc::new_cyclic(|this| Self { this: this.clone(), queue, closing: SetOnce::new() })
    }

    /// Writes the backlog whenever there is one. Returns only when the pipe breaks.
    pub async fn flush(&self) -> io::Result<()> {
        poll_fn(|context| {
            let mut queue = self.queue.lock();
            queue.flusher = Some(context.waker().clone());
            while let Some(written) =
                queue.write(|pipe, parts| Pin::new(&mut pipe.writer).poll_write_vectored(context, parts))
            {
                queue.advance(ready!(written)?);
            }
            Poll::Pending
        })
        .await
    }

    pub fn write_gathered(&self) {
        self.queue.lock().write_now();
    }

    /// Gives the server its end of input.
    pub fn hang_up(&self) {
        self.queue.lock().pipe = None;
    }
}

impl Queue {
    /// Offers `write` the start of the backlog, if there is one and a pipe for it.
    fn write<T>(&mut self, write: impl FnOnce(&mut Stdin, &[IoSlice]) -> T) -> Option<T> {
        let mut parts = [IoSlice::new(&[]); MOST_FRAMES_A_WRITE];
        let count =
            parts.iter_mut().zip(self.backlog.values()).map(|(part, frame)| *part = IoSlice::new(&frame.body)).count();
        parts[..count].first_mut()?.advance(self.written);
        Some(write(self.pipe.as_mut()?, &parts[..count]))
    }

    /// Writes what fits, and leaves the rest to the runtime.
    fn write_now(&mut self) {
        while let Some(written) = self.write(Stdin::write_now) {
            if written == 0 {
                return self.flusher.take().map_or((), Waker::wake);
            }
            self.advance(written);
        }
    }

    fn advance(&mut self, written: usize) {
        self.written += written;
        while self.written > 0
            && let Some((_, frame)) = self.backlog.pop_first()
        {
            if self.written < frame.body.len() {
                self.backlog.insert(BEGUN, frame);
                return;
            }
            self.written -= frame.body.len();
            self.notice_bytes -= notice_bytes(&frame);
        }
    }

    fn push(&mut self, frame: Frame) {
        let (newest, notices) = self.last_place;
        self.last_place = frame.id.map_or((newest, notices + 1), |id| (newest.max(id), notices));
        self.notice_bytes += notice_bytes(&frame);
        self.backlog.insert(frame.id.map_or(self.last_place, |id| (id, 0)), frame);
    }
}

impl Wire for Outbox {
    fn send(&self, mut frame: Frame) {
        frame.body.push(b'\n');
        let frames = if frame.body.len() < LARGEST_GATHERED { gather::frames_a_write() } else { 1 };
        let mut queue = self.queue.lock();
        if frame.id.is_none() && queue.notice_bytes > MOST_WAITING_NOTICE_BYTES {
            return;
        }
        queue.push(frame);
        if queue.backlog.len().is_multiple_of(frames) {
            return queue.write_now();
        }
        drop(queue);
        gather::enlist(&self.this);
    }

    fn withdraw(&self, id: u64) -> Withdrawn {
        self.queue.lock().backlog.remove(&(id, 0)).map_or(Withdrawn::Sent, |_| Withdrawn::NeverSent)
    }

    fn close(&self) {
        _ = self.closing.set(());
    }
}

fn notice_bytes(frame: &Frame) -> usize {
    if frame.id.is_none() { frame.body.len() } else { 0 }
}
