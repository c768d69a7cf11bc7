//! Jobs of thousands.

use pml::{Any, Rank, Tag};
use testkit::CountingAllocator;

use crate::network::{bare, drive, job, network, plain, values};

const SIZE: u32 = 4096;

#[test]
fn a_peer_never_contacted_costs_at_most_256_bytes() {
    // Rank 0's whole heap use, with every address in hand, after a message to the last rank.
    let held = |size: u32| {
        let net = network(|_| {});
        let open = |rank| plain(bare(), &net).open(Rank(rank), size).unwrap();
        let others: Vec<_> = (1..size).map(open).collect();
        let (worker, usage) = CountingAllocator::measure(|| {
            let first = open(0);
            let addresses =
                [&first].into_iter().chain(&others).map(|it| it.address().to_vec()).collect();
            let worker = first.connect(addresses).unwrap();
            worker.send((Rank(size - 1), Tag(0)), "hello").unwrap();
            worker
        });
        assert_eq!(values(&worker, "pml_connections")[0], 1);
        usage.held
    };
    let each = (held(SIZE) - held(2)) / (SIZE as isize - 2);
    eprintln!("{each} bytes for each peer never contacted");
    assert!(each <= 256, "{each}");
}

#[test]
fn four_thousand_ranks_report_to_one_and_hear_back() {
    let net = network(|_| {});
    let workers = job(SIZE, |_| plain(bare(), &net));
    let root = (Rank(0), Tag(0));
    let reports: Vec<_> = workers[1..].iter().map(|it| it.isend(root, vec![it.rank().0])).collect();
    let heard: Vec<_> = (1..SIZE).map(|_| workers[0].irecv((Any, Any), vec![0_u32])).collect();
    drive(&workers, || heard.iter().chain(&reports).all(|it| it.outcome().is_some()));

    for receive in heard {
        let (status, report) = receive.wait().unwrap();
        assert_eq!(report, [status.rank.0]);
        workers[0].send((status.rank, Tag(0)), &[!status.rank.0]).unwrap();
    }
    for worker in &workers[1..] {
        assert_eq!(worker.recv_vec::<u32>(root).unwrap().1, [!worker.rank().0]);
        assert_eq!(values(worker, "pml_connections")[0], 1);
    }
}
