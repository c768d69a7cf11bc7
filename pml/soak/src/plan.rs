//! What is sent in a round. It follows from the seed, so a receiver knows what it should get.

use std::sync::LazyLock;

use fastrand::Rng;
use pml::{Context, Rank, Tag};

use crate::orders::Job;
use crate::scenario::Trouble;

const LONGEST: usize = 4 << 20;

/// Marks a sender's last message in a context.
pub(crate) const LAST: Tag = Tag(1 << 31);

/// Each payload is a part of this.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| testkit::pattern(1, LONGEST + (1 << 20)));

/// Dice that depend on every one of `seeds`.
pub(crate) fn dice(seeds: &[u64]) -> Rng {
    Rng::with_seed(seeds.iter().fold(0, |sum, seed| Rng::with_seed(sum ^ seed).u64(..)))
}

/// A number up to `most`, with each order of magnitude as likely as the next.
pub(crate) fn magnitude(dice: &mut Rng, most: usize) -> usize {
    let bound = most >> dice.u32(..=most.max(1).ilog2());
    dice.usize(..=bound)
}

/// How often something is done, in 256 chances.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Odds(u8);

impl Odds {
    /// Most rounds go without any one feature. Fast paths run only when the others are absent.
    fn draw(dice: &mut Rng, allowed: bool) -> Self {
        Self([0, 0, 0, 0, 0, 8, 40, 200][dice.usize(..8)] * u8::from(allowed))
    }

    pub(crate) fn hit(self, dice: &mut Rng) -> bool {
        self.0 > 0 && dice.u8(..) < self.0
    }
}

/// The character of a round, which is the same on every rank.
#[derive(Debug)]
pub(crate) struct Style {
    seed: u64,
    pub(crate) round: u64,
    /// How many messages each rank sends to each, itself included.
    pub(crate) count: usize,
    pub(crate) longest: usize,
    pub(crate) contexts: usize,
    tags: u32,
    /// Whether each receive is sure to get a message, so that it can be waited for.
    pub(crate) exact: bool,
    /// The one rank that may make blocking calls. Two could wait for each other.
    pub(crate) blocker: Rank,

    pub(crate) synchronous: Odds,
    pub(crate) buffered: Odds,
    pub(crate) blocking: Odds,
    pub(crate) dropped: Odds,
    pub(crate) retracted: Odds,
    pub(crate) shuffled: Odds,
    pub(crate) any_source: Odds,
    pub(crate) any_tag: Odds,
    pub(crate) probed: Odds,
    pub(crate) timed: Odds,
    pub(crate) cancelled: Odds,
    pub(crate) truncated: Odds,
    pub(crate) converted: Odds,
    pub(crate) polled: Odds,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Message {
    /// Which of the round's contexts it is in.
    pub(crate) context: usize,
    pub(crate) tag: Tag,
    pub(crate) len: usize,
    offset: usize,
}

impl Message {
    pub(crate) fn payload(&self) -> &'static [u8] {
        &NOISE[self.offset..][..self.len]
    }
}

impl Style {
    pub(crate) fn of(job: Job, round: u64) -> Self {
        let dice = &mut dice(&[job.seed, round]);
        let (longest, most) = match dice.u8(..100) {
            0..30 => (16, 1000),
            30..62 => (300, 1000),
            62..85 => (5000, 300),
            85..97 => (140 << 10, 16),
            _ => (LONGEST, 2),
        };
        // Each device buffer is a file of the simulator's.
        let most = if job.scenario.cuda { most.min(40) } else { most };
        let exact = dice.u8(..3) == 0 && job.scenario.trouble != Trouble::Starved;
        Self {
            seed: dice.u64(..),
            round,
            count: 1 + magnitude(dice, most),
            longest,
            contexts: dice.usize(1..=3),
            tags: 1 << dice.u32(..8),
            exact,
            blocker: Rank(dice.u32(..job.scenario.ranks())),
            synchronous: Odds::draw(dice, true),
            buffered: Odds::draw(dice, true),
            blocking: Odds([0, 40, 255][dice.usize(..3)]),
            dropped: Odds::draw(dice, true),
            retracted: Odds::draw(dice, !exact),
            shuffled: Odds::draw(dice, true),
            any_source: Odds::draw(dice, !exact),
            any_tag: Odds::draw(dice, !exact),
            probed: Odds::draw(dice, true),
            timed: Odds::draw(dice, true),
            cancelled: Odds::draw(dice, !exact),
            truncated: Odds::draw(dice, true),
            converted: Odds::draw(dice, true),
            polled: Odds::draw(dice, true),
        }
    }

    /// The round's context number `index`, which is at most 3. No nearby round has the same.
    pub(crate) fn context(&self, index: usize) -> Context {
        let id = (self.round as u32).wrapping_mul(4).wrapping_add(index as u32);
        Context::new(id.wrapping_mul(0x9e37_79b1) & Context::MAX_ID).expect("it has been masked")
    }

    /// What `from` sends to `to`, in order: [`count`](Self::count) messages, then each context's
    /// [`LAST`].
    pub(crate) fn messages(&self, from: Rank, to: Rank) -> Vec<Message> {
        let dice = &mut dice(&[self.seed, from.0.into(), to.0.into()]);
        let random = (0..self.count).map(|_| {
            let len = magnitude(dice, self.longest);
            // Limits tend to be a power of two, give or take a header.
            let on_edge = (len.next_power_of_two() + dice.usize(..48)).saturating_sub(40);
            let len = if dice.u8(..4) == 0 { on_edge.min(self.longest) } else { len };
            Message {
                context: dice.usize(..self.contexts),
                // Both ends of the range.
                tag: Tag(dice.u32(..self.tags).wrapping_sub(self.tags / 2)),
                len,
                offset: dice.usize(..=NOISE.len() - len),
            }
        });
        let last = |context| Message { context, tag: LAST, len: 0, offset: 0 };
        random.chain((0..self.contexts).map(last)).collect()
    }
}
