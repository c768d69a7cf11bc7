//! Fixed work for `cargo xtask test counts`, which counts what `counted` does under callgrind.
//!
//! Usage: `counts CASE MESSAGES`. One thread plays both ranks, so no wait depends on timing.

use std::array;
use std::sync::Arc;

use btl::local::{Config, Network};
use pml::{Builder, Rank, Raw, Tag, Unconnected, Worker};

const WINDOW: usize = 16;

fn job(size: u32, builder: impl Fn() -> Builder) -> Vec<Worker> {
    let opened: Vec<_> = (0..size).map(|rank| builder().open(Rank(rank), size).unwrap()).collect();
    let addresses: Arc<[Vec<u8>]> = opened.iter().map(|it| it.address().to_vec()).collect();
    let connect = |unconnected: Unconnected| {
        let addresses = Arc::clone(&addresses);
        unconnected.connect_with(move |rank| Ok(addresses[rank.0 as usize].clone())).unwrap()
    };
    let workers: Vec<_> = opened.into_iter().map(connect).collect();
    // Every rank has spoken to rank 0 once.
    for worker in &workers[1..] {
        worker.send((Rank(0), Tag(0)), "").unwrap();
        workers[0].recv((worker.rank(), Tag(0)), &mut [0_u8; 0]).unwrap();
    }
    workers
}

#[unsafe(no_mangle)]
#[inline(never)]
fn counted(work: &mut dyn FnMut()) {
    work();
    // Not a tail call, which callgrind would take for the end of the function.
    std::hint::black_box(());
}

fn main() {
    let arguments: Vec<_> = std::env::args().collect();
    let [_, case, messages] = &arguments[..] else { panic!("usage: counts CASE MESSAGES") };
    let (only, network) = (
        |btl| Builder::default().set("btl", btl).unwrap(),
        Network::new(Config::default()).unwrap(),
    );
    let simulated = || {
        let network = network.clone();
        only("self").transport(move |identity| network.open(identity))
    };
    let workers = match case.as_str() {
        "2-peers" => job(3, simulated),
        "4096-peers" => job(4097, simulated),
        _ => job(2, || only("sm")),
    };
    let (receiver, sender) = (&workers[0], &workers[1]);
    let (to, from) = (|tag| (Rank(0), Tag(tag)), |tag| (Rank(1), Tag(tag)));

    let mut buffers: Vec<&'static mut [u64; 1]> =
        (0..WINDOW).map(|_| Box::leak(Box::new([0]))).collect();
    // Makes room for a window of receives.
    drop([(); WINDOW].map(|()| receiver.irecv(from(0), Vec::<u8>::new())));
    let mut receives = Vec::with_capacity(WINDOW);
    let mut window = || match case.as_str() {
        "blocking" | "2-peers" | "4096-peers" => {
            for _ in 0..WINDOW {
                sender.send(to(0), &[1_u64]).unwrap();
                receiver.recv(from(0), &mut [0_u64]).unwrap();
            }
        }
        "non-blocking" | "out-of-order" => {
            let flip = if case == "out-of-order" { WINDOW as u32 - 1 } else { 0 };
            receives.extend(
                (0..).zip(buffers.drain(..)).map(|(tag, it)| receiver.irecv(from(tag), it)),
            );
            (0..WINDOW as u32)
                .for_each(|tag| _ = sender.isend(to(tag ^ flip), &[1_u64]).wait().unwrap());
            buffers.extend(receives.drain(..).map(|receive| receive.wait().unwrap().1));
        }
        // As the MPI library does it.
        "tokens" => {
            // SAFETY: the buffers are leaked, and each receive ends below.
            let raw =
                |buffer: &mut &mut [u64; 1]| unsafe { Raw::host(buffer.as_mut_ptr().cast(), 8) };
            let tokens: [_; WINDOW] =
                array::from_fn(|at| receiver.try_post(from(0), raw(&mut buffers[at])).unwrap());
            (0..WINDOW).for_each(|_| {
                if !sender.try_send(to(0), &[1_u64]) {
                    sender.send(to(0), &[1_u64]).unwrap();
                }
            });
            for token in tokens {
                // SAFETY: the token is this worker's, and ends in one of the two calls.
                unsafe {
                    if receiver.try_finish(token).is_none() {
                        receiver.resume(token).unwrap().wait().unwrap();
                    }
                }
            }
        }
        "unexpected" => {
            (0..WINDOW as u32).for_each(|tag| sender.send(to(tag), &[1_u64]).unwrap());
            for tag in (0..WINDOW as u32).cycle().skip(WINDOW - 1).take(WINDOW) {
                receiver.recv(from(tag), &mut [0_u64]).unwrap();
            }
        }
        _ => panic!("there is no case {case}"),
    };
    let windows = messages.parse::<usize>().unwrap() / WINDOW;
    (0..windows / 10).for_each(|_| window());
    counted(&mut || (0..windows).for_each(|_| window()));
}
