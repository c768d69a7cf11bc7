//! Asking the kernel about this process's mappings.

use std::fs::File;
use std::io::{self, BufRead, BufReader};

use linux_raw_sys::general::procmap_query_flags::PROCMAP_QUERY_VMA_SHARED;
use rustix::io::Errno;

use super::sys;
use crate::span::Span;

const PATH: &str = "/proc/self/maps";

#[derive(Debug, PartialEq, Eq)]
struct Mapping {
    span: Span,
    /// Any other memory can lose its pages through a file or another process, unreported.
    private_anonymous: bool,
}

pub(super) struct Maps(File);

impl Maps {
    pub(super) fn open() -> io::Result<Self> {
        File::open(PATH).map(Self)
    }

    /// The mapping that holds `address`, if it is private and anonymous.
    pub(super) fn private_anonymous(&self, address: usize) -> Option<Span> {
        let mapping = match self.query(address) {
            Ok(mapping) => mapping,
            Err(Errno::NOENT) => return None,
            // The query came with Linux 6.11.
            Err(_) => scan(address)?,
        };
        mapping.private_anonymous.then_some(mapping.span)
    }

    fn query(&self, address: usize) -> Result<Mapping, Errno> {
        let query = sys::query_mapping(&self.0, address)?;
        Ok(Mapping {
            span: Span { start: query.vma_start as usize, end: query.vma_end as usize },
            private_anonymous: query.vma_flags & PROCMAP_QUERY_VMA_SHARED as u64 == 0
                && (query.dev_major, query.dev_minor, query.inode) == (0, 0, 0),
        })
    }
}

/// Whether valgrind has loaded its tool or its preload library into this process.
pub(super) fn shows_valgrind() -> io::Result<bool> {
    let is_tool = |line: &str| line.contains("/valgrind/") && line.ends_with("-linux");
    Ok(lines()?.any(|line| line.contains("/vgpreload_core-") || is_tool(&line)))
}

fn scan(address: usize) -> Option<Mapping> {
    let mut mappings = lines().ok()?.filter_map(|line| parse(&line));
    mappings.find(|mapping| address < mapping.span.end).filter(|found| found.span.start <= address)
}

/// File names need not be UTF-8.
fn lines() -> io::Result<impl Iterator<Item = String>> {
    let lines = BufReader::new(File::open(PATH)?).split(b'\n').map_while(Result::ok);
    Ok(lines.map(|line| String::from_utf8_lossy(&line).into_owned()))
}

/// Reads `start-end permissions offset device inode name`.
fn parse(line: &str) -> Option<Mapping> {
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let hex = |digits| usize::from_str_radix(digits, 16).ok();
    let private = fields.next()?.ends_with('p');
    Some(Mapping {
        span: Span { start: hex(start)?, end: hex(end)? },
        private_anonymous: private && (fields.nth(1)?, fields.next()?) == ("00:00", "0"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_shows_what_is_private_and_anonymous() {
        let verdict = |line| parse(line).map(|mapping| mapping.private_anonymous);
        assert_eq!(verdict("1000-3000 rw-p 00000000 00:00 0      [heap]"), Some(true));
        assert_eq!(verdict("1000-3000 rw-s 00000000 00:01 0      /SYSV00000000"), Some(false));
        assert_eq!(verdict("1000-3000 rw-p 00000000 fe:01 77     /a b"), Some(false));
        assert_eq!(verdict("1000-3000"), None);
    }

    #[test]
    fn kernels_without_the_query_get_the_same_answers_from_the_text() {
        let on_stack = 0_u8;
        let (stack, code) = ((&raw const on_stack).addr(), scan as fn(_) -> _ as usize);
        let maps = Maps::open().unwrap();
        assert!(scan(stack).unwrap().private_anonymous && maps.private_anonymous(stack).is_some());
        assert!(!scan(code).unwrap().private_anonymous && maps.private_anonymous(code).is_none());
        assert_eq!((scan(0), maps.private_anonymous(0)), (None, None));
    }
}
