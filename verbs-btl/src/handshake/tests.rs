//! Two machines on a network that delivers in any order.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::*;

/// An attempt's number.
type Attempt = u8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Packet {
    Request,
    Accept,
    Later,
    Finished,
    Hello,
    /// The other end has dropped this attempt.
    Reset,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Side {
    machine: Handshake,
    will_connect: bool,
    attempt: Option<Attempt>,
    announced: u8,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct World {
    sides: [Side; 2],
    /// Each with its addressee.
    packets: BTreeSet<(usize, Attempt, Packet)>,
    /// How many more requests may time out.
    timeouts: u8,
}

impl World {
    fn drop_attempt(&mut self, me: usize) {
        if let Some(attempt) = self.sides[me].attempt.take() {
            self.packets.retain(|&(to, number, _)| (to, number) != (me, attempt));
            if self.sides[1 - me].attempt == Some(attempt) {
                self.packets.insert((1 - me, attempt, Packet::Reset));
            }
        }
    }

    /// Feeds `input` to one side. `request` is the attempt that an [`Input::Request`] belongs to.
    fn feed(&mut self, me: usize, input: Input, request: Attempt) {
        let was = self.sides[me].machine.state();
        let own = self.sides[me].attempt.unwrap_or_default();
        let reply = match self.sides[me].machine.step(input) {
            Some(Action::Request) => {
                let flying = self.packets.iter().map(|packet| packet.1);
                let used: Vec<_> = flying.chain(self.sides[1 - me].attempt).collect();
                let fresh = (0..).find(|number| !used.contains(number)).unwrap();
                self.sides[me].attempt = Some(fresh);
                (fresh, Packet::Request)
            }
            Some(Action::Accept) => {
                self.drop_attempt(me);
                self.sides[me].attempt = Some(request);
                (request, Packet::Accept)
            }
            Some(Action::Refuse(Refusal::Later)) => (request, Packet::Later),
            Some(Action::Refuse(_)) => (request, Packet::Finished),
            Some(Action::Greet) => (own, Packet::Hello),
            Some(Action::Announce) => {
                self.sides[me].announced += 1;
                if !matches!(was, State::Accepted(_)) {
                    return;
                }
                (own, Packet::Hello)
            }
            Some(Action::Pause | Action::Forget) => return self.drop_attempt(me),
            Some(action @ (Action::GiveUp | Action::Fail)) => panic!("{action:?} in {self:?}"),
            Some(Action::Dial | Action::Probe | Action::Wait) | None => return,
        };
        self.packets.insert((1 - me, reply.0, reply.1));
    }

    fn deliver(&mut self, packet @ (me, attempt, what): (usize, Attempt, Packet)) {
        self.packets.remove(&packet);
        let input = match what {
            Packet::Request => Input::Request,
            _ if self.sides[me].attempt != Some(attempt) => {
                if what == Packet::Accept && self.sides[1 - me].attempt == Some(attempt) {
                    self.packets.insert((1 - me, attempt, Packet::Reset));
                }
                return;
            }
            Packet::Accept => Input::Established,
            Packet::Hello => Input::Greeted,
            Packet::Later => Input::Ended(End::Later),
            Packet::Finished => Input::Ended(End::Permanent),
            Packet::Reset => Input::Ended(End::Lost),
        };
        self.feed(me, input, attempt);
    }

    fn successors(&self) -> Vec<Self> {
        let mut all = Vec::new();
        let mut branch = |change: &dyn Fn(&mut Self)| {
            all.push(self.clone());
            change(all.last_mut().unwrap());
        };
        for &packet in &self.packets {
            branch(&|world| world.deliver(packet));
        }
        for (me, side) in self.sides.iter().enumerate() {
            if side.will_connect {
                branch(&|world| {
                    world.sides[me].will_connect = false;
                    world.feed(me, Input::Connect, 0);
                });
            }
            match side.machine.state() {
                State::Resolving => branch(&|world| world.feed(me, Input::Resolved, 0)),
                State::Paused => branch(&|world| world.feed(me, Input::Timer, 0)),
                State::Requested(_) if self.timeouts > 0 => branch(&|world| {
                    world.timeouts -= 1;
                    world.feed(me, Input::Ended(End::TimedOut), 0);
                }),
                _ => {}
            }
        }
        all
    }
}

#[test]
fn in_every_order_of_events_two_sides_end_with_one_connection() {
    for connects in [[true, true], [true, false], [false, true]] {
        let side = |me: usize| Side {
            machine: Handshake::new(me == 0),
            will_connect: connects[me],
            attempt: None,
            announced: 0,
        };
        let start = World { sides: [side(0), side(1)], packets: BTreeSet::new(), timeouts: 2 };
        let mut sources: HashMap<World, Vec<World>> = HashMap::from([(start.clone(), Vec::new())]);
        let (mut todo, mut ends) = (vec![start], Vec::new());
        while let Some(world) = todo.pop() {
            // A bound on stale packets keeps the search finite.
            let successors = world.successors();
            if successors.is_empty() {
                let [a, b] = &world.sides;
                assert_eq!((a.announced, b.announced), (1, 1), "{world:?}");
                assert!(a.attempt.is_some() && a.attempt == b.attempt, "{world:?}");
                ends.push(world.clone());
            }
            for next in successors.into_iter().filter(|next| next.packets.len() <= 4) {
                if !sources.contains_key(&next) {
                    todo.push(next.clone());
                }
                sources.entry(next).or_default().push(world.clone());
            }
        }
        let mut can_end = HashSet::new();
        while let Some(world) = ends.pop() {
            if can_end.insert(world.clone()) {
                ends.extend_from_slice(&sources[&world]);
            }
        }
        assert_eq!(can_end.len(), sources.len(), "some order can never end");
    }
}

fn requested() -> Handshake {
    let mut machine = Handshake::new(true);
    machine.step(Input::Connect);
    assert_eq!(machine.step(Input::Resolved), Some(Action::Request));
    machine
}

#[test]
fn a_busy_process_on_a_live_host_is_waited_for_without_end() {
    let mut machine = requested();
    for _ in 0..100 {
        assert_eq!(machine.step(Input::Timer), Some(Action::Probe));
        assert_eq!(machine.step(Input::Probed { answered: true }), Some(Action::Wait));
        assert_eq!(machine.step(Input::Timer), Some(Action::Probe));
        assert_eq!(machine.step(Input::Ended(End::TimedOut)), Some(Action::Pause));
        assert_eq!(machine.step(Input::Timer), Some(Action::Dial));
        assert_eq!(machine.step(Input::Resolved), Some(Action::Request));
    }
}

#[test]
fn a_silent_host_is_given_up_and_may_still_call() {
    let mut machine = requested();
    assert_eq!(machine.step(Input::Timer), Some(Action::Probe));
    assert_eq!(machine.step(Input::Timer), Some(Action::GiveUp));
    assert_eq!(machine.step(Input::Request), Some(Action::Accept));
    assert_eq!(machine.step(Input::Ended(End::Lost)), Some(Action::Forget));
}

#[test]
fn attempts_that_keep_breaking_are_given_up() {
    let mut machine = requested();
    for _ in 1..MOST_LOSSES {
        assert_eq!(machine.step(Input::Ended(End::Lost)), Some(Action::Pause));
        assert_eq!(machine.step(Input::Timer), Some(Action::Dial));
    }
    assert_eq!(machine.step(Input::Ended(End::Lost)), Some(Action::GiveUp));
}
