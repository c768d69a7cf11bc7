//! Ranks on hosts of their own, with nothing configured. `cargo xtask test net` runs these.

use pml::{Builder, Error, Rank, Tag, Worker};
use testkit::{Host, Process, assert_pattern, pattern, processes};

use crate::stack::{counter, other};

const LARGE: usize = 8 << 20;

fn join(me: &Process, settings: &[(&str, &str)]) -> Worker {
    let set = |builder: Builder, &(name, value)| builder.set(name, value).unwrap();
    pml::testing::join(settings.iter().fold(Builder::from_env().unwrap(), set), me).unwrap()
}

/// Sends a large message from rank 0 to rank 1, and another back.
fn exchange(worker: &Worker) {
    for sender in 0..2 {
        if worker.rank() == Rank(sender) {
            worker.send((other(worker), Tag(0)), &pattern(sender.into(), LARGE)).unwrap();
        } else {
            let (_, data) = worker.recv_vec((Rank(sender), Tag(0))).unwrap();
            assert_eq!(data.len(), LARGE);
            assert_pattern(sender.into(), &data);
        }
    }
}

/// The bytes of messages that have come through the UDP endpoint on `interface`.
fn received(worker: &Worker, interface: &str) -> usize {
    let snapshot = worker.snapshot().unwrap();
    let slot = snapshot.devices.iter().position(|name| name.split(',').nth(1) == Some(interface));
    snapshot.get("usnic_bytes_received").unwrap().values[slot.expect(interface)] as usize
}

#[test]
#[ignore = "needs network namespaces"]
fn neighbours_use_shared_memory_and_other_hosts_udp() {
    processes(3, |me| {
        let host = Host::new(me);
        host.switch("eth0", "10.1.0.N/16");
        host.lose(5);
        if me.rank() == 2 {
            host.move_to(0);
        }
        let worker = join(me, &[]);
        if me.rank() == 2 {
            worker.send((Rank(0), Tag(1)), &pattern(2, LARGE)).unwrap();
        } else {
            exchange(&worker);
        }
        if me.rank() == 0 {
            assert_pattern(2, &worker.recv_vec((Rank(2), Tag(1))).unwrap().1);
            assert_eq!((received(&worker, "eth0") / LARGE, received(&worker, "lo")), (1, 0));
            assert!(counter(&worker, "usnic_fast_retransmits") > 0);
        }
        worker.close().unwrap();
    });
}

#[test]
#[ignore = "needs network namespaces"]
fn hosts_that_share_a_bridge_address_use_their_real_link() {
    processes(2, |me| {
        let host = Host::new(me);
        // The bridge is listed first, and only it is on the same subnet as the other host's.
        host.run(
            "ip link add docker0 up type bridge; ip addr add 172.17.0.1/16 dev docker0
             ip link add veth0 up master docker0 type veth peer name veth1; ip link set veth1 up",
        );
        host.await_link("docker0");
        host.cable("eth0", "10.N.0.1/16");
        host.run("ip route add 10.0.0.0/8 dev eth0");
        let worker = join(me, &[]);
        exchange(&worker);
        assert_eq!((received(&worker, "eth0") / LARGE, received(&worker, "docker0")), (1, 0));
        worker.close().unwrap();
    });
}

#[test]
#[ignore = "needs network namespaces"]
fn a_link_that_fails_the_path_check_gives_way_to_one_that_works() {
    processes(2, |me| {
        let host = Host::new(me);
        host.cable("eth0", "10.1.0.N/16");
        host.cable("eth1", "10.2.0.N/16");
        host.drop_incoming("iifname eth0 meta length > 400");
        let worker = join(me, &[]);
        exchange(&worker);
        assert_eq!((received(&worker, "eth0"), received(&worker, "eth1") / LARGE), (0, 1));
        worker.close().unwrap();
    });
}

#[test]
#[ignore = "needs network namespaces"]
fn with_no_working_link_the_error_names_the_device_and_the_cause() {
    processes(2, |me| {
        let host = Host::new(me);
        host.cable("eth0", "10.1.0.N/16");
        host.drop_incoming("meta length > 400");
        let worker = join(me, &[]);
        let error = worker.send((other(&worker), Tag(0)), "hello").unwrap_err();
        let text = error.to_string();
        assert!(matches!(error, Error::Unreachable { .. }), "{text}");
        assert!(text.contains("usnic_0,eth0,10.1.0.") && text.contains("MTU"), "{text}");
        me.barrier();
    });
}

#[test]
#[ignore = "needs network namespaces"]
fn a_large_message_is_striped_over_two_links() {
    for stripe in ["on", "off"] {
        processes(2, |me| {
            let host = Host::new(me);
            for (name, address) in [("eth0", "10.1.0.N/16"), ("eth1", "10.2.0.N/16")] {
                host.cable(name, address);
                host.run(&format!(
                    "tc qdisc add dev {name} root tbf rate 1gbit burst 128kb limit 4mb"
                ));
            }
            let worker = join(me, &[("stripe", stripe)]);
            // The first large message is what brings the second link up.
            exchange(&worker);
            me.barrier();
            let before = ["eth0", "eth1"].map(|name| received(&worker, name));
            exchange(&worker);
            let shares =
                [received(&worker, "eth0") - before[0], received(&worker, "eth1") - before[1]];
            let least = shares[0].min(shares[1]);
            assert!(if stripe == "on" { least > LARGE / 4 } else { least == 0 }, "{shares:?}");
            worker.close().unwrap();
        });
    }
}

#[test]
#[ignore = "needs network namespaces"]
fn a_partition_fails_the_operations_on_that_peer_only() {
    processes(3, |me| {
        let host = Host::new(me);
        host.switch("eth0", "10.1.0.N/16");
        let worker = join(me, &[("usnic_timeout", "2 s")]);
        if me.rank() == 0 {
            (1..3).for_each(|rank| drop(worker.recv_vec::<u8>((Rank(rank), Tag(1))).unwrap()));
            host.drop_incoming("ip saddr 10.1.0.3");
            let error = worker.recv_vec::<u8>((Rank(2), Tag(1))).unwrap_err().to_string();
            assert!(error.contains("rank 2") && error.contains("silent for 2s"), "{error}");
        } else {
            worker.send((Rank(0), Tag(1)), "hello").unwrap();
        }
        if me.rank() < 2 {
            exchange(&worker);
        }
        me.barrier();
    });
}
