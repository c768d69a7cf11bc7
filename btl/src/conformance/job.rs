//! The ranks of a case, as processes or as threads.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Condvar, Mutex};
use std::thread;

use crate::harness::Process;

/// One rank's link to the others, apart from the transport under test.
pub(super) trait Job: Sync {
    fn rank(&self) -> u32;

    /// Waits until every rank has called this or ended, and returns their bytes.
    fn all_gather(&self, mine: &[u8]) -> Vec<Vec<u8>>;

    /// Kills the rank, if it is a process.
    fn kill(&self) {}

    /// Ends the job, since this rank is panicking and nobody should wait for it.
    fn abort(&self);
}

impl Job for Process {
    fn rank(&self) -> u32 {
        self.rank()
    }

    fn all_gather(&self, mine: &[u8]) -> Vec<Vec<u8>> {
        self.all_gather(mine)
    }

    fn kill(&self) {
        self.die();
    }

    fn abort(&self) {
        std::process::exit(101);
    }
}

pub(super) struct Thread<'a> {
    rank: u32,
    board: &'a Mutex<Board>,
    changed: &'a Condvar,
}

struct Board {
    /// What each rank has given to every gather so far.
    shares: Vec<Vec<Vec<u8>>>,
    ended: Vec<bool>,
    /// The rank that panicked first.
    culprit: Option<u32>,
}

impl Thread<'_> {
    fn post<T>(&self, change: impl FnOnce(&mut Board) -> T) -> T {
        let outcome = change(&mut self.board.lock().expect("no panic under the lock"));
        self.changed.notify_all();
        outcome
    }
}

impl Job for Thread<'_> {
    fn rank(&self) -> u32 {
        self.rank
    }

    fn all_gather(&self, mine: &[u8]) -> Vec<Vec<u8>> {
        let round = self.post(|board| {
            let shares = &mut board.shares[self.rank as usize];
            shares.push(mine.to_vec());
            shares.len() - 1
        });
        let incomplete = |board: &mut Board| {
            let mut ranks = board.shares.iter().zip(&board.ended);
            board.culprit.is_none() && ranks.any(|(shares, ended)| !ended && shares.len() <= round)
        };
        let board = self.board.lock().and_then(|board| self.changed.wait_while(board, incomplete));
        let board = board.expect("no panic under the lock");
        if board.culprit.is_some() {
            drop(board);
            resume_unwind(Box::new("another rank failed"));
        }
        board.shares.iter().map(|shares| shares.get(round).cloned().unwrap_or_default()).collect()
    }

    fn abort(&self) {
        self.post(|board| _ = board.culprit.get_or_insert(self.rank));
    }
}

/// Runs `body` on `size` threads, and passes on the first panic.
pub(super) fn threads(size: u32, body: impl Fn(&Thread<'_>) + Sync) {
    let (shares, ended) = (vec![Vec::new(); size as usize], vec![false; size as usize]);
    let (board, changed) = (&Mutex::new(Board { shares, ended, culprit: None }), &Condvar::new());
    let run = |rank| {
        let thread = Thread { rank, board, changed };
        let outcome = catch_unwind(AssertUnwindSafe(|| body(&thread)));
        if outcome.is_err() {
            thread.abort();
        }
        thread.post(|board| board.ended[rank as usize] = true);
        outcome
    };
    let mut outcomes: Vec<_> = thread::scope(|scope| {
        let ranks: Vec<_> = (0..size).map(|rank| scope.spawn(move || run(rank))).collect();
        ranks.into_iter().map(|rank| rank.join().expect("panics are caught")).collect()
    });
    let culprit = board.lock().expect("no panic under the lock").culprit;
    if let Some(Err(panic)) = culprit.map(|rank| outcomes.swap_remove(rank as usize)) {
        resume_unwind(panic);
    }
}
