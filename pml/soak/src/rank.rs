//! A rank's process: it does as the supervisor orders, and ends at the first thing that is wrong.

use std::io::{self, BufRead};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{panic, process, thread};

use anyhow::{Context, Result, bail, ensure};
use pml::{Deadline, Rank, Worker};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, getpid, kill_process, set_parent_process_death_signal};

use crate::audit::Verdicts;
use crate::footprint::Footprint;
use crate::orders::{Job, Order, Reply, write_line};
use crate::plan::{magnitude, seeded};
use crate::round::{Actions, Round, is_expected};
use crate::scenario::Fault;
use crate::tally::Tally;
use crate::transports::Devices;

/// The room for buffered sends, which a long round uses up.
const ATTACHED: usize = 1 << 20;

/// The worker's own counters that show which paths have run.
const PATHS: &[&str] = &[
    "pml_eager_sends",
    "pml_rendezvous_sends",
    "pml_allowance_stalls",
    "pml_early_fetches",
    "pml_unexpected_messages",
    "pml_gets",
    "pml_puts",
    "pml_copies",
    "pml_declined_transfers",
    "pml_staged_reads",
    "pml_staged_writes",
    "pml_sleeps",
    "sm_injected_busy",
    "sm_injected_failures",
    "usnic_fast_retransmits",
    "usnic_timeout_retransmits",
    "usnic_corrupt_datagrams",
    "usnic_out_of_memory",
    "verbs_out_of_memory",
    "verbs_declined_registration",
    "verbs_dmabuf_registrations",
    "cuda_out_of_memory",
    "cuda_ipc_out_of_memory",
    "cuda_ipc_gets",
    "cuda_ipc_refused_failed",
];

/// The round under way, for the report of a failure.
static ROUND: AtomicU64 = AtomicU64::new(0);

static DEVICES: OnceLock<Devices> = OnceLock::new();

pub(crate) fn serve() -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    // Unwinding would wait for peers, and so would dropping a worker.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        eprintln!("in round {}", ROUND.load(Relaxed));
        process::exit(1);
    }));
    extern "C" fn dump(_: libc::c_int) {
        // SAFETY: the supervisor asks only a job that has stood still for minutes, and then kills
        // it.
        unsafe { pml::tagwire_dump() }
    }
    // SAFETY: the handler has the right type.
    unsafe { libc::signal(libc::SIGUSR1, dump as *const () as libc::sighandler_t) };

    while let Some(order) = next_order(None)? {
        let Order::Open { job, rank } = order else { bail!("{order:?} came outside a job") };
        let devices = DEVICES.get_or_init(|| Devices::load(job.scenario));
        let tally = work(job, Rank(rank), devices).unwrap_or_else(|error| panic!("{error:#}"));
        reply(&Reply::Done(tally))?;
    }
    Ok(())
}

/// Runs one job. The caller sends the reply to its last order.
fn work(job: Job, rank: Rank, devices: &Devices) -> Result<Tally> {
    let unconnected = devices.open(job, rank)?;
    reply(&Reply::Address(unconnected.address().to_vec()))?;
    let Some(Order::Connect { addresses }) = next_order(None)? else { bail!("no addresses came") };
    let worker = unconnected.connect(addresses)?;
    ensure!(worker.attach_buffer(vec![0; ATTACHED]).is_ok());
    let mut member = Member { job, devices, worker: Some(worker), tally: Tally::default() };
    loop {
        reply(&Reply::Done(std::mem::take(&mut member.tally)))?;
        match next_order(member.worker.as_ref())?.context("the supervisor has gone")? {
            Order::Run { rounds } => member.run(rounds)?,
            Order::Close => break,
            order => bail!("{order:?} came inside a job"),
        }
    }
    member.check_queues()?;
    member.close()?;
    Ok(member.tally)
}

struct Member<'a> {
    job: Job,
    devices: &'a Devices,
    /// `None` once it has been closed.
    worker: Option<Worker>,
    tally: Tally,
}

impl Member<'_> {
    fn run(&mut self, rounds: Range<u64>) -> Result<()> {
        let worker = self.worker.as_ref().context("the worker is closed")?;
        let fate = self.job.victim.filter(|victim| victim.rank == worker.rank().0);
        let (mut actions, mut verdicts) = (Actions::default(), Verdicts::default());
        for round in rounds {
            match fate.filter(|fate| fate.round == round) {
                Some(fate) if fate.killed => die_soon(self.job),
                Some(_) => break,
                None => {}
            }
            ROUND.store(round, Relaxed);
            Round::new(worker, self.devices, &mut actions, self.job, round).run(&mut verdicts);
        }
        for reading in actions.readings().into_iter().chain(verdicts.readings()) {
            self.tally.add(reading.name, reading.value);
        }
        match fate {
            Some(fate) if fate.killed => loop {
                thread::park();
            },
            Some(_) => self.close(),
            None => Ok(()),
        }
    }

    /// Once every rank has done every round, a message that is still waiting came twice.
    fn check_queues(&self) -> Result<()> {
        let Some(worker) = &self.worker else { return Ok(()) };
        let calm = self.job.victim.is_none() && self.job.scenario.fault != Fault::Starved;
        let snapshot = worker.snapshot()?;
        let is_empty = |queue| snapshot.total(queue) == Some(0);
        let clean = is_empty("pml_posted") && (is_empty("pml_unexpected") || !calm);
        ensure!(clean, "something is left over:\n{}", worker.dump()?);
        Ok(())
    }

    fn close(&mut self) -> Result<()> {
        let Some(worker) = self.worker.take() else { return Ok(()) };
        let snapshot = worker.snapshot()?;
        PATHS.iter().for_each(|name| self.tally.add(name, snapshot.total(name).unwrap_or(0)));
        match worker.close() {
            Err(error) if !is_expected(self.job, &error) => Err(error).context("closing"),
            _ => Ok(()),
        }
    }
}

/// Has the process killed within a few milliseconds, whatever it is doing then.
fn die_soon(job: Job) {
    let delay = Duration::from_micros(magnitude(&mut seeded(&[job.seed]), 4000) as u64);
    thread::spawn(move || {
        thread::sleep(delay);
        kill_process(getpid(), Signal::KILL)
    });
}

fn reply(reply: &Reply) -> Result<()> {
    write_line(io::stdout(), reply)
}

/// The next order that changes anything.
fn next_order(worker: Option<&Worker>) -> Result<Option<Order>> {
    loop {
        match read_order(worker)? {
            Some(Order::Measure) => reply(&Reply::Footprint(Footprint::now(
                DEVICES.get().map_or(0, Devices::objects),
            )?))?,
            order => return Ok(order),
        }
    }
}

/// Waits for an order. Peers may still need `worker`, so it makes progress as in an event loop.
fn read_order(worker: Option<&Worker>) -> Result<Option<Order>> {
    let orders = io::stdin();
    while let Some(worker) = worker {
        let timeout = match worker.arm() {
            Deadline::Now => Some(Duration::ZERO),
            Deadline::At(time) => Some(time.saturating_duration_since(Instant::now())),
            Deadline::Never => None,
        };
        let (timeout, descriptor) =
            (timeout.map(Timespec::try_from).transpose()?, worker.descriptor()?);
        let mut both =
            [PollFd::new(&orders, PollFlags::IN), PollFd::new(&descriptor, PollFlags::IN)];
        if poll(&mut both, timeout.as_ref()).is_ok() && !both[0].revents().is_empty() {
            break;
        }
    }
    let line = orders.lock().lines().next().transpose()?;
    Ok(line.as_deref().map(serde_json::from_str).transpose()?)
}
