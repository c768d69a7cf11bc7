//! `lat` between two tokio tasks in different processes, over Tagwire or over a Unix socket.
//!
//! Usage: `tasks [--unix] SOCKET`. The top of `xtask/src/bench/workloads.c` describes the orders that
//! come over `SOCKET`.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream as BlockingStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use pml::{Handle, Rank, Tag, Worker};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

/// The way to the other task. Each call gives its buffer back.
enum Channel {
    Tagwire(Handle, (Rank, Tag)),
    Unix(UnixStream),
}

impl Channel {
    async fn unix(handle: &Handle, path: &str) -> Result<Self> {
        let listener = (handle.rank() == Rank(0)).then(|| UnixListener::bind(path)).transpose()?;
        handle.barrier()?;
        Ok(Self::Unix(match listener {
            Some(listener) => listener.accept().await?.0,
            None => UnixStream::connect(path).await?,
        }))
    }

    async fn send(&mut self, data: Vec<u8>) -> Result<Vec<u8>> {
        match self {
            Self::Tagwire(handle, peer) => Ok(handle.isend(*peer, data).await?.1),
            Self::Unix(stream) => Ok(stream.write_all(&data).await.map(|()| data)?),
        }
    }

    async fn recv(&mut self, mut buffer: Vec<u8>) -> Result<Vec<u8>> {
        match self {
            Self::Tagwire(handle, peer) => Ok(handle.irecv(*peer, buffer).await?.1),
            Self::Unix(stream) => Ok(stream.read_exact(&mut buffer).await.map(|_| buffer)?),
        }
    }

    /// Times `trips` round trips from rank 0, whose last byte counts the turns.
    async fn ping_pong(&mut self, rank: u64, len: usize, trips: u64) -> Result<Duration> {
        let (mut out, mut into) = (vec![0; len.max(1)], vec![0; len.max(1)]);
        let (began, last) = (Instant::now(), out.len() - 1);
        for turn in 0..2 * trips {
            if turn % 2 == rank {
                out[last] = turn as u8;
                out = self.send(out).await?;
            } else {
                into = self.recv(into).await?;
                ensure!(into[last] == turn as u8, "received wrong data");
            }
        }
        Ok(began.elapsed())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let socket = arguments.last().context("usage: tasks [--unix] SOCKET")?;
    let handle = Worker::join()?.into_handle()?;
    let Rank(rank) = handle.rank();
    let (mut channel, library) = match arguments[0].as_str() {
        "--unix" => {
            (Channel::unix(&handle, &format!("{socket}.tasks")).await?, "tokio's UnixStream")
        }
        _ => (Channel::Tagwire(handle.clone(), (Rank(1 - rank), Tag(0))), "Tagwire's Handle"),
    };

    let driver = BlockingStream::connect(socket)?;
    let say = |line: String| (&driver).write_all((line + "\n").as_bytes());
    say(format!("{rank} {} {library}", std::process::id()))?;
    for order in BufReader::new(&driver).lines() {
        let order = order?;
        let ["lat", len, trips] = order.split(' ').collect::<Vec<_>>()[..] else {
            bail!("unknown order {order:?}");
        };
        let (len, trips): (usize, u64) = (len.parse()?, trips.parse()?);
        // This warms the caches, and brings both ranks to the start together.
        channel.ping_pong(rank.into(), len, trips / 4 + 1).await?;
        say(channel.ping_pong(rank.into(), len, trips).await?.as_secs_f64().to_string())?;
    }
    Ok(handle.close()?)
}
