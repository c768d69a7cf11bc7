//! Flow control, with no I/O: a message is sent only into a receive that is known to be posted.
//!
//! Every message spends one credit and carries the receives posted since the last. The final
//! credit is kept for a message that grants some, so the peer can always answer, and two sides
//! that are both out of credit have grants on their way to each other.

/// One side's account of a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Credits {
    /// The peer's receives that are ours to use.
    held: u16,
    /// Our receives that the peer knows of, and whose messages we have not seen.
    granted: u16,
    /// Our receives that the peer has not been told of.
    owed: u16,
}

impl Credits {
    /// The fewest receives that a side keeps, and the credit with which each starts. With two,
    /// every report would call for a report in return.
    pub(crate) const FLOOR: u16 = 3;

    pub(crate) fn new() -> Self {
        Self { held: Self::FLOOR, granted: Self::FLOOR, owed: 0 }
    }

    /// Whether any message may be sent, as opposed to a report only.
    #[inline]
    pub(crate) fn can_send(&self) -> bool {
        self.held >= 2
    }

    /// Whether a message must go out for the sake of its grant: the peer has used half its credit.
    #[inline]
    pub(crate) fn must_report(&self) -> bool {
        self.owed > 0 && self.owed >= self.granted && self.held >= 1
    }

    /// Accounts for a message to be sent, and returns the grant that it carries.
    #[inline]
    pub(crate) fn spend(&mut self) -> u16 {
        self.held -= 1;
        self.granted += self.owed;
        std::mem::take(&mut self.owed)
    }

    /// Accounts for a message that carried `grant`. `None` if the peer broke the rules.
    #[inline]
    pub(crate) fn receive(&mut self, grant: u16) -> Option<()> {
        self.granted = self.granted.checked_sub(1)?;
        self.held = self.held.checked_add(grant)?;
        Some(())
    }

    /// Accounts for `count` receives that have been posted.
    #[inline]
    pub(crate) fn post(&mut self, count: u16) {
        self.owed += count;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, VecDeque};

    use super::*;

    const MOST: u16 = 5;

    #[derive(Clone, PartialEq, Eq, Hash)]
    struct Side {
        credits: Credits,
        /// Receives posted and not yet filled.
        empty: u16,
        /// The grants of messages that have arrived and not been looked at.
        inbox: VecDeque<u16>,
        to_send: u8,
    }

    /// Every state that one step leads to. A window may grow or shrink at each receive.
    fn steps(state: &[Side; 2]) -> Vec<[Side; 2]> {
        let mut all = Vec::new();
        for (me, other) in [(0, 1), (1, 0)] {
            let side = &state[me];
            let data = side.to_send > 0 && side.credits.can_send();
            for (allowed, count) in [(data, 1), (side.credits.must_report(), 0)] {
                if allowed {
                    let mut next = state.clone();
                    next[me].to_send -= count;
                    let grant = next[me].credits.spend();
                    next[other].empty = next[other].empty.checked_sub(1).expect("a receive");
                    next[other].inbox.push_back(grant);
                    all.push(next);
                }
            }
            for reposted in 0..=2 {
                let mut next = state.clone();
                let side = &mut next[me];
                let Some(grant) = side.inbox.pop_front() else { break };
                side.credits.receive(grant).expect("within the rules");
                side.credits.post(reposted);
                side.empty += reposted;
                if (Credits::FLOOR..=MOST).contains(&(side.credits.granted + side.credits.owed)) {
                    all.push(next);
                }
            }
        }
        all
    }

    /// `visited` says whether a state's successors are all done. Meeting one whose are not is a
    /// cycle.
    fn explore(state: [Side; 2], visited: &mut HashMap<[Side; 2], bool>) {
        if let Some(&finished) = visited.get(&state) {
            return assert!(finished, "reports answer each other for ever");
        }
        visited.insert(state.clone(), false);
        let next = steps(&state);
        if next.is_empty() {
            assert!(state.iter().all(|side| side.to_send == 0 && side.credits.can_send()), "stuck");
        }
        next.into_iter().for_each(|next| explore(next, visited));
        visited.insert(state, true);
    }

    #[test]
    fn in_every_order_all_is_sent_into_posted_receives_and_then_both_fall_silent() {
        let side = Side {
            credits: Credits::new(),
            empty: Credits::FLOOR,
            inbox: VecDeque::new(),
            to_send: 6,
        };
        let mut visited = HashMap::new();
        explore([side.clone(), side], &mut visited);
        assert!(visited.len() > 10_000, "{} states", visited.len());
    }
}
