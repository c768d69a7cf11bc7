//! What handles point to.
//!
//! A handle is the address of a slot. Slots are recycled and never freed, so checking a handle
//! takes one load, and one that was freed or is of another kind is an error rather than a crash.

use std::cell::{Cell, UnsafeCell};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::error::{Error, Result};
use crate::threads::{is_threaded, lock};

/// Handles below this are constants.
pub(crate) const FIRST_OBJECT: usize = 0x2000;
/// Slots allocated at once.
const BATCH: usize = 64;

/// A type with handles.
pub(crate) trait Pooled: Sized + 'static {
    fn pool() -> &'static Pool<Self>;

    /// Whether threads may make and free such objects at any level of thread support.
    const IS_ALWAYS_SHARED: bool = false;
}

macro_rules! pooled {
    ($type:ty) => {
        impl $crate::object::Pooled for $type {
            #[inline]
            fn pool() -> &'static $crate::object::Pool<Self> {
                static POOL: $crate::object::Pool<$type> = $crate::object::Pool::new();
                &POOL
            }
        }
    };
}
pub(crate) use pooled;

type List<T> = Cell<Option<&'static Slot<T>>>;

/// The free slots of one type.
pub(crate) struct Pool<T: 'static> {
    free: List<T>,
    /// Every slot, so that a leak checker finds them reachable. Its lock guards `free` too.
    batches: Mutex<Vec<&'static [Slot<T>]>>,
}

// SAFETY: the list is used only in `with_list`, by one thread at a time.
unsafe impl<T> Sync for Pool<T> {}

#[repr(C)]
struct Slot<T: 'static> {
    /// The pool's address while a handle names the slot. It comes first, so that a handle of any
    /// type can be checked.
    mark: AtomicUsize,
    next: List<T>,
    value: UnsafeCell<MaybeUninit<T>>,
}

impl<T: Pooled> Pool<T> {
    pub(crate) const fn new() -> Self {
        Self { free: Cell::new(None), batches: Mutex::new(Vec::new()) }
    }

    /// Below `MPI_THREAD_MULTIPLE` the program itself keeps calls apart.
    #[inline(always)]
    fn with_list<R>(&self, work: impl FnOnce(&List<T>) -> R) -> R {
        if T::IS_ALWAYS_SHARED || is_threaded() { self.locked(work) } else { work(&self.free) }
    }

    #[cold]
    #[inline(never)]
    fn locked<R>(&self, work: impl FnOnce(&List<T>) -> R) -> R {
        let _guard = lock(&self.batches);
        work(&self.free)
    }

    #[inline(always)]
    fn take(&self) -> Result<&'static Slot<T>> {
        let pop = |free: &List<T>| free.get().inspect(|slot| free.set(slot.next.get()));
        self.with_list(pop).map_or_else(|| self.grow(), Ok)
    }

    #[inline(always)]
    fn put(&self, slot: &'static Slot<T>) {
        self.with_list(move |free| slot.next.set(free.replace(Some(slot))));
    }

    #[cold]
    fn grow(&self) -> Result<&'static Slot<T>> {
        let mut slots = Vec::new();
        let len = BATCH * size_of::<Slot<T>>();
        slots.try_reserve_exact(BATCH).map_err(|_| Error::out_of_memory(len))?;
        slots.resize_with(BATCH, || Slot {
            mark: AtomicUsize::new(0),
            next: Cell::new(None),
            value: UnsafeCell::new(MaybeUninit::uninit()),
        });
        let slots: &'static [_] = slots.leak();
        lock(&self.batches).push(slots);
        slots[1..].iter().rev().for_each(|slot| self.put(slot));
        Ok(&slots[0])
    }

    fn mark(&self) -> usize {
        ptr::from_ref(self).addr()
    }
}

