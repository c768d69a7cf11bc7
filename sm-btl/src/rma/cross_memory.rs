//! The system calls that copy between processes, and whether they are allowed.

use std::{fs, io, ptr};

use btl::{Error, ErrorKind, Pacer, Result};
use bytemuck::{Pod, Zeroable};
use libc::iovec;
use rustix::io::Errno;
use rustix::process::{PTracer, Pid, getpid, set_ptracer};
use rustix::thread::{CapabilitySet, capabilities};

use super::DeclineReason;

/// A random word and its address in the process that sent it. A process that holds this word at
/// this address is that process.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Cookie {
    pub(super) address: u64,
    pub(super) value: u64,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Direction {
    Read,
    Write,
}

/// Pairs of equally long ranges, here and in another process, to be copied in order.
#[derive(Debug, Default)]
pub(super) struct Batch {
    local: Vec<iovec>,
    remote: Vec<iovec>,
}

// SAFETY: the addresses are never dereferenced except by `run`, whose caller promises that they are
// valid.
unsafe impl Send for Batch {}

impl Batch {
    pub(super) fn clear(&mut self) -> &mut Self {
        self.local.clear();
        self.remote.clear();
        self
    }

    pub(super) fn push(&mut self, local: u64, remote: u64, len: u64) -> &mut Self {
        for (ranges, address) in [(&mut self.local, local), (&mut self.remote, remote)] {
            let iov_base = ptr::with_exposed_provenance_mut(address as usize);
            ranges.push(iovec { iov_base, iov_len: len as usize });
        }
        self
    }

    /// Reads one value from process `pid`.
    pub(super) fn fetch<T: Pod>(&mut self, pid: Pid, address: u64) -> Result<T, DeclineReason> {
        let mut value = T::zeroed();
        let local = (&raw mut value).expose_provenance() as u64;
        // SAFETY: the one local range is `value`, for which any bytes are valid.
        unsafe {
            self.clear().push(local, address, size_of::<T>() as u64).run(pid, Direction::Read)
        }?;
        Ok(value)
    }

    /// # Safety
    ///
    /// The local ranges are valid for the access, and for a write so are the remote ones.
    pub(super) unsafe fn run(
        &mut self,
        pid: Pid,
        direction: Direction,
    ) -> Result<(), DeclineReason> {
        let call = match direction {
            Direction::Read => libc::process_vm_readv,
            Direction::Write => libc::process_vm_writev,
        };
        let outcome = self.run_with(|local, remote| {
            let (pid, count) = (pid.as_raw_pid(), local.len() as libc::c_ulong);
            // SAFETY: both arrays have `count` entries, and our caller promises that their ranges
            // are valid.
            let copied = unsafe { call(pid, local.as_ptr(), count, remote.as_ptr(), count, 0) };
            usize::try_from(copied)
                .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
        });
        outcome.map_err(|error| match error {
            Errno::SRCH => DeclineReason::Gone,
            Errno::FAULT | Errno::NOMEM | Errno::INVAL => DeclineReason::Fault,
            _ => DeclineReason::Denied,
        })
    }

    /// Repeats `call`, which may stop short anywhere, on what is left.
    fn run_with(
        &mut self,
        mut call: impl FnMut(&[iovec], &[iovec]) -> Result<usize, Errno>,
    ) -> Result<(), Errno> {
        let mut next = 0;
        while next < self.local.len() {
            let mut copied = match call(&self.local[next..], &self.remote[next..]) {
                Ok(0) => return Err(Errno::FAULT),
                Err(Errno::INTR) => continue,
                outcome => outcome?,
            };
            while copied > 0 && next < self.local.len() {
                let step = copied.min(self.local[next].iov_len);
                for range in [&mut self.local[next], &mut self.remote[next]] {
                    range.iov_base = range.iov_base.wrapping_byte_add(step);
                    range.iov_len -= step;
                }
                copied -= step;
                next += usize::from(self.local[next].iov_len == 0);
            }
        }
        Ok(())
    }
}

/// Checks, before a write, that a pid has not passed to another process or another program.
#[derive(Debug)]
pub(super) struct PidCheck {
    cookie: Cookie,
    checks: Pacer,
}

impl PidCheck {
    pub(super) fn new(cookie: Cookie) -> Self {
        Self { cookie, checks: Pacer::default() }
    }

