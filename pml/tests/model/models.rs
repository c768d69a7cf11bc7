//! What must hold in every interleaving.

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::thread::spawn;

use super::biased::BiasedLock;
use super::sync::THREAD;

type Counter = BiasedLock<UnsafeCell<usize>>;

/// Adds one under the lock, which must refuse this thread meanwhile. Returns the new count.
fn add(counter: &Counter) -> usize {
    let guard = counter.lock().expect("this thread is outside");
    // SAFETY: loom fails the model if another access can overlap this one.
    let count = guard.with_mut(|count| unsafe {
        *count += 1;
        *count
    });
    assert!(counter.lock_with_bias().is_none() && counter.lock().is_none());
    count
}

/// Runs `owner` on a thread with the bias, while `others` threads add one each. It adds `adds`.
fn race(others: usize, adds: usize, owner: fn(&Counter)) {
    let counter = Arc::new(Counter::new(UnsafeCell::new(0)));
    add(&counter);
    let start = |id| {
        let counter = Arc::clone(&counter);
        spawn(move || {
            THREAD.with(|thread| thread.set(id));
            add(&counter);
        })
    };
    let threads = Vec::from_iter((1..=others).map(start));
    owner(&counter);
    threads.into_iter().for_each(|thread| thread.join().unwrap());
    assert_eq!(add(&counter), 2 + others + adds);
    assert!(!counter.is_wanted());
}

pub(crate) fn the_bias_is_taken_from_a_thread_that_is_using_it() {
    race(1, 2, |counter| _ = [add(counter), add(counter)]);
}

pub(crate) fn the_bias_is_given_up_while_another_thread_takes_it() {
    race(1, 2, |counter| {
        add(counter);
        counter.give_up_bias();
        add(counter);
    });
}

pub(crate) fn a_thread_that_has_lost_the_bias_does_not_disturb_two_others() {
    race(2, 1, |counter| _ = add(counter));
}
