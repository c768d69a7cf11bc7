//! Waiting for requests and testing them.

use std::cell::Cell;

use pml::Deadline;

use crate::abi::*;
use crate::error::{Error, Result};
use crate::generalized::Generalized;
use crate::pointer::Ptr;
use crate::request::{self, Found, RequestSlot, complete};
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
    let worker = &runtime::get()?.worker;
    each(
        requests.array(count)?.iter(),
        statuses,
        (
            #[inline(always)]
            |handle: &_, status| complete(worker, handle, status),
            complete_one,
        ),
    )
}

/// For the calls that are not worth a copy of the fast path.
#[inline(never)]
fn complete_one(handle: &Cell<MPI_Request>, status: Ptr<MPI_Status>) -> Result<()> {
    complete(&runtime::get()?.worker, handle, status)
}

/// Fills in the status of a request that is over, and leaves it as it is.
fn peek(handle: &Cell<MPI_Request>, status: Ptr<MPI_Status>) -> Result<()> {
    Found::new(handle.get())?.peek(&runtime::get()?.worker, status)
}

/// [`complete_one`] or [`peek`].
type Action = fn(&Cell<MPI_Request>, Ptr<MPI_Status>) -> Result<()>;

/// Has `action` report on requests in consecutive statuses.
#[inline(always)]
fn each<'call>(
    mut handles: impl Iterator<Item = &'call Cell<MPI_Request>>,
    statuses: Ptr<MPI_Status>,
    (action, after_error): (impl Fn(&Cell<MPI_Request>, Ptr<MPI_Status>) -> Result<()>, Action),
) -> Result<()> {
    let mut done = 0;
    while let Some(handle) = handles.next() {
        if let Err(error) = action(handle, statuses.at(done)) {
            return Err(report_rest(error, done, handles, statuses, after_error));
        }
        done += 1;
    }
    Ok(())
}

/// Request number `failed` had an error, so every status must now say how its own went.
#[cold]
#[inline(never)]
fn report_rest<'call>(
    error: Error,
    failed: usize,
    rest: impl Iterator<Item = &'call Cell<MPI_Request>>,
    statuses: Ptr<MPI_Status>,
    action: Action,
) -> Error {
    // The rest may never finish now, and must not hold up the end of the job.
    if error.is_fatal() || error.code() == MPI_ERR_REQUEST {
        return error;
    }
    let rest = rest.zip(failed + 1..).map(|(handle, at)| action(handle, statuses.at(at)));
    let rest = rest.map(|outcome| outcome.map_or_else(|error| error.code(), |()| MPI_SUCCESS));
    let classes = std::iter::repeat_n(MPI_SUCCESS, failed).chain([error.code()]).chain(rest);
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
    test_one(request.cell()?, flag, status, complete_one)
}

fn test_one(
    handle: &Cell<MPI_Request>,
    flag: Ptr<c_int>,
    status: Ptr<MPI_Status>,
    action: Action,
) -> Result<()> {
    let (worker, flag) = (&runtime::get()?.worker, flag.cell()?);
    flag.set(Found::new(handle.get())?.test(worker)?.into());
    if flag.get() == 0 { Ok(()) } else { action(handle, status) }
}

pub(crate) fn testall(
    count: c_int,
    requests: Ptr<MPI_Request>,
    flag: Ptr<c_int>,
    statuses: Ptr<MPI_Status>,
) -> Result<()> {
    all(requests.array(count)?, flag, statuses, complete_one)
}

