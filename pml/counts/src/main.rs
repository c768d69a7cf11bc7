//! Fixed work for `cargo xtask test counts`, which counts what `counted` does under callgrind.
//!
//! Usage: `counts MESSAGES CASE [handle] [context] [cuda]`. One thread plays both ranks, so no wait
//! depends on timing. It prints how often the counted work asked the CUDA driver about an address.

use std::array;
use std::ffi::c_char;
use std::num::NonZeroUsize;
use std::sync::Arc;

use btl::local::{Config, Network};
use libloading::Library;
use pml::{Builder, Context, Dest, Pattern, Rank, Raw, Sharing, Tag, Token, Unconnected, Worker};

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

/// The work of sending and receiving [`WINDOW`] messages. Only a macro can call `isend` and `irecv`
/// on both workers and handles.
macro_rules! window {
    ($case:expr, $context:expr, $workers:expr) => {{
        let (case, context, receiver, sender) =
            ($case.as_str(), $context, &$workers[0], &$workers[1]);
        let to = move |tag| Dest::from((Rank(0), Tag(tag))).context(context);
        let from = move |tag| Pattern::from((Rank(1), Tag(tag))).context(context);
        let mut buffers: Vec<&'static mut [u64; 1]> =
            (0..WINDOW).map(|_| Box::leak(Box::new([0]))).collect();
        let mut receives = Vec::with_capacity(WINDOW);
        move || match case {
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
                // SAFETY: the words outlive their operations, each of which ends below.
                let raw = |word: &mut [u64; 1]| unsafe { Raw::new(word.as_mut_ptr().cast(), 8) };
                let (cookie, mut word) = (NonZeroUsize::MIN, [1]);
                let tokens: [_; WINDOW] = array::from_fn(|at| {
                    receiver.start_recv(from(0), raw(buffers[at]), cookie).unwrap()
                });
                for _ in 0..WINDOW {
                    let token = sender.start_send(to(0), raw(&mut word), cookie).unwrap();
                    token.into_iter().for_each(|token| finish(sender, token));
                }
                tokens.into_iter().for_each(|token| finish(receiver, token));
            }
            "unexpected" => {
                (0..WINDOW as u32).for_each(|tag| sender.send(to(tag), &[1_u64]).unwrap());
                for tag in (0..WINDOW as u32).cycle().skip(WINDOW - 1).take(WINDOW) {
                    receiver.recv(from(tag), &mut [0_u64]).unwrap();
                }
            }
            _ => panic!("there is no case {case}"),
        }
    }};
}

fn main() {
    let arguments: Vec<_> = std::env::args().collect();
    let [_, messages, case, options @ ..] = &arguments[..] else { panic!("too few arguments") };
    let has = |option: &str| options.iter().any(|it| it == option);
    let driver = has("cuda").then(load_driver);
    let questions = || driver.as_ref().map_or(0, |count| count());

    let only = |btl| {
        let builder = Builder::default().set("btl", btl).unwrap();
        if has("cuda") { builder } else { builder.set("cuda", "off").unwrap() }
    };
    let network = Network::new(Config::default()).unwrap();
    let simulated = || {
        let network = network.clone();
        only("self").transport(move |identity| network.open(identity))
    };
    let workers = match case.as_str() {
        "2-peers" => job(3, simulated),
        "4096-peers" => job(4097, simulated),
        _ => job(2, || only("sm")),
    };
    let windows = messages.parse::<usize>().unwrap() / WINDOW;
    let measure = |window: &mut dyn FnMut()| {
        (0..windows / 10).for_each(|_| window());
        let before = questions();
        counted(&mut || (0..windows).for_each(|_| window()));
        println!("{}", questions() - before);
    };
    let context = Context::new(has("context").into()).unwrap();
    if has("handle") {
        let handles: Vec<_> = workers.into_iter().map(|it| it.into_handle().unwrap()).collect();
        measure(&mut window!(case, context, handles));
    } else {
        measure(&mut window!(case, context, workers));
    }
}

#[inline(always)]
fn finish(worker: &Worker<impl Sharing>, token: Token) {
    // SAFETY: the token is this worker's, and ends in one of the two calls.
    unsafe {
        if worker.try_finish(token, |_, _| ()).is_none() {
            wait(worker, token);
        }
    }
}

/// # Safety
///
/// As for `Worker::finish`.
#[inline(never)]
unsafe fn wait(worker: &Worker<impl Sharing>, token: Token) {
    // SAFETY: as the caller promises.
    unsafe { worker.finish(token, |_, _| ()) }.unwrap();
}

/// Initialises the simulated driver, which the lane has put on the library path. The result counts
/// the questions that it has been asked about addresses.
fn load_driver() -> impl Fn() -> u64 {
    // SAFETY: these are the types of the simulator's functions, and the closure keeps it loaded.
    unsafe {
        let library = Library::new("libcuda.so.1").unwrap();
        assert_eq!(library.get::<extern "C" fn(u32) -> u32>("cuInit").unwrap()(0), 0);
        move || {
            let count = library.get::<unsafe extern "C" fn(*const c_char) -> u64>("cuSimCount");
            count.unwrap()(c"cuPointerGetAttributes".as_ptr())
        }
    }
}
