//! Streams and events. Work waits in its queue until somebody insists.

use std::collections::VecDeque;
use std::ops::Range;

use crate::copies::{Copy, Source};
use crate::state::*;

/// A stream's handle, and how much of its work must be done.
type Mark = (usize, usize);

pub(crate) enum Work {
    Copy(Copy),
    Wait(Mark),
}

pub(crate) struct Stream {
    pub(crate) context: usize,
    pub(crate) queue: VecDeque<Work>,
    done: usize,
}

impl Stream {
    pub(crate) fn new(context: usize) -> Self {
        Self { context, queue: VecDeque::new(), done: 0 }
    }
}

pub(crate) struct Event {
    pub(crate) context: usize,
    mark: Option<Mark>,
    asked: u64,
}

impl Sim {
    /// Checks a stream's handle against the current context, and resolves the default streams.
    pub(crate) fn stream(&self, handle: usize) -> Result<usize> {
        let (context, _) = self.current()?;
        let handle = if handle <= 2 { context } else { handle };
        let Some(stream) = self.streams.get(&handle) else { undefined("a destroyed stream") };
        ensure(stream.context == context, INVALID_HANDLE).map(|()| handle)
    }

    fn event(&mut self, handle: usize) -> &mut Event {
        self.events.get_mut(&handle).unwrap_or_else(|| undefined("a destroyed event"))
    }

    pub(crate) fn enqueue(&mut self, stream: usize, work: Work) {
        self.streams.get_mut(&stream).expect("checked by `stream`").queue.push_back(work);
    }

    fn end_of(&self, handle: usize) -> Mark {
        (handle, self.streams.get(&handle).map_or(0, |stream| stream.done + stream.queue.len()))
    }

    fn has_reached(&self, (handle, count): Mark) -> bool {
        self.streams.get(&handle).is_none_or(|stream| stream.done >= count)
    }

    fn run_to(&mut self, mark: Mark) {
        while !self.has_reached(mark) {
            let stream = self.streams.get_mut(&mark.0).expect("not reached");
            stream.done += 1;
            match stream.queue.pop_front().expect("marks lie within the queue") {
                Work::Copy(copy) => self.perform(&copy),
                Work::Wait(other) => self.run_to(other),
            }
        }
    }

    pub(crate) fn finish(&mut self, stream: usize) {
        self.run_to(self.end_of(stream));
    }

    /// Runs `stream` up to its last copy from a function that is nominally synchronous.
    pub(crate) fn finish_synchronous(&mut self, stream: usize) {
        let Stream { queue, done, .. } = &self.streams[&stream];
        let is_one = |work: &Work| matches!(work, Work::Copy(copy) if copy.nominally_synchronous);
        self.run_to((stream, queue.iter().rposition(is_one).map_or(0, |at| done + at + 1)));
    }

    pub(crate) fn finish_context(&mut self, context: usize) {
        let own = self.streams.iter().filter(|(_, stream)| stream.context == context);
        for stream in own.map(|(&handle, _)| handle).collect::<Vec<_>>() {
            self.finish(stream);
        }
    }

    /// Whether a queued copy starts inside `range`.
    pub(crate) fn is_busy(&self, range: Range<usize>) -> bool {
        self.streams.values().flat_map(|stream| &stream.queue).any(|work| match work {
            Work::Copy(Copy { to, .. }) if range.contains(to) => true,
            Work::Copy(Copy { from: Source::At(from), .. }) => range.contains(from),
            _ => false,
        })
    }
}

/// Every stream is non-blocking. The other kind could deadlock behind a program's kernels.
#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<'_, usize>, flags: u32) -> u32 {
    call("cuStreamCreate", |sim| {
        let ((context, _), handle) = (sim.current()?, sim.fresh());
        ensure(flags == 1, NOT_SUPPORTED)?;
        sim.streams.insert(handle, Stream::new(context));
        answer(stream, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: usize) -> u32 {
    call("cuStreamDestroy_v2", |sim| {
        ensure(sim.stream(stream)? == stream, INVALID_HANDLE)?;
        sim.finish(stream);
        sim.streams.remove(&stream);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: usize) -> u32 {
    call("cuStreamSynchronize", |sim| sim.stream(stream).map(|stream| sim.finish(stream)))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: usize, event: usize, _flags: u32) -> u32 {
    call("cuStreamWaitEvent", |sim| {
        let stream = sim.stream(stream)?;
        if let Some(mark) = sim.event(event).mark {
            sim.enqueue(stream, Work::Wait(mark));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<'_, usize>, flags: u32) -> u32 {
    const DISABLE_TIMING: u32 = 2;
    const INTERPROCESS: u32 = 4;
    call("cuEventCreate", |sim| {
        let ((context, _), handle) = (sim.current()?, sim.fresh());
        ensure(
            flags < 8 && flags & (DISABLE_TIMING | INTERPROCESS) != INTERPROCESS,
            INVALID_VALUE,
        )?;
        sim.events.insert(handle, Event { context, mark: None, asked: 0 });
        answer(event, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: usize) -> u32 {
    call("cuEventDestroy_v2", |sim| {
        sim.event(event);
        sim.events.remove(&event);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: usize, stream: usize) -> u32 {
    call("cuEventRecord", |sim| {
        let (mark, (context, _)) = (sim.end_of(sim.stream(stream)?), sim.current()?);
        let event = sim.event(event);
        ensure(event.context == context, INVALID_HANDLE)?;
        (event.mark, event.asked) = (Some(mark), 0);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: usize) -> u32 {
    call("cuEventQuery", |sim| {
        let lag = sim.settings.lag;
        let event = sim.event(event);
        event.asked += 1;
        let (Some(mark), due) = (event.mark, event.asked > lag) else { return Ok(()) };
        if due {
            sim.run_to(mark);
        }
        ensure(sim.has_reached(mark), NOT_READY)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: usize) -> u32 {
    call("cuEventSynchronize", |sim| {
        if let Some(mark) = sim.event(event).mark {
            sim.run_to(mark);
        }
        Ok(())
    })
}
