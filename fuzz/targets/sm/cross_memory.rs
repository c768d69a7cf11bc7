//! Stands in for the system calls that copy between processes.
//!
//! Both endpoints are in this process, so an address that the fuzzer makes up for the peer would
//! be one of ours. Here the peer has no memory to write but its buffers, and the sanitizer sees
//! what happens to the caller's own.

use std::cell::RefCell;
use std::ops::Range;
use std::slice;

use libc::{c_ulong, iovec, pid_t, ssize_t};

thread_local!(pub static BUFFERS: RefCell<Vec<Range<usize>>> = const { RefCell::new(Vec::new()) });

/// More than any buffer holds.
const LONGEST: usize = 1 << 20;

/// Runs `copy` on each pair of ranges until it fails, and answers as the kernel does.
///
/// # Safety
///
/// Both arrays have `count` entries.
unsafe fn each(
    (local, remote, count): (*const iovec, *const iovec, c_ulong),
    copy: impl Fn(&iovec, &iovec) -> bool,
) -> ssize_t {
    // SAFETY: as the caller promises.
    let [local, remote] =
        [local, remote].map(|at| unsafe { slice::from_raw_parts(at, count as _) });
    let copied = local.iter().zip(remote).take_while(|(local, remote)| {
        assert!(local.iov_len == remote.iov_len && local.iov_len <= LONGEST);
        copy(local, remote)
    });
    match copied.map(|(local, _)| local.iov_len).sum::<usize>() {
        0 => {
            // SAFETY: this is the thread's own `errno`.
            unsafe { *libc::__errno_location() = libc::EFAULT };
            -1
        }
        total => total as ssize_t,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn process_vm_readv(
    pid: pid_t,
    local: *const iovec,
    count: c_ulong,
    remote: *const iovec,
    _: c_ulong,
    _: c_ulong,
) -> ssize_t {
    assert_eq!(pid as u32, std::process::id());
    let read = |local: &iovec, remote: &iovec| {
        let mut bytes = vec![0_u8; local.iov_len];
        let ours = iovec { iov_base: bytes.as_mut_ptr().cast(), ..*local };
        let (pid, one, no_flags) = (c_ulong::from(pid as u32), 1 as c_ulong, 0 as c_ulong);
        // SAFETY: the kernel writes only `bytes`, and the caller vouches for its own range.
        unsafe {
            let got =
                libc::syscall(libc::SYS_process_vm_readv, pid, &ours, one, remote, one, no_flags);
            let is_whole = usize::try_from(got) == Ok(bytes.len());
            is_whole.then(|| local.iov_base.copy_from(ours.iov_base, bytes.len())).is_some()
        }
    };
    // SAFETY: the transport passes two arrays of one length.
    unsafe { each((local, remote, count), read) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn process_vm_writev(
    _: pid_t,
    local: *const iovec,
    count: c_ulong,
    remote: *const iovec,
    _: c_ulong,
    _: c_ulong,
) -> ssize_t {
    let is_buffer = |range: &iovec| {
        let (start, len) = (range.iov_base.addr(), range.iov_len);
        BUFFERS.with_borrow(|all| all.iter().any(|it| it.contains(&start) && len <= it.end - start))
    };
    let write = |local: &iovec, remote: &iovec| {
        assert!(is_buffer(local), "memory that is no buffer was sent to the peer");
        // SAFETY: both ranges are in buffers, which outlive the endpoints.
        is_buffer(remote)
            .then(|| unsafe { remote.iov_base.copy_from(local.iov_base, local.iov_len) })
            .is_some()
    };
    // SAFETY: the transport passes two arrays of one length.
    unsafe { each((local, remote, count), write) }
}
