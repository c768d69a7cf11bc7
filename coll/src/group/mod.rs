//! Groups: their ranks, their tagged messages, and running collectives in them.

mod bootstrap;
mod entry;
mod recovery;
mod split;
mod splitting;
mod swap;

use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use pml::btl::Classifier;
use pml::{Context, Dest, Holder, Pattern, Rank, Reservation, Sink, Source, Status, Tag};

pub use self::bootstrap::Bootstrap;
pub use self::splitting::Splitting;
use crate::executor::Executor;
use crate::members::{Channel, LANES, Members, Resources};
use crate::op::Operator;
use crate::request::hand_back;
use crate::schedule::{Hosts, Kind, Limits, Topology};
use crate::sequence::Sequence;
use crate::{
    Cause, Collective, Error, Failed, Input, Output, Persistent, RankMap, Request, Result,
};

/// Some ranks of a job, numbered from zero, with contexts of their own. `H` is the `&Worker` or
/// [`Handle`](pml::Handle) that it belongs to.
///
/// Every member makes the group's collectives in the same order, which is why they take `&mut
/// self`. Threads or tasks that make collectives independently each take a
/// [duplicate](Self::duplicate).
///
/// Dropping a group involves no other rank, and its started collectives go on. The exception is a
/// group in which a collective has failed on this rank. Other ranks may be waiting in calls that
/// this one has skipped, so it is [revoked](Self::revoke), which also ends those under way.
pub struct Group<H: Holder> {
    holder: H,
    members: Arc<Members>,
    topology: Topology,
    knows_hosts: bool,
    sequence: Sequence,
    apart: Option<Apart>,
    /// For blocking collectives: one for each kind, which is likely to be repeated as it was.
    executors: [Option<Box<Executor>>; Kind::COUNT],
}

/// What a group needs if its blocking collectives are ordered apart from those that it starts.
struct Apart {
    blocking: Sequence,
    /// Ranks find their hosts at different points among the started collectives, so those go on as
    /// they began.
    started: Topology,
}

impl<H: Holder> fmt::Debug for Group<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group({} of {})", self.rank(), self.size())
    }
}

impl<H: Holder> Group<H> {
    /// The group of `members`, made with no communication, for a runtime that needs one before its
    /// ranks have met. Each member passes the same ranks and the same
    /// [well-known](pml::Worker::reserve_well_known_contexts) contexts. It takes no account of
    /// hosts until it [finds](Self::find_hosts) them. Programs start with [`world`](Self::world)
    /// instead.
    ///
    /// # Errors
    ///
    /// [`Cause::InvalidRank`] if this rank is not a member.
    pub fn predefined(holder: H, members: &RankMap, contexts: Reservation) -> Result<Self> {
        let (me, block) = (holder.worker().rank(), contexts.block());
        if members.position(me).is_none() {
            return Err(Error::local(me, Cause::InvalidRank, "this rank is not a member"));
        }
        let classifier = Classifier::new(holder.worker().device_memory().cloned());
        // Ranks that cannot tell count as one host, which costs speed at worst.
        let host = pml::btl::net::host_id().map_or([0; 16], |id| id.0);
        let resources = Arc::new(Resources { classifier, scratch: Default::default(), host });
        let routes = members.as_slice().iter().map(|&rank| (rank, block));
        Ok(Self::new(holder, Members::new(routes, (me, contexts), resources), 0))
    }

    fn new(holder: H, members: Members, remote: usize) -> Self {
        let (me, size) = (members.me, members.size() - remote);
        let topology = Topology {
            me,
            size,
            remote,
            hosts: None,
            is_one_host: false,
            limits: &Limits::DEFAULT,
        };
        Self {
            holder,
            members: Arc::new(members),
            topology,
            knows_hosts: size <= 2,
            sequence: Sequence::new(0..LANES),
            apart: None,
            executors: Default::default(),
        }
    }

