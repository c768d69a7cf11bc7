//! A worker's address, as another worker reads it and then connects by it.

#![no_main]

use btl::local::{Config, Network};
use fuzz::{Edit, edited, pattern};
use pml::{Builder, Rank, Tag, Unconnected};

fn open(network: &Network, rank: u32) -> Unconnected {
    let mut builder = Builder::default().set("btl", "self").unwrap();
    for network in [network.clone(), network.clone()] {
        builder = builder.transport(move |identity| network.open(identity));
    }
    builder.open(Rank(rank), 2).unwrap()
}

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<Edit>)| {
    let (is_long, edits) = input;
    let network = Network::new(Config::default()).unwrap();
    let (sender, receiver) = (open(&network, 0), open(&network, 1));
    let honest = vec![sender.address().to_vec(), receiver.address().to_vec()];
    let altered = edited(&honest[1], &edits);
    let is_intact = altered == honest[1];

    let sender = match sender.connect(vec![honest[0].clone(), altered]) {
        Ok(sender) => sender,
        Err(error) => {
            return assert!(!is_intact && error.to_string().contains("rank 1"), "{error}");
        }
    };
    let receiver = receiver.connect(honest).unwrap();
    let message = pattern(1, if is_long { 200_000 } else { 100 });
    let send = sender.isend(pml::Dest::new(Rank(1), Tag(0)).synchronous(), message.clone());
    let receive = receiver.irecv((pml::Any, Tag(0)), vec![0_u8; message.len()]);
    let ended = (0..100).any(|_| {
        for worker in [&sender, &receiver] {
            // Arming makes a worker look at transports that it has not used yet.
            if !worker.progress() {
                worker.arm();
            }
        }
        send.outcome().is_some()
    });
    assert!(ended, "the send hangs\n{}", sender.dump().unwrap());
    match send.wait() {
        Ok(_) => assert!(receive.wait().unwrap().1 == message),
        Err(failed) => assert!(!is_intact, "{failed}"),
    }
});
