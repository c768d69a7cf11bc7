//! Waiting for requests and testing them.

use std::cell::Cell;

use pml::Deadline;

use crate::abi::*;
use crate::error::{Error, Result};
use crate::pointer::Ptr;
use crate::request::{self, Found, complete};
use crate::runtime;
use crate::worker::AnyWorker;

type Handles<'call> = &'call [Cell<MPI_Request>];

#[inline(always)]
pub(crate) fn wait(request: Ptr<MPI_Request>, status: Ptr<MPI_Status>) -> Result<()> {
    complete(&runtime::get()?.worker, request.cell()?, status)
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
    complete(&runtime::get()?.worker, handle, status)
}

/// Completes requests into consecutive statuses.
#[inline(always)]
fn complete_each<'call>(
    mut handles: impl Iterator<Item = &'call Cell<MPI_Request>>,
    statuses: Ptr<MPI_Status>,
) -> Result<()> {
    let (worker, mut done) = (&runtime::get()?.worker, 0);
    while let Some(handle) = handles.next() {
        if let Err(error) = complete(worker, handle, statuses.at(done)) {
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

pub(crate) fn test(
    request: Ptr<MPI_Request>,
    flag: Ptr<c_int>,
    status: Ptr<MPI_Status>,
) -> Result<()> {
    let (worker, handle, flag) = (&runtime::get()?.worker, request.cell()?, flag.cell()?);
    flag.set(Found::new(handle.get())?.test(worker).into());
    if flag.get() == 0 { Ok(()) } else { complete_one(handle, status) }
}

pub(crate) fn testall(
    count: c_int,
    requests: Ptr<MPI_Request>,
    flag: Ptr<c_int>,
    statuses: Ptr<MPI_Status>,
) -> Result<()> {
    let (worker, handles, flag) = (&runtime::get()?.worker, requests.array(count)?, flag.cell()?);
    flag.set(0);
    for handle in handles {
        if !Found::new(handle.get())?.test(worker) {
            return Ok(());
        }
    }
    flag.set(1);
    complete_each(handles.iter(), statuses)
}

/// Fills `indices` with the positions of active requests that are over, once there are any or the
/// deadline has passed, and says how many. `None` if no request is active.
fn find_over(
    handles: Handles<'_>,
    indices: &[Cell<c_int>],
    until: Deadline,
) -> Result<Option<usize>> {
    let worker = &runtime::get()?.worker;
    // This comes first, or a caller that always brings a short send along would never see its
    // receives finish.
    worker.progress();
    loop {
        let completions = worker.completions()?;
        match scan(worker, handles, indices)? {
            Some(0) if until == Deadline::Never => worker.wait_for_completions(completions)?,
            found => return Ok(found),
        }
    }
}

/// The same, without making progress.
fn scan(
    worker: &AnyWorker,
    handles: Handles<'_>,
    indices: &[Cell<c_int>],
) -> Result<Option<usize>> {
    // Most of a set that is being drained is null, which is quicker to see several at a time.
    const GROUP: usize = 16;
    let is_used = |group: Handles<'_>| {
        group.iter().fold(0, |bits, it| bits | (it.get().0 ^ MPI_REQUEST_NULL.0)) != 0
    };
    let mut found = None;
    for (group, first) in
        handles.chunks(GROUP).zip((0_usize..).step_by(GROUP)).filter(|it| is_used(it.0))
    {
        for (handle, at) in group.iter().zip(first..) {
            let Some(is_over) = Found::new(handle.get())?.is_over(worker) else { continue };
            let count = found.get_or_insert(0);
            if is_over {
                indices[*count].set(at as c_int);
                *count += 1;
            }
            if *count == indices.len() {
                return Ok(found);
            }
        }
    }
    Ok(found)
}

/// Completes one request, and says through `flag` whether there is nothing more to wait for.
fn any(
    handles: Handles<'_>,
    until: Deadline,
    index: Ptr<c_int>,
    flag: &Cell<c_int>,
    status: Ptr<MPI_Status>,
) -> Result<()> {
    let index = index.cell()?;
    index.set(MPI_UNDEFINED);
    let found = find_over(handles, std::slice::from_ref(index), until)?;
    flag.set((found != Some(0)).into());
    match found {
        None => status.set_unless_null(MPI_Status::EMPTY),
        Some(0) => {}
        Some(_) => complete_one(&handles[index.get() as usize], status)?,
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
    let Some(found) = find_over(handles, indices, until)? else { return Ok(()) };
    count.set(found as c_int)?;
    complete_each(indices[..found].iter().map(|at| &handles[at.get() as usize]), statuses)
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
    let worker = &runtime::get()?.worker;
    flag.set(1)?;
    let request = Found::new(request)?;
    flag.set((request.test(worker) && request.peek(worker, status)?).into())
}

pub(crate) fn cancel(request: Ptr<MPI_Request>) -> Result<()> {
    let worker = &runtime::get()?.worker;
    Found::new(request.get()?)?.cancel(worker)
}

pub(crate) fn request_free(request: Ptr<MPI_Request>) -> Result<()> {
    request::free(&runtime::get()?.worker, request.cell()?)
}
