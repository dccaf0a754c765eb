//! The stdio transport: one thread, and one write for all that one read brought.

use std::{collections::VecDeque, time::Instant};

use rustix::{
    buffer::spare_capacity,
    event::{PollFd, PollFlags, Timespec, poll},
    io::{Result, read, retry_on_intr, write},
    stdio::{stdin, stdout},
};

use crate::{
    mcp::{Reply, Server},
    pace::Pace,
};

const READ_SIZE: usize = 64 * 1024;

pub fn serve(server: &Server, pace: &Pace) -> Result<()> {
    let (mut input, mut output) = (Vec::new(), Vec::new());
    let mut held: VecDeque<(Instant, Vec<u8>)> = VecDeque::new();
    loop {
        if held.front().map_or(Ok(true), |(due, _)| readable_before(*due))? {
            let scanned = input.len();
            input.reserve(READ_SIZE);
            if retry_on_intr(|| read(stdin(), spare_capacity(&mut input)))? == 0 {
                return Ok(());
            }
            let mut line_start = 0;
            for line_end in memchr::memchr_iter(b'\n', &input[scanned..]).map(|at| scanned + at) {
                let reply_start = output.len();
                let reply = server.answer(&input[line_start..line_end], &mut output);
                if reply != Reply::Nothing {
                    output.push(b'\n');
                }
                if let (Reply::ToolResult, Some(due)) = (reply, pace.due()) {
                    held.push_back((due, output.drain(reply_start..).collect()));
                }
                line_start = line_end + 1;
            }
            input.drain(..line_start);
        }
        while let Some((_, reply)) = held.pop_front_if(|(due, _)| *due <= Instant::now()) {
            output.extend(reply);
        }
        write_all(&output)?;
        output.clear();
    }
}

fn readable_before(deadline: Instant) -> Result<bool> {
    let timeout = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
    Ok(retry_on_intr(|| poll(&mut [PollFd::new(&stdin(), PollFlags::IN)], timeout.as_ref()))? > 0)
}

/// `std::io::Stdout` would search the bytes for newlines, and split the write.
fn write_all(mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[retry_on_intr(|| write(stdout(), bytes))?..];
    }
    Ok(())
}
