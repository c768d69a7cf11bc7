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
const BUFFER: usize = 16 << 10;

/// Has it written a line at a time if it is a pipe, as it is to a launcher. Otherwise what a rank
/// has printed would be late, and be lost if the rank were killed. Unbuffered output stays so.
pub(crate) fn buffer_by_line() {
    let is_pipe = fstat(io::stdout()).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_fifo());
    // SAFETY: the stream is the C library's own, and its new buffer is never freed. glibc writes
    // what the old one holds before it takes another.
    unsafe {
        if is_pipe && __fbufsize(stdout) != 1 {
            let buffer = vec![0 as c_char; BUFFER].leak();
            libc::setvbuf(stdout, buffer.as_mut_ptr(), libc::_IOLBF, BUFFER);
        }
    }
}
