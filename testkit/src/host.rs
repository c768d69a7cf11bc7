//! Processes that stand for hosts: each in a network namespace of its own, which ends with it.

use std::fs::File;
use std::os::fd::AsFd;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use rustix::thread::{UnshareFlags, gettid, move_into_link_name_space, unshare_unsafe};

use crate::Process;

/// One process's host. It has loopback, and no way out but the cables that the test lays.
///
/// This needs `ip`, `nft` for [`drop_incoming`](Self::drop_incoming), and the right to make
/// namespaces. Methods that take ranks are called by every process.
#[derive(Debug)]
pub struct Host<'a> {
    me: &'a Process,
    /// By rank, a thread that is in the host's namespace.
    threads: Vec<String>,
}

impl<'a> Host<'a> {
    /// Moves this thread, and what it starts from now on, to a new host. Every process calls it.
    pub fn new(me: &'a Process) -> Self {
        // SAFETY: a network namespace changes nothing about memory or descriptors.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("making a network namespace");
        let threads = me.all_gather(gettid().as_raw_nonzero().to_string().as_bytes());
        let threads = threads.into_iter().map(|id| String::from_utf8(id).expect("digits"));
        let host = Self { me, threads: threads.collect() };
        // IPv6 addresses are usable at once without duplicate detection.
        host.run("ip link set lo up; echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad");
        host
    }

    /// Runs a shell script on this host, and returns what it prints.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        let output = Command::new("sh").args(["-ec", script]).output().expect("a shell");
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// Joins ranks 0 and 1 by a device called `name`. In `address`, `N` stands for the rank plus 1.
    pub fn cable(&self, name: &str, address: &str) {
        if self.me.rank() == 0 {
            let other = &self.threads[1];
            self.run(&format!("ip link add {name} type veth peer name {name} netns {other}"));
        }
        self.bring_up(name, address);
    }

    /// Joins all ranks to one switch, each by a device called `name`. `address` is as for `cable`.
    pub fn switch(&self, name: &str, address: &str) {
        if self.me.rank() == 0 {
            let mut script = format!("ip link add {name} type bridge\n");
            for (port, thread) in self.threads.iter().enumerate().skip(1) {
                script += &format!(
                    "ip link add {name}p{port} master {name} up type veth \
                     peer name {name} netns {thread}\n"
                );
            }
            self.run(&script);
        }
        self.bring_up(name, address);
    }

    fn bring_up(&self, name: &str, address: &str) {
        self.me.barrier();
        let address = address.replace('N', &(self.me.rank() + 1).to_string());
        // Without segmentation offload, a firewall sees and drops single datagrams.
        self.run(&format!(
            "ip addr add {address} dev {name}; ip link set {name} gso_max_segs 1 up"
        ));
        self.await_link(name);
        self.me.barrier();
    }

    /// Waits until the device called `name` has a carrier and usable addresses.
    pub fn await_link(&self, name: &str) {
        let state = format!("ip -o link show {name}; ip -o addr show {name}");
        let works = |state: String| state.contains("state UP") && !state.contains("tentative");
        while !works(self.run(&state)) {
            sleep(Duration::from_millis(10));
        }
    }

    /// Leaves this host for that of `rank`.
    pub fn move_to(self, rank: u32) {
        let host = File::open(format!("/proc/{}/ns/net", self.threads[rank as usize]));
        move_into_link_name_space(host.expect("a live rank").as_fd(), None)
            .expect("changing hosts");
    }

    /// Drops the incoming UDP datagrams that match an nftables expression.
    pub fn drop_incoming(&self, matching: &str) {
        self.run(&format!(
            "nft 'add table inet faults
                  add chain inet faults input {{ type filter hook input priority 0; }}
                  add rule inet faults input meta l4proto udp {matching} drop'"
        ));
    }

    /// Drops `percent` of the incoming UDP datagrams, at random.
    pub fn lose(&self, percent: u32) {
        self.drop_incoming(&format!("numgen random mod 100 < {percent}"));
    }
}
