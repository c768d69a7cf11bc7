//! One pipe's text on its way to the launcher's standard output or error.

use std::io::{self, PipeReader, Read};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, ioctl_fionread, retry_on_intr};

/// A line longer than this may be split by another rank's output.
const MAX_LINE: usize = 1 << 20;
/// How long text waits for the end of its line.
const LINE_DELAY: Duration = Duration::from_millis(500);
/// C's stdio writes to a pipe in blocks of this size, wherever the lines end.
const STDIO_BLOCK: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sink {
    Stdout,
    Stderr,
}

impl Sink {
    fn write_all(self, mut bytes: &[u8]) -> Result<(), Errno> {
        let (stdout, stderr) = (io::stdout(), io::stderr());
        let fd = if self == Self::Stdout { stdout.as_fd() } else { stderr.as_fd() };
        while !bytes.is_empty() {
            match retry_on_intr(|| rustix::io::write(fd, bytes)) {
                // Whoever shares the file with us may have made it non-blocking.
                Err(Errno::AGAIN) => {
                    retry_on_intr(|| poll(&mut [PollFd::new(&fd, PollFlags::OUT)], None))?;
                }
                written => bytes = &bytes[written?..],
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    Launcher,
    Rank(u32),
}

/// The last line of a file, while it has no line feed.
#[derive(Clone, Copy, Debug)]
pub(super) struct OpenLine {
    writer: (Origin, Sink),
    last_byte: u8,
}

#[derive(Debug)]
pub(super) struct Source {
    pub(super) pipe: PipeReader,
    pub(super) sink: Sink,
    origin: Origin,
    /// What each line starts with.
    prefix: String,
    unfinished_line: Vec<u8>,
    /// When to stop waiting for the end of that line.
    pub(super) due: Option<Instant>,
    pub(super) ended: bool,
}

impl Source {
    pub(super) fn new(pipe: PipeReader, sink: Sink, origin: Origin, prefix: String) -> Self {
        Self { pipe, sink, origin, prefix, unfinished_line: Vec::new(), due: None, ended: false }
    }

    /// Reads what the pipe holds and writes its whole lines; after the `last` read, all of it.
    pub(super) fn forward(&mut self, last: bool, open: &mut Option<OpenLine>) -> Result<(), Errno> {
        let held = ioctl_fionread(&self.pipe)?;
        let text = &mut self.unfinished_line;
        let searched = text.len();
        let read = (&self.pipe).take(held).read_to_end(text);
        // A pipe that polls as readable while it is empty has no writer left.
        self.ended = last || !matches!(read, Ok(1..));
        let fresh = &text[searched..];
        let line_end = fresh.iter().rposition(|byte| b"\n\r".contains(byte));
        // The rest of a line that stdio has cut may be long in coming, and is worth the wait.
        let is_cut = fresh.len().is_multiple_of(STDIO_BLOCK) && fresh.contains(&b'\n');
        let end = match line_end {
            _ if self.ended => text.len(),
            Some(line_end) => searched + line_end + 1,
            None if text.len() > MAX_LINE => text.len(),
            None => 0,
        };
        let written = self.write(end, open);
        if !self.unfinished_line.is_empty() && !is_cut {
            self.due.get_or_insert_with(|| Instant::now() + LINE_DELAY);
        }
        written
    }

    /// Writes the unfinished line if it was due by `now`.
    pub(super) fn flush(&mut self, now: Instant, open: &mut Option<OpenLine>) -> Result<(), Errno> {
        let is_due = self.due.is_some_and(|due| due <= now);
        self.write(if is_due { self.unfinished_line.len() } else { 0 }, open)
    }

    /// Writes the first `end` bytes that are held, to a file whose last line may be `open`.
    fn write(&mut self, end: usize, open: &mut Option<OpenLine>) -> Result<(), Errno> {
        let text = self.unfinished_line.drain(..end);
        let Some(&last_byte) = text.as_slice().last() else { return Ok(()) };
        let writer = (self.origin, self.sink);
        let before =
            std::mem::replace(open, (last_byte != b'\n').then_some(OpenLine { writer, last_byte }));
        self.due = None;
        // Nothing is ever added to a rank's plain output.
        if self.prefix.is_empty() && self.origin != Origin::Launcher {
            return self.sink.write_all(text.as_slice());
        }

        let (mut labelled, mut previous) = match before {
            Some(line) if line.writer == writer => (Vec::new(), line.last_byte),
            Some(_) => (vec![b'\n'], b'\n'),
            None => (Vec::new(), b'\n'),
        };
        for byte in text {
            // A progress bar returns to the start of its line, and would overwrite the label.
            if previous == b'\n' || (previous == b'\r' && byte != b'\n') {
                labelled.extend_from_slice(self.prefix.as_bytes());
            }
            labelled.push(byte);
            previous = byte;
        }
        self.sink.write_all(&labelled)
    }
}
