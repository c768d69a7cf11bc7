//! Waiting for requests and testing them.

use std::cell::Cell;

use pml::Deadline;

use crate::abi::*;
use crate::error::{Error, Result, ensure};
use crate::pointer::Ptr;
use crate::request::{self, Request, SENT, complete};
use crate::runtime;

type Handles<'call> = &'call [Cell<MPI_Request>];

#[inline(always)]
pub(crate) fn wait(request: Ptr<MPI_Request>, status: Ptr<MPI_Status>) -> Result<()> {
    complete(runtime::get()?, request.cell()?, status)
}

#[inline(always)]
pub(crate) fn waitall(
    count: c_int,
    requests: Ptr<MPI_Request>,
    statuses: Ptr<MPI_Status>,
) -> Result<()> {
    complete_each(requests.array(count)?.iter(), statuses)
}

/// For the calls that are not worth a copy of the fast path.
#[inline(never)]
fn complete_one(handle: &Cell<MPI_Request>, status: Ptr<MPI_Status>) -> Result<()> {
    complete(runtime::get()?, handle, status)
}

/// Completes requests into consecutive statuses.
#[inline(always)]
fn complete_each<'call>(
    mut handles: impl Iterator<Item = &'call Cell<MPI_Request>>,
    statuses: Ptr<MPI_Status>,
) -> Result<()> {
    let (runtime, mut done) = (runtime::get()?, 0);
    while let Some(handle) = handles.next() {
        if let Err(error) = complete(runtime, handle, statuses.at(done)) {
            return Err(complete_rest(error, done, handles, statuses));
        }
        done += 1;
    }
    Ok(())
}

/// Request number `failed` had an error, so every status must now say how its own went.
#[cold]
#[inline(never)]
fn complete_rest<'call>(
    error: Error,
    failed: usize,
    rest: impl Iterator<Item = &'call Cell<MPI_Request>>,
    statuses: Ptr<MPI_Status>,
) -> Error {
    // The rest may never finish now, and must not hold up the end of the job.
    if error.is_fatal() || error.class() == MPI_ERR_REQUEST {
        return error;
    }
    let rest = rest.zip(failed + 1..).map(|(handle, at)| complete_one(handle, statuses.at(at)));
    let rest = rest.map(|outcome| outcome.map_or_else(|error| error.class(), |()| MPI_SUCCESS));
    let classes = std::iter::repeat_n(MPI_SUCCESS, failed).chain([error.class()]).chain(rest);
    for (at, error) in classes.enumerate() {
        if let Some(status) = statuses.at(at).optional() {
            status.set(MPI_Status { error, ..status.get() });
        }
    }
    error.in_status()
}

/// Makes progress on a request, and says whether completing it would return at once.
fn is_over(handle: MPI_Request) -> Result<bool> {
    let request = Request::find(handle)?;
    Ok(request.is_none_or(|it| it.transfer().is_none_or(|it| it.wait_until(Deadline::Now))))
}

pub(crate) fn test(
    request: Ptr<MPI_Request>,
    flag: Ptr<c_int>,
    status: Ptr<MPI_Status>,
) -> Result<()> {
    runtime::get()?;
    let (handle, flag) = (request.cell()?, flag.cell()?);
    flag.set(is_over(handle.get())?.into());
    if flag.get() == 0 { Ok(()) } else { complete_one(handle, status) }
}

pub(crate) fn testall(
    count: c_int,
    requests: Ptr<MPI_Request>,
    flag: Ptr<c_int>,
    statuses: Ptr<MPI_Status>,
) -> Result<()> {
    runtime::get()?;
    let (handles, flag) = (requests.array(count)?, flag.cell()?);
    flag.set(0);
    for handle in handles {
        if !is_over(handle.get())? {
            return Ok(());
        }
    }
    flag.set(1);
    complete_each(handles.iter(), statuses)
}

