//! Making system calls fail, as a container's policy would.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long, c_ulong};

/// Makes each of `calls` fail with `errno`, for good, on this thread and on what it starts.
pub fn deny_syscalls(calls: &[c_long], errno: i32) {
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    // The call's number is the first word of the filter's input.
    let mut filter = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    for &call in calls {
        filter.push(step(BPF_JMP | BPF_JEQ | BPF_K, call as u32, 1));
        filter.push(step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | errno as u32, 0));
    }
    filter.push(step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };

    rustix::thread::set_no_new_privs(true).expect("giving up privileges");
    let mode = c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: `program` and the filter that it points to outlive the call, which copies them.
    let status = unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) };
    assert_eq!(status, 0, "installing a filter: {}", std::io::Error::last_os_error());
}