fn all(
    handles: Handles<'_>,
    flag: Ptr<c_int>,
    statuses: Ptr<MPI_Status>,
    action: Action,
) -> Result<()> {
    let (worker, flag) = (&runtime::get()?.worker, flag.cell()?);
    flag.set(0);
    for handle in handles {
        if !Found::new(handle.get())?.test(worker)? {
            return Ok(());
        }
    }
    flag.set(1);
    each(handles.iter(), statuses, (action, action))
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

/// Has `action` deal with one request, and says through `flag` whether there is nothing more to
/// wait for.
fn any(
    handles: Handles<'_>,
    until: Deadline,
    index: Ptr<c_int>,
    flag: &Cell<c_int>,
    status: Ptr<MPI_Status>,
    action: Action,
) -> Result<()> {
    let index = index.cell()?;
    index.set(MPI_UNDEFINED);
    let found = find_over(handles, std::slice::from_ref(index), until)?;
    flag.set((found != Some(0)).into());
    match found {
        None => status.set_unless_null(MPI_Status::EMPTY),
        Some(0) => {}
        Some(_) => action(&handles[index.get() as usize], status)?,
    }
    Ok(())
}

pub(crate) fn waitany(
    count: c_int,
    requests: Ptr<MPI_Request>,
    index: Ptr<c_int>,
    status: Ptr<MPI_Status>,
) -> Result<()> {
    any(requests.array(count)?, Deadline::Never, index, &Cell::new(0), status, complete_one)
}

pub(crate) fn testany(
    count: c_int,
    requests: Ptr<MPI_Request>,
    index: Ptr<c_int>,
    flag: Ptr<c_int>,
    status: Ptr<MPI_Status>,
) -> Result<()> {
    any(requests.array(count)?, Deadline::Now, index, flag.cell()?, status, complete_one)
}

fn some(
    handles: Handles<'_>,
    until: Deadline,
    count: Ptr<c_int>,
    indices: Ptr<c_int>,
    statuses: Ptr<MPI_Status>,
    action: Action,
) -> Result<()> {
    let indices = indices.array(handles.len() as c_int)?;
    count.set(MPI_UNDEFINED)?;
    let Some(found) = find_over(handles, indices, until)? else { return Ok(()) };
    count.set(found as c_int)?;
    each(indices[..found].iter().map(|at| &handles[at.get() as usize]), statuses, (action, action))
}

pub(crate) fn waitsome(
    incount: c_int,
    requests: Ptr<MPI_Request>,
    outcount: Ptr<c_int>,
    indices: Ptr<c_int>,
    statuses: Ptr<MPI_Status>,
) -> Result<()> {
    some(requests.array(incount)?, Deadline::Never, outcount, indices, statuses, complete_one)
}

pub(crate) fn testsome(
    incount: c_int,
    requests: Ptr<MPI_Request>,
    outcount: Ptr<c_int>,
    indices: Ptr<c_int>,
    statuses: Ptr<MPI_Status>,
) -> Result<()> {
    some(requests.array(incount)?, Deadline::Now, outcount, indices, statuses, complete_one)
}

pub(crate) fn request_get_status(
    request: MPI_Request,
    flag: Ptr<c_int>,
    status: Ptr<MPI_Status>,
) -> Result<()> {
    test_one(&Cell::new(request), flag, status, peek)
}

pub(crate) fn request_get_status_all(
    count: c_int,
    requests: Ptr<MPI_Request>,
    flag: Ptr<c_int>,
    statuses: Ptr<MPI_Status>,
) -> Result<()> {
    all(requests.array(count)?, flag, statuses, peek)
}

pub(crate) fn request_get_status_any(
    count: c_int,
    requests: Ptr<MPI_Request>,
    index: Ptr<c_int>,
    flag: Ptr<c_int>,
    status: Ptr<MPI_Status>,
) -> Result<()> {
    any(requests.array(count)?, Deadline::Now, index, flag.cell()?, status, peek)
}

pub(crate) fn request_get_status_some(
    incount: c_int,
    requests: Ptr<MPI_Request>,
    outcount: Ptr<c_int>,
    indices: Ptr<c_int>,
    statuses: Ptr<MPI_Status>,
) -> Result<()> {
    some(requests.array(incount)?, Deadline::Now, outcount, indices, statuses, peek)
}

pub(crate) fn cancel(request: Ptr<MPI_Request>) -> Result<()> {
    let worker = &runtime::get()?.worker;
    Found::new(request.get()?)?.cancel(worker)
}

pub(crate) fn request_free(request: Ptr<MPI_Request>) -> Result<()> {
    request::free(&runtime::get()?.worker, request.cell()?)
}

pub(crate) fn grequest_start(
    query: Address,
    free: Address,
    cancel: Address,
    state: Address,
    request: Ptr<MPI_Request>,
) -> Result<()> {
    let (comm, generalized) =
        (runtime::comm(MPI_COMM_SELF)?, Generalized::new(query, free, cancel, state));
    RequestSlot::new(request).map(|slot| slot.put_generalized(comm, generalized))
}

pub(crate) fn grequest_complete(request: MPI_Request) -> Result<()> {
    request::complete_generalized(&runtime::get()?.worker, request)
}