/// A slot with nothing in it yet. Having it first means that no operation starts without a handle.
pub(crate) struct Vacant<T: Pooled>(&'static Slot<T>);

impl<T: Pooled> Vacant<T> {
    #[inline(always)]
    pub(crate) fn new() -> Result<Self> {
        T::pool().take().map(Self)
    }

    /// The handle that it will have.
    pub(crate) fn handle(&self) -> usize {
        Object(self.0).handle()
    }

    #[inline(always)]
    pub(crate) fn fill(self, value: T) -> Object<T> {
        let slot = std::mem::ManuallyDrop::new(self).0;
        // SAFETY: the slot is off the free list and has no mark, so nothing else can reach it.
        unsafe { &mut *slot.value.get() }.write(value);
        slot.mark.store(T::pool().mark(), Relaxed);
        Object(slot)
    }
}

impl<T: Pooled> Drop for Vacant<T> {
    fn drop(&mut self) {
        T::pool().put(self.0);
    }
}

/// A value in a slot.
pub(crate) struct Object<T: Pooled>(&'static Slot<T>);

impl<T: Pooled> Object<T> {
    pub(crate) fn new(value: T) -> Result<Self> {
        Ok(Vacant::new()?.fill(value))
    }

    /// The object that a handle from the program names, if any.
    #[inline(always)]
    pub(crate) fn find(handle: usize) -> Option<Self> {
        if handle < FIRST_OBJECT {
            return None;
        }
        let slot = ptr::with_exposed_provenance::<Slot<T>>(handle);
        // SAFETY: the C caller passes only handles that it was given, and every slot starts with a
        // mark. If that is this pool's, so is the slot.
        unsafe {
            ((*slot.cast::<AtomicUsize>()).load(Relaxed) == T::pool().mark()).then(|| Self(&*slot))
        }
    }

    /// The object that had `handle`, which may have been made invalid since.
    ///
    /// # Safety
    ///
    /// Its value has not been removed.
    #[inline(always)]
    pub(crate) unsafe fn at(handle: usize) -> Self {
        // SAFETY: slots are never freed, and the caller vouches for the value.
        Self(unsafe { &*ptr::with_exposed_provenance(handle) })
    }

    /// Every object of this type that a handle names.
    pub(crate) fn all() -> Vec<Self> {
        let batches = lock(&T::pool().batches);
        let slots = batches.iter().flat_map(|&batch| batch);
        slots.filter(|slot| slot.mark.load(Relaxed) == T::pool().mark()).map(Self).collect()
    }

    #[inline]
    pub(crate) fn handle(self) -> usize {
        ptr::from_ref(self.0).expose_provenance()
    }

    /// Makes the handle invalid. The value stays until it is removed.
    #[inline]
    pub(crate) fn invalidate(self) {
        self.0.mark.store(0, Relaxed);
    }

    /// # Safety
    ///
    /// Nothing else uses the value during `change`.
    pub(crate) unsafe fn change(self, change: impl FnOnce(&mut T)) {
        // SAFETY: the slot was filled, and the caller promises that this is its only use.
        change(unsafe { (*self.0.value.get()).assume_init_mut() });
    }

    /// # Safety
    ///
    /// No copy of this object, nor any reference to its value, is used again.
    #[inline(always)]
    pub(crate) unsafe fn remove(self) -> T {
        // SAFETY: the caller promises that nothing else will use the value or the slot.
        unsafe {
            let value = ptr::read(&*self);
            self.forget();
            value
        }
    }

    /// Frees the slot without dropping the value.
    ///
    /// # Safety
    ///
    /// As for [`remove`](Self::remove).
    #[inline(always)]
    pub(crate) unsafe fn forget(self) {
        self.invalidate();
        T::pool().put(self.0);
    }
}

impl<T: Pooled + Clone> Object<T> {
    /// For values that are shared by cloning: a clone of what `handle` names.
    pub(crate) fn cloned(handle: usize) -> Option<T> {
        Self::find(handle).map(|object| T::clone(&object))
    }

    /// Frees a handle to such a value, and says whether it was one.
    pub(crate) fn free(handle: usize) -> bool {
        // SAFETY: users of the value hold clones, and the program has given up the handle.
        Self::find(handle).map(|object| unsafe { object.remove() }).is_some()
    }
}

impl<T: Pooled> Deref for Object<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the slot was filled, and whoever removes the value promises that this is over.
        unsafe { (*self.0.value.get()).assume_init_ref() }
    }
}

impl<T: Pooled> Clone for Object<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: Pooled> Copy for Object<T> {}
