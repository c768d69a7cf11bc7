//! Mutual exclusion with no fence and no read-modify-write for the thread that has the bias.
//!
//! Whoever holds the lock says so in a [`Slot`] of its own. A thread with the bias sets `inside`
//! and then reads `biased`. Any other takes a mutex, clears `biased`, and then reads `inside`. That
//! is Dekker's algorithm, with both sides' fences paid for by the second thread. A slot is never
//! given to another thread, because one that has lost the bias may still write to it.

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::policy::Policy;
use super::sync::Ordering::{Acquire, Relaxed, Release};
use super::sync::{AtomicBool, AtomicPtr, Mutex, light_fence, thread_id};

pub(crate) struct BiasedLock<T> {
    /// The slot of the last thread to take the lock. It changes only under `queue`.
    owner: AtomicPtr<Slot>,
    /// Whether a thread is waiting for the owner to give up the bias.
    wanted: AtomicBool,
    queue: Mutex<Queue>,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through a guard, of which there is one at a time.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

struct Queue {
    slots: BTreeMap<usize, Arc<Slot>>,
    policy: Policy,
}

/// One thread's state. Only that thread sets either flag, or clears `inside`.
#[repr(align(64))]
struct Slot {
    thread: usize,
    inside: AtomicBool,
    biased: AtomicBool,
}

impl Queue {
    fn slot(&mut self, thread: usize) -> *mut Slot {
        let new =
            || Slot { thread, inside: AtomicBool::new(false), biased: AtomicBool::new(false) };
        Arc::as_ptr(self.slots.entry(thread).or_insert_with(|| new().into())).cast_mut()
    }
}

impl<T> BiasedLock<T> {
    pub(crate) fn new(value: T) -> Self {
        let mut queue = Queue { slots: BTreeMap::new(), policy: Policy::new() };
        let owner = AtomicPtr::new(queue.slot(thread_id()));
        Self {
            owner,
            wanted: AtomicBool::new(false),
            queue: Mutex::new(queue),
            value: value.into(),
        }
    }

    #[inline(always)]
    fn owner(&self) -> &Slot {
        // SAFETY: it points to one of the queue's slots, which last as long as the lock.
        unsafe { &*self.owner.load(Acquire) }
    }

    /// Takes the lock, unless this thread holds it already.
    #[inline(always)]
    pub(crate) fn lock(&self) -> Option<LockGuard<'_, T>> {
        let slot = self.enter_with_bias().or_else(|| self.enter_through_queue())?;
        Some(LockGuard { lock: self, slot, this_thread: PhantomData })
    }

    /// Takes the lock if this thread has the bias and is outside, and makes no call.
    #[inline(always)]
    pub(crate) fn lock_with_bias(&self) -> Option<LockGuard<'_, T>> {
        Some(LockGuard { lock: self, slot: self.enter_with_bias()?, this_thread: PhantomData })
    }

    #[inline(always)]
    fn enter_with_bias(&self) -> Option<&Slot> {
        let slot = self.owner();
        if slot.thread != thread_id() || slot.inside.load(Relaxed) {
            return None;
        }
        // Each store to `inside` releases, since any of them may be the one that the next owner reads.
        slot.inside.store(true, Release);
        light_fence();
        if slot.biased.load(Relaxed) {
            return Some(slot);
        }
        slot.inside.store(false, Release);
        None
    }

    #[cold]
    #[inline(never)]
    fn enter_through_queue(&self) -> Option<&Slot> {
        let (me, last) = (thread_id(), self.owner());
        if last.thread == me && last.inside.load(Relaxed) {
            return None;
        }
        let mut queue = self.queue.lock();
        let last = self.owner();
        if last.thread != me {
            self.take_from(last, &mut queue.policy);
            self.owner.store(queue.slot(me), Release);
        }
        let slot = self.owner();
        slot.inside.store(true, Relaxed);
        slot.biased.store(queue.policy.grants_bias(last.thread == me), Relaxed);
        Some(slot)
    }

    /// Waits until another thread is outside, and cannot come back but through the queue.
    fn take_from(&self, owner: &Slot, policy: &mut Policy) {
        let (is_biased, is_inside) = (|| owner.biased.load(Acquire), || owner.inside.load(Acquire));
        if is_biased() {
            self.wanted.store(true, Relaxed);
            policy.wait_for_turn(is_biased, is_inside);
            if is_biased() {
                owner.biased.store(false, Relaxed);
                policy.heavy_fence();
            }
            self.wanted.store(false, Relaxed);
        }
        policy.wait_while(is_inside);
    }

    /// Whether another thread is waiting for the bias to be given up.
    #[inline]
    pub(crate) fn is_wanted(&self) -> bool {
        self.wanted.load(Relaxed)
    }

    /// Gives up the bias if this thread has it, which spares the next thread a system call.
    #[inline]
    pub(crate) fn give_up_bias(&self) {
        let slot = self.owner();
        if slot.thread == thread_id() {
            slot.biased.store(false, Release);
        }
    }
}

pub(crate) struct LockGuard<'a, T> {
    lock: &'a BiasedLock<T>,
    slot: &'a Slot,
    this_thread: PhantomData<*mut T>,
}

impl<T> Deref for LockGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for LockGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard, and it is borrowed exclusively.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for LockGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.slot.inside.store(false, Release);
    }
}