    /// Replaces the members' hosts and the algorithms' limits. Members with no host become the
    /// other side.
    #[cfg(test)]
    pub(crate) fn pretend(&mut self, hosts: &[usize], limits: &'static Limits) {
        (self.topology.size, self.topology.remote) =
            (hosts.len(), self.members.size() - hosts.len());
        self.topology.limits = limits;
        self.set_hosts(hosts);
    }

    /// Takes each member's host.
    fn set_hosts<T: Eq + Hash>(&mut self, hosts: &[T]) {
        self.topology.hosts = Hosts::new(hosts);
        self.topology.is_one_host = hosts.iter().all(|host| *host == hosts[0]);
        (self.knows_hosts, self.executors) = (true, Default::default());
    }

    /// The worker or handle.
    pub fn holder(&self) -> &H {
        &self.holder
    }

    /// This rank's number in the group.
    #[inline]
    pub fn rank(&self) -> Rank {
        Rank(self.members.me as u32)
    }

    /// The number of ranks in the group, or on this rank's side of an
    /// [intergroup](crate#intergroups).
    #[inline]
    pub fn size(&self) -> u32 {
        self.topology.size as u32
    }

    /// The number of ranks on the other side, which is zero unless the group is an intergroup.
    #[inline]
    pub fn remote_size(&self) -> u32 {
        self.topology.remote as u32
    }

    /// Each member's rank in the job. Those of another side come last.
    pub fn members(&self) -> &RankMap {
        &self.members.ranks
    }

    fn own_side(&self) -> &[Rank] {
        &self.members.ranks.as_slice()[..self.topology.size]
    }

    /// The error of what only an ordinary group can do.
    fn intergroup_error(&self) -> Error {
        Error::local(self.members.own_job_rank(), Cause::Other, "the group is an intergroup")
    }

    /// Lets ranks differ in how they interleave the collectives that they [run](Self::run) with
    /// those that they [start](Self::start), as some MPI programs do. Splits count as started. In
    /// return, all ranks must make each collective in the same one of those ways, and only three
    /// started ones move at a time.
    ///
    /// Every member calls it at the same point, with no collective under way.
    pub fn order_blocking_apart(&mut self) {
        self.sequence = Sequence::new(1..LANES);
        self.apart = Some(Apart { blocking: Sequence::new(0..1), started: self.topology.clone() });
    }

    /// Runs a collective, and returns when this rank's part is over. It can then be run again.
    ///
    /// # Errors
    ///
    /// See [When a collective fails](crate#when-a-collective-fails).
    #[inline(always)]
    pub fn run<T, I: Input<T>, O: Output<T>, R: Operator<T>>(
        &mut self,
        collective: &mut Collective<T, I, O, R>,
    ) -> Result<()> {
        let (members, topology) = (&self.members, &self.topology);
        let executor = &mut self.executors[collective.form.kind as usize];
        let executor = executor.get_or_insert_with(|| Executor::new(members, topology));
        // SAFETY: the collective stays here until the worker has run the executor to its end, and
        // nothing advances that again before it is loaded again.
        if let Err(error) = unsafe { collective.load(executor) } {
            return Err(self.refuse(error));
        }
        let sequence = self.apart.as_mut().map_or(&mut self.sequence, |it| &mut it.blocking);
        let ran = self.holder.worker().run(executor.set_turn(sequence.next()), &mut **executor);
        if ran.is_ok() {
            sequence.advance();
        }
        executor.outcome(ran)
    }

    /// Tells the other members that this rank takes no part in a collective, nor in any later one.
    #[cold]
    fn refuse(&self, error: Error) -> Error {
        self.revoke_for(error.rank(), error.cause());
        error
    }

