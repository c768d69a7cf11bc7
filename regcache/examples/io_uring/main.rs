//! Copies a file through io_uring fixed buffers, using ordinary `Vec`s that come and go.
//!
//! `cargo run --example io_uring -- SOURCE DESTINATION`

mod ring;

use std::error::Error;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use io_uring::{opcode, types::Fd};
use regcache::{Access, Cache, Config, Request};
use ring::Ring;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const CHUNK: usize = 256 << 10;
/// As an offset, stands for the file's own position.
const CURRENT: u64 = u64::MAX;

fn read(cache: &Cache<Ring>, file: &File, buffer: &mut [u8]) -> Result<usize> {
    let len = buffer.len().try_into()?;
    let slot = cache.get(Request::slice(buffer, Access::LOCAL_WRITE))?;
    let read = opcode::ReadFixed::new(Fd(file.as_raw_fd()), buffer.as_mut_ptr(), len, *slot);
    // SAFETY: `buffer` is borrowed exclusively, and the guard keeps its pages in the slot.
    Ok(unsafe { cache.registrar().run(&read.offset(CURRENT).build()) }?)
}

fn write_all(cache: &Cache<Ring>, file: &File, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        let len = bytes.len().try_into()?;
        let slot = cache.get(Request::slice(bytes, Access::empty()))?;
        let write = opcode::WriteFixed::new(Fd(file.as_raw_fd()), bytes.as_ptr(), len, *slot);
        // SAFETY: The kernel only reads `bytes`, and the guard keeps their pages in the slot.
        match unsafe { cache.registrar().run(&write.offset(CURRENT).build()) }? {
            0 => return Err(io::Error::from(io::ErrorKind::WriteZero).into()),
            written => bytes = &bytes[written..],
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [source, destination] = &arguments[..] else {
        return Err("usage: io_uring SOURCE DESTINATION".into());
    };
    let (source, destination) = (File::open(source)?, File::create(destination)?);
    let cache = Cache::new(Ring::new(64)?, Config::default());
    loop {
        // The allocator may hand back the same pages, or new ones at the same address.
        // The cache knows which.
        let mut chunk = vec![0; CHUNK];
        match read(&cache, &source, &mut chunk)? {
            0 => break,
            len => write_all(&cache, &destination, &chunk[..len])?,
        }
    }
    eprint!("{}", cache.dump());
    Ok(())
}