/// The positions of up to `most` active requests that are over, once there are any or the deadline
/// has passed. `None` if no request is active.
fn finished(handles: Handles<'_>, most: usize, until: Deadline) -> Result<Option<Vec<usize>>> {
    let worker = &runtime::get()?.worker;
    let mut active = Vec::new();
    for (at, handle) in handles.iter().enumerate() {
        match Request::find(handle.get())? {
            Some(request) if request.transfer().is_some() => active.push((at, Some(request))),
            None if handle.get() == SENT => active.push((at, None)),
            _ => {}
        }
    }
    // A wait makes no progress once anything is over, so a caller that always brings a short send
    // along would never see its receives finish.
    if active.len() > 1 {
        worker.progress();
    }
    let transfers =
        || active.iter().map(|(at, it)| (*at, it.as_ref().and_then(|it| it.transfer())));
    while !active.is_empty() {
        // A send-receive is two operations, so it may need a second wait.
        if let Some(pending) = transfers().map(|(_, it)| it?.pending()).collect::<Option<Vec<_>>>()
        {
            worker.wait_any(&pending, until)?;
        }
        let over = transfers().filter(|(_, it)| it.is_none_or(|it| it.outcome().is_some()));
        let over: Vec<_> = over.map(|(at, _)| at).take(most).collect();
        if !over.is_empty() || until == Deadline::Now {
            return Ok(Some(over));
        }
    }
    Ok(None)
}

/// Completes one request, and says through `flag` whether there is nothing more to wait for.
fn any(
    handles: Handles<'_>,
    until: Deadline,
    index: Ptr<c_int>,
    flag: &Cell<c_int>,
    status: Ptr<MPI_Status>,
) -> Result<()> {
    index.set(MPI_UNDEFINED)?;
    let finished = finished(handles, 1, until)?;
    flag.set(finished.as_ref().is_none_or(|over| !over.is_empty()).into());
    match finished.as_deref() {
        None => status.set_unless_null(MPI_Status::EMPTY),
        Some([]) => {}
        Some(&[at, ..]) => {
            index.set(at as c_int).and_then(|()| complete_one(&handles[at], status))?
        }
    }
    Ok(())
}

pub(crate) fn waitany(
    count: c_int,
    requests: Ptr<MPI_Request>,
    index: Ptr<c_int>,
    status: Ptr<MPI_Status>,
) -> Result<()> {
    any(requests.array(count)?, Deadline::Never, index, &Cell::new(0), status)
}

pub(crate) fn testany(
    count: c_int,
    requests: Ptr<MPI_Request>,
    index: Ptr<c_int>,
    flag: Ptr<c_int>,
    status: Ptr<MPI_Status>,
) -> Result<()> {
    any(requests.array(count)?, Deadline::Now, index, flag.cell()?, status)
}

fn some(
    handles: Handles<'_>,
    until: Deadline,
    count: Ptr<c_int>,
    indices: Ptr<c_int>,
    statuses: Ptr<MPI_Status>,
) -> Result<()> {
    let indices = indices.array(handles.len() as c_int)?;
    count.set(MPI_UNDEFINED)?;
    let Some(over) = finished(handles, handles.len(), until)? else { return Ok(()) };
    count.set(over.len() as c_int)?;
    indices.iter().zip(&over).for_each(|(index, &at)| index.set(at as c_int));
    complete_each(over.iter().map(|&at| &handles[at]), statuses)
}

pub(crate) fn waitsome(
    incount: c_int,
    requests: Ptr<MPI_Request>,
    outcount: Ptr<c_int>,
    indices: Ptr<c_int>,
    statuses: Ptr<MPI_Status>,
) -> Result<()> {
    some(requests.array(incount)?, Deadline::Never, outcount, indices, statuses)
}

pub(crate) fn testsome(
    incount: c_int,
    requests: Ptr<MPI_Request>,
    outcount: Ptr<c_int>,
    indices: Ptr<c_int>,
    statuses: Ptr<MPI_Status>,
) -> Result<()> {
    some(requests.array(incount)?, Deadline::Now, outcount, indices, statuses)
}

pub(crate) fn request_get_status(
    request: MPI_Request,
    flag: Ptr<c_int>,
    status: Ptr<MPI_Status>,
) -> Result<()> {
    runtime::get()?;
    flag.set(1)?;
    match Request::find(request)? {
        Some(request) => flag.set(request.peek(status)?.into()),
        None => complete_one(&Cell::new(request), status),
    }
}

pub(crate) fn cancel(request: Ptr<MPI_Request>) -> Result<()> {
    runtime::get()?;
    let handle = request.get()?;
    ensure!(handle != MPI_REQUEST_NULL, MPI_ERR_REQUEST, "the request is null");
    Request::find(handle)?.map_or(Ok(()), |request| request.cancel())
}

pub(crate) fn request_free(request: Ptr<MPI_Request>) -> Result<()> {
    runtime::get()?;
    request::free(request.cell()?)
}
