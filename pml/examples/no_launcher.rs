//! A job of two with no launcher: this program starts its own peer, and the two exchange their
//! addresses through a socket. Any private channel would do.

use std::error::Error;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::time::Duration;

use pml::{Builder, Rank, Tag};

fn main() -> Result<(), Box<dyn Error>> {
    let (me, channel, child) = if std::env::args().any(|word| word == "--child") {
        (1, UnixDatagram::from(std::io::stdin().as_fd().try_clone_to_owned()?), None)
    } else {
        let (ours, theirs) = UnixDatagram::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        (0, ours, Some(command.arg("--child").stdin(OwnedFd::from(theirs)).spawn()?))
    };

    let unconnected = Builder::from_env()?.open(Rank(me), 2)?;
    channel.set_read_timeout(Some(Duration::from_secs(60)))?;
    channel.send(unconnected.address())?;
    let mut theirs = vec![0; 1 << 16];
    let len = channel.recv(&mut theirs)?;
    let mut addresses = vec![theirs[..len].to_vec()];
    addresses.insert(me as usize, unconnected.address().to_vec());
    let worker = unconnected.connect(addresses)?;

    let (peer, mut heard) = ((Rank(1 - me), Tag(0)), [0]);
    worker.send_recv(peer, &[std::process::id()], peer, &mut heard)?;
    println!("{} is talking to process {}", worker.rank(), heard[0]);
    worker.close()?;
    match child.map(|mut child| child.wait()).transpose()? {
        Some(status) if !status.success() => Err(format!("the peer failed: {status}").into()),
        _ => Ok(()),
    }
}
