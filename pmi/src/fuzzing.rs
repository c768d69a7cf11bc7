//! Lets a fuzz target be the process manager.

use std::os::fd::OwnedFd;
use std::time::Duration;

use crate::manager::Position;
use crate::pmi1::Pmi1;
use crate::{Client, Result};

/// Rank 0 of 2, greeted over `socket`. It never waits, so every reply must be there already.
pub fn client(socket: OwnedFd) -> Result<Client> {
    Pmi1::over(socket, Position { rank: 0, size: 2 }, Duration::ZERO).map(Client::new)
}
