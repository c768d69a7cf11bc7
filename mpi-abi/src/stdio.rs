//! The C program's standard output.

use std::ffi::c_char;
use std::io;

use libc::FILE;
use rustix::fs::{FileType, fstat};

unsafe extern "C" {
    static stdout: *mut FILE;
    fn __fbufsize(stream: *mut FILE) -> usize;
}

/// A line of up to this length is written at once.
const BUFFER_LEN: usize = 16 << 10;

/// Only the C library uses it. It is not on the heap, where a leak checker would report it.
static mut BUFFER: [c_char; BUFFER_LEN] = [0; BUFFER_LEN];

/// Has it written a line at a time if it is a pipe, as it is to a launcher. Otherwise what a rank
/// has printed would be late, and be lost if the rank were killed. Unbuffered output stays so.
pub(crate) fn buffer_by_line() {
    let is_pipe = fstat(io::stdout()).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_fifo());
    // SAFETY: the stream is the C library's own, and this library is never unloaded. glibc writes
    // what the old one holds before it takes another.
    unsafe {
        if is_pipe && __fbufsize(stdout) != 1 {
            libc::setvbuf(stdout, (&raw mut BUFFER).cast(), libc::_IOLBF, BUFFER_LEN);
        }
    }
}
