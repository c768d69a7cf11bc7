//! Forwarding the ranks' output in whole lines.
//!
//! Ranks write straight to a terminal, so that they can tell it is one. Any other destination gets
//! a pipe from each rank. A thread does the copying, so a reader that stalls holds up the ranks
//! that write, but never the supervisor.

use std::fmt::Display;
use std::io::{self, IsTerminal, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::process::Command;
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread, retry_on_intr};

/// A line longer than this may be split by another rank's output.
const MAX_LINE: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sink {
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

#[derive(Debug)]
struct Source {
    pipe: PipeReader,
    sink: Sink,
    unfinished_line: Vec<u8>,
    ended: bool,
    origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Origin {
    Launcher,
    /// A rank's stream that goes to the same file as the launcher's notes.
    RankBesideNotes,
    RankElsewhere,
}

impl Source {
    /// Reads what the pipe holds and writes its whole lines; after the `last` read, all of it.
    /// `mid_line` is whether a rank has left a line unfinished where the notes go.
    fn forward(&mut self, last: bool, mid_line: &mut bool) -> Result<(), Errno> {
        let held = ioctl_fionread(&self.pipe)?;
        let text = &mut self.unfinished_line;
        let searched = text.len();
        let read = (&self.pipe).take(held).read_to_end(text);
        // A pipe that polls as readable while it is empty has no writer left.
        self.ended = last || !matches!(read, Ok(1..));
        let end = match text[searched..].iter().rposition(|byte| b"\n\r".contains(byte)) {
            _ if self.ended => text.len(),
            Some(line_end) => searched + line_end + 1,
            None if text.len() > MAX_LINE => text.len(),
            None => 0,
        };
        if let Some(&final_byte) = text[..end].last() {
            if self.origin == Origin::Launcher && *mid_line {
                self.sink.write_all(b"\n")?;
            }
            if self.origin != Origin::RankElsewhere {
                *mid_line = final_byte != b'\n';
            }
        }
        self.sink.write_all(text.drain(..end).as_slice())
    }
}

/// The pipes, while ranks are being started.
#[derive(Debug)]
pub(super) struct Pipes {
    sources: Vec<Source>,
    /// Both streams go to one file, so one pipe keeps a rank's lines in order.
    merged: bool,
    notes: (PipeReader, PipeWriter),
    done: (PipeReader, PipeWriter),
}

impl Pipes {
    pub(super) fn new() -> io::Result<Self> {
        let identity = |fd| rustix::fs::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
        let merged = identity(io::stdout().as_fd())? == identity(io::stderr().as_fd())?;
        let notes = io::pipe()?;
        ioctl_fionbio(&notes.1, true)?;
        Ok(Self { sources: Vec::new(), merged, notes, done: io::pipe()? })
    }

    pub(super) fn attach(&mut self, rank: &mut Command) -> io::Result<()> {
        if !io::stdout().is_terminal() {
            let pipe = self.pipe_to(Sink::Stdout)?;
            if self.merged {
                rank.stderr(pipe.try_clone()?);
            }
            rank.stdout(pipe);
        }
        if !io::stderr().is_terminal() && !self.merged {
            rank.stderr(self.pipe_to(Sink::Stderr)?);
        }
        Ok(())
    }

    pub(super) fn forward(self) -> io::Result<Output> {
        let Self { mut sources, notes, done, .. } = self;
        // Last, so that a note about a rank follows that rank's last words.
        sources.push(source(notes.0, Sink::Stderr, Origin::Launcher));
        let thread = thread::Builder::new().name("output".to_owned()).spawn(move || {
            let _closed_on_return = done.1;
            copy(sources)
        })?;
        Ok(Output { notes: Some(notes.1), done: done.0, thread })
    }

    fn pipe_to(&mut self, sink: Sink) -> io::Result<PipeWriter> {
        let (reader, writer) = io::pipe()?;
        let beside_notes = self.merged || sink == Sink::Stderr;
        let origin = if beside_notes { Origin::RankBesideNotes } else { Origin::RankElsewhere };
        self.sources.push(source(reader, sink, origin));
        Ok(writer)
    }
}

fn source(pipe: PipeReader, sink: Sink, origin: Origin) -> Source {
    Source { pipe, sink, unfinished_line: Vec::new(), ended: false, origin }
}

/// Copies until the last source, the launcher's own, ends.
fn copy(mut sources: Vec<Source>) -> Result<(), Errno> {
    let mut result = Ok(());
    let (mut broken, mut mid_line) = (Vec::new(), false);
    loop {
        let mut fds: Vec<_> = sources.iter().map(|s| PollFd::new(&s.pipe, PollFlags::IN)).collect();
        retry_on_intr(|| poll(&mut fds, None))?;
        let events: Vec<_> = fds.iter().map(PollFd::revents).collect();
        let last = events.last().is_none_or(|notes| notes.contains(PollFlags::HUP));
        for (source, events) in sources.iter_mut().zip(events) {
            if (last || !events.is_empty())
                && let Err(errno) = source.forward(last, &mut mid_line)
            {
                broken.push(source.sink);
                // A reader that has seen enough, like `head`, is not a failure of ours.
                result = result.and(if errno == Errno::PIPE { Ok(()) } else { Err(errno) });
            }
        }
        if last {
            return result;
        }
        // Ranks that write to a broken sink get the `SIGPIPE` they would have had without us.
        let notes = sources.pop();
        sources.retain(|source| !source.ended && !broken.contains(&source.sink));
        sources.extend(notes);
    }
}

/// The thread at work. Its descriptor turns readable once everything has been written.
#[derive(Debug)]
pub(super) struct Output {
    notes: Option<PipeWriter>,
    done: PipeReader,
    thread: JoinHandle<Result<(), Errno>>,
}

impl Output {
    /// Tells the user something, on standard error.
    pub(super) fn note(&mut self, message: impl Display) {
        if let Some(notes) = &mut self.notes {
            // The pipe fills only when nobody is reading what we write.
            let _ = notes.write_all(format!("tagwire: {message}\n").as_bytes());
        }
    }

    /// Has the thread write what the pipes hold now, and stop.
    pub(super) fn close(&mut self) {
        self.notes = None;
    }

    /// Waits for the thread, and says whether any output was lost.
    pub(super) fn join(mut self) -> io::Result<()> {
        self.close();
        Ok(self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
    }
}

impl AsFd for Output {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.done.as_fd()
    }
}