    /// Checks that process `pid` holds the cookie, once in each tick of the coarse clock. No system
    /// call both checks and writes, so some gap is unavoidable, and a pid is not reused within a
    /// tick.
    pub(super) fn check(&mut self, pid: Pid, batch: &mut Batch) -> Result<(), DeclineReason> {
        if !self.checks.is_due() {
            return Ok(());
        }
        let outcome = batch.fetch::<u64>(pid, self.cookie.address).and_then(|found| {
            (found == self.cookie.value).then_some(()).ok_or(DeclineReason::Gone)
        });
        // A failed check must not count as this tick's.
        outcome.inspect_err(|_| self.checks.make_due())
    }
}

/// Checks that `process_vm_readv` is allowed, by reading this process's own cookie.
pub(super) fn check_syscall(cookie: Cookie) -> Result<()> {
    Batch::default().fetch::<u64>(getpid(), cookie.address).map(drop).map_err(|_| {
        let why = "process_vm_readv is denied; allow it in the container's seccomp policy";
        Error::new(ErrorKind::Unsupported, why)
    })
}

/// Lets the descendants of `ptracer` access this process. Fails if Yama will still keep peers out.
pub(super) fn satisfy_yama(ptracer: Option<Pid>) -> Result<()> {
    let allowed = ptracer.is_some_and(|pid| set_ptracer(PTracer::ProcessID(pid)).is_ok());
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let privileged =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_PTRACE));
    check_yama(scope.trim(), allowed, privileged)
}

fn check_yama(scope: &str, allowed: bool, privileged: bool) -> Result<()> {
    let why = match scope {
        "1" if !allowed && !privileged => "is 1, and no launcher was named as the ptracer",
        "2" if !privileged => "is 2, which needs CAP_SYS_PTRACE; set it to 1",
        "3" => "is 3, which forbids all access to other processes until the next boot",
        _ => return Ok(()),
    };
    Err(Error::new(ErrorKind::Unsupported, format!("kernel.yama.ptrace_scope {why}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_short_return_the_rest_follows() {
        let source = testkit::pattern(1, 10_000);
        for most in [1, 7, 100, 4096, 9999] {
            let mut target = vec![0; source.len()];
            let (to, from) = (target.as_mut_ptr() as u64, source.as_ptr() as u64);
            let mut batch = Batch::default();
            for (start, len) in [(0, 100), (100, 1), (101, 5000), (5101, 4899)] {
                batch.push(to + start, from + start, len);
            }
            let mut calls = 0;
            let outcome = batch.run_with(|local, remote| {
                calls += 1;
                // The kernel stops when the one side has run out, here after `most` bytes.
                let mut left = most;
                let cut = |range: &iovec| {
                    let iov_len = range.iov_len.min(left);
                    left -= iov_len;
                    iovec { iov_len, ..*range }
                };
                let local: Vec<_> = local.iter().map(cut).collect();
                let (pid, count) = (getpid().as_raw_pid(), local.len() as libc::c_ulong);
                // SAFETY: all the ranges lie in `target` and `source`.
                Ok(unsafe {
                    libc::process_vm_readv(pid, local.as_ptr(), count, remote.as_ptr(), count, 0)
                } as usize)
            });
            assert_eq!((outcome, calls), (Ok(()), source.len().div_ceil(most)));
            assert_eq!(target, source);
        }
    }

    #[test]
    fn a_pid_that_does_not_hold_the_cookie_is_not_the_peer() {
        let word = 7_u64;
        let check = |address, value| {
            let mut pid_check = PidCheck::new(Cookie { address, value });
            let outcomes = [(); 2].map(|()| pid_check.check(getpid(), &mut Batch::default()));
            assert_eq!(outcomes[0], outcomes[1]);
            outcomes[0]
        };
        assert_eq!(check(&raw const word as u64, 7), Ok(()));
        assert_eq!(check(&raw const word as u64, 8), Err(DeclineReason::Gone));
        assert_eq!(check(0, 7), Err(DeclineReason::Fault));
    }

    #[test]
    fn yama_is_blamed_only_when_it_keeps_peers_out() {
        let passes = |scope| {
            [(false, false), (true, false), (false, true)]
                .map(|(allowed, privileged)| check_yama(scope, allowed, privileged).is_ok())
        };
        assert_eq!([passes(""), passes("0")], [[true; 3]; 2]);
        assert_eq!(passes("1"), [false, true, true]);
        assert_eq!(passes("2"), [false, false, true]);
        assert_eq!(passes("3"), [false; 3]);
    }
}