    /// Starts a collective that owns its buffers, or starts one again that a request has given
    /// back.
    ///
    /// Any number may be under way. Four move at a time, and each of the others when the one that
    /// started four before it has ended.
    ///
    /// # Errors
    ///
    /// The group is revoked, or is now because the collective names a rank outside it. Or the
    /// worker refused, and the call counts as not made. Any other error is the request's.
    #[expect(clippy::type_complexity, reason = "an alias would hide the collective")]
    pub fn start<T, I, O, R>(
        &mut self,
        collective: impl Into<Persistent<Collective<T, I, O, R>>>,
    ) -> Result<Request<H, Collective<T, I, O, R>>, Failed<Collective<T, I, O, R>>>
    where
        T: 'static,
        I: Input<T> + Send + 'static,
        O: Output<T> + Send + 'static,
        R: Operator<T> + Send + 'static,
    {
        let Persistent(mut parts) = collective.into();
        let topology = self.apart.as_ref().map_or(&self.topology, |it| &it.started);
        let members = &self.members;
        parts.executor.take_if(|executor| !executor.serves(members, topology));
        let executor = parts.executor.get_or_insert_with(|| Executor::new(members, topology));
        // SAFETY: the collective is pinned, and out of reach until the request gives it back.
        if let Err(error) = unsafe { parts.collective.get_mut().load(executor) } {
            return Err(Failed { error: self.refuse(error), collective: Persistent(parts) });
        }
        let context = executor.set_turn(self.sequence.next());
        match pml::Request::spawn(self.holder.clone(), context, parts) {
            Ok(request) => {
                self.sequence.advance();
                Ok(Request(request))
            }
            Err(refused) => Err(hand_back(Err(refused)).expect_err("the worker refused")),
        }
    }
}

/// # Tagged messages
///
/// These go by the group's ranks, and match no receive outside the group. They go on after it is
/// revoked. For any other kind of send or receive, give the worker a [`dest`](Self::dest) or a
/// [`pattern`](Self::pattern).
impl<H: Holder> Group<H> {
    /// Sends `data` to `rank`, as [`Worker::send`](pml::Worker::send) does.
    pub fn send<S: Source + ?Sized>(&self, (rank, tag): (Rank, Tag), data: &S) -> Result<()> {
        self.holder.worker().send(self.dest(rank, tag)?, data).map_err(|it| self.worker_error(&it))
    }

    /// Receives as [`Worker::recv`](pml::Worker::recv) does. `None` accepts any source or tag, and
    /// the status has the source's rank in the group.
    pub fn recv<S: Sink + ?Sized>(
        &self,
        (source, tag): (impl Into<Option<Rank>>, impl Into<Option<Tag>>),
        buffer: &mut S,
    ) -> Result<Status> {
        let received = self.holder.worker().recv(self.pattern(source, tag)?, buffer);
        received.map(|status| self.translate(status)).map_err(|it| self.worker_error(&it))
    }

    /// Where a message for `rank` goes.
    pub fn dest(&self, rank: Rank, tag: Tag) -> Result<Dest> {
        Ok(self.members.dest(self.member(rank)?, Channel::TAGGED, tag))
    }

    /// What accepts the group's messages from `source` with `tag`.
    pub fn pattern(
        &self,
        source: impl Into<Option<Rank>>,
        tag: impl Into<Option<Tag>>,
    ) -> Result<Pattern> {
        let member = source.into().map(|rank| self.member(rank)).transpose()?;
        let source = member.map(|member| self.members.job_rank(member));
        Ok(Pattern::new(source, tag.into()).context(self.members.context(Channel::TAGGED)))
    }

    /// Changes the rank in the status of one of the group's messages to the group's number for it.
    pub fn translate(&self, mut status: Status) -> Status {
        status.rank =
            self.members().position(status.rank).map_or(status.rank, |it| Rank(it as u32));
        status
    }

    /// The context in which each member receives tagged messages, for a runtime that addresses them
    /// itself.
    pub fn contexts(&self) -> impl Iterator<Item = Context> {
        (0..self.members.size()).map(|member| self.members.context_of(member, Channel::TAGGED))
    }

    fn member(&self, rank: Rank) -> Result<usize> {
        let (me, size) = (self.members.own_job_rank(), self.members.size() as u32);
        let outside = || {
            Error::local(me, Cause::InvalidRank, format!("there is no {rank} in a group of {size}"))
        };
        (rank.0 < size).then_some(rank.0 as usize).ok_or_else(outside)
    }

    fn worker_error(&self, error: &pml::Error) -> Error {
        Error::of_worker(self.members.own_job_rank(), error)
    }
}
