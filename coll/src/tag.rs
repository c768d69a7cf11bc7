//! What the tag of a collective's message says.
//!
//! | Message | Bit 31 | Bit 30 | The rest |
//! |---|---|---|---|
//! | data | 0 | more segments follow | the signature of the sender's plan in 27 bits, and the lane's turn in 3 |
//! | fault | 1 | the group is revoked | a cause in 6 bits, and a rank in 24 |

use pml::{Rank, Tag};

use crate::Cause;
use crate::error::Fault;

const FAULT: u32 = 1 << 31;
const FLAG: u32 = 1 << 30;
/// A job has at most 2²⁴ ranks.
const RANK_BITS: u32 = 24;
const TURN: u32 = 7;

/// `number` is the collective's, among those of its lane.
#[inline]
pub(crate) fn of_data(signature: u64, number: u32, is_last: bool) -> Tag {
    let (signature, turn) = ((signature >> 34) as u32 & !TURN, number & TURN);
    Tag(signature | turn | if is_last { 0 } else { FLAG })
}

/// Whether two messages of data in one lane belong to the same collective. They do not if an
/// erroneous call has left one behind.
pub(crate) fn is_same_turn(Tag(one): Tag, Tag(other): Tag) -> bool {
    (one ^ other) & TURN == 0
}

/// Whether a message of data belongs to the last segment.
pub(crate) fn is_last(Tag(bits): Tag) -> bool {
    bits & FLAG == 0
}

pub(crate) fn of_fault(Fault { rank, cause, revokes }: Fault) -> Tag {
    Tag(FAULT | if revokes { FLAG } else { 0 } | cause.to_bits() << RANK_BITS | rank.0)
}

/// `None` for a message of data.
pub(crate) fn fault(Tag(bits): Tag) -> Option<Fault> {
    let (rank, cause) =
        (Rank(bits % (1 << RANK_BITS)), Cause::from_bits((bits % FLAG) >> RANK_BITS));
    (bits & FAULT != 0).then_some(Fault { rank, cause, revokes: bits & FLAG != 0 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_fault_survives_its_tag_and_no_data_looks_like_one() {
        for cause in (0..64).map(Cause::from_bits) {
            for (rank, revokes) in [(0, true), ((1 << RANK_BITS) - 1, false)] {
                let sent = Fault { rank: Rank(rank), cause, revokes };
                assert_eq!(fault(of_fault(sent)), Some(sent));
            }
        }
        for last in [false, true] {
            let tag = of_data(u64::MAX, 0, last);
            assert_eq!((fault(tag), is_last(tag)), (None, last));
        }
    }
}
