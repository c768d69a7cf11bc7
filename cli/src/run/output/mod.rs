//! Forwarding the ranks' output in whole lines.
//!
//! Ranks write straight to a terminal, so that they can tell it is one. Any other destination gets
//! a pipe from each rank, as does output that is to be labelled. A thread does the copying, so a
//! reader that stalls holds up the ranks that write, but never the supervisor.

mod source;

use std::fmt::Display;
use std::io::{self, IsTerminal, PipeReader, PipeWriter, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::process::Command;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionbio, retry_on_intr};

use self::source::{Origin, Sink, Source};

/// What to put before each line of a rank's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Label {
    None,
    /// As MPICH's `-l` does.
    Rank,
    /// As Open MPI's `--tag-output` does.
    RankAndStream,
}

/// The pipes, while ranks are being started.
#[derive(Debug)]
pub(super) struct Pipes {
    sources: Vec<Source>,
    label: Label,
    /// Both streams go to one file.
    merged: bool,
    notes: (PipeReader, PipeWriter),
    done: (PipeReader, PipeWriter),
}

impl Pipes {
    pub(super) fn new(label: Label) -> io::Result<Self> {
        let identity = |fd| rustix::fs::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
        let merged = identity(io::stdout().as_fd())? == identity(io::stderr().as_fd())?;
        let notes = io::pipe()?;
        ioctl_fionbio(&notes.1, true)?;
        Ok(Self { sources: Vec::new(), label, merged, notes, done: io::pipe()? })
    }

    pub(super) fn attach(&mut self, rank: u32, command: &mut Command) -> io::Result<()> {
        let is_labelled = self.label != Label::None;
        // One pipe keeps a rank's lines in order, but hides which stream each was written to.
        let one_pipe = self.merged && self.label != Label::RankAndStream;
        if is_labelled || !io::stdout().is_terminal() {
            let pipe = self.pipe_to(Sink::Stdout, rank)?;
            if one_pipe {
                command.stderr(pipe.try_clone()?);
            }
            command.stdout(pipe);
        }
        if (is_labelled || !io::stderr().is_terminal()) && !one_pipe {
            command.stderr(self.pipe_to(Sink::Stderr, rank)?);
        }
        Ok(())
    }

    pub(super) fn forward(self) -> io::Result<Output> {
        let Self { mut sources, merged, notes, done, .. } = self;
        // Last, so that a note about a rank follows that rank's last words.
        sources.push(Source::new(notes.0, Sink::Stderr, Origin::Launcher, String::new()));
        let thread = thread::Builder::new().name("output".to_owned()).spawn(move || {
            let _closed_on_return = done.1;
            copy(sources, merged)
        })?;
        Ok(Output { notes: Some(notes.1), done: done.0, thread })
    }

    fn pipe_to(&mut self, sink: Sink, rank: u32) -> io::Result<PipeWriter> {
        let (reader, writer) = io::pipe()?;
        let prefix = match (self.label, sink) {
            (Label::None, _) => String::new(),
            (Label::Rank, _) => format!("[{rank}] "),
            (Label::RankAndStream, Sink::Stdout) => format!("[1,{rank}]<stdout>: "),
            (Label::RankAndStream, Sink::Stderr) => format!("[1,{rank}]<stderr>: "),
        };
        self.sources.push(Source::new(reader, sink, Origin::Rank(rank), prefix));
        Ok(writer)
    }
}

/// Copies until the last source, the launcher's own, ends.
fn copy(mut sources: Vec<Source>, merged: bool) -> Result<(), Errno> {
    let mut result = Ok(());
    let (mut broken, mut open_lines) = (Vec::new(), [None; 2]);
    loop {
        let mut fds: Vec<_> = sources.iter().map(|s| PollFd::new(&s.pipe, PollFlags::IN)).collect();
        let due = sources.iter().filter_map(|source| source.due).min();
        let left = due.map(|due| due.saturating_duration_since(Instant::now()));
        let timeout = left.and_then(|left| Timespec::try_from(left).ok());
        retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
        // Time that is spent on a slow reader from here on does not count against a line.
        let now = Instant::now();
        let events: Vec<_> = fds.iter().map(PollFd::revents).collect();
        let last = events.last().is_none_or(|notes| notes.contains(PollFlags::HUP));
        for (source, events) in sources.iter_mut().zip(events) {
            let open = &mut open_lines[usize::from(source.sink == Sink::Stderr && !merged)];
            let is_ready = last || !events.is_empty();
            let forwarded = if is_ready { source.forward(last, open) } else { Ok(()) };
            if let Err(errno) = forwarded.and_then(|()| source.flush(now, open)) {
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
