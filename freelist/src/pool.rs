//! A pool of items of one size.

use std::alloc::Layout;
use std::convert::Infallible;
use std::fmt;
use std::ptr::NonNull;

use crate::shared::Shared;
use crate::slab::{Geometry, Memory, Node, Slab};
use crate::{Config, Error, Item};

type Hook<S> = Box<dyn FnMut(NonNull<[u8]>) -> Result<S, Error> + Send>;

/// A pool of [`Item`]s with headers of type `H` and buffers of one length.
///
/// `S` is what the pool's hook gives for each slab; see [`Pool::with_hook`].
pub struct Pool<H, S = ()> {
    /// Nodes that have come back, the warmest last. There is room for all, so `put` cannot fail.
    free: Vec<NonNull<Node<H, S>>>,
    shared: NonNull<Shared<S>>,
    /// The last slab made. Only it can hold nodes that have never been taken.
    newest: Option<(NonNull<Slab<S>>, Geometry)>,
    /// The index in `newest` of the first such node.
    next_fresh: usize,
    /// The number of nodes ever taken. A fresh one is taken only when all others are out, so this
    /// is also the high-water mark, at no cost to the fast path.
    touched: usize,
    capacity: usize,
    slabs: usize,
    bytes: usize,
    /// The number of dropped items collected from the shared state's queue.
    collected: i64,
    buffer: Layout,
    /// What a slab's address and length are multiples of.
    granule: usize,
    config: Config,
    hook: Hook<S>,
}

// SAFETY: a pool holds no header, and its hook is `Send`. It shares the slabs' values with its
// items, and may be the one to drop them, just as an `Arc<S>` does.
unsafe impl<H, S: Send + Sync> Send for Pool<H, S> {}
// SAFETY: `&Pool` gives only counts, read from plain fields and from a concurrent queue.
unsafe impl<H, S> Sync for Pool<H, S> {}

/// A pool's counts at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Items allocated.
    pub capacity: usize,
    /// Items taken and neither put back nor dropped.
    pub in_use: usize,
    /// The most items ever in use at once.
    pub high_water: usize,
    /// Slabs allocated.
    pub slabs: usize,
    /// The bytes of all slabs together.
    pub bytes: usize,
}

impl<H> Pool<H> {
    /// Makes a pool whose buffers are `buffer_len` bytes long.
    pub fn new(buffer_len: usize, config: Config) -> Result<Self, Error> {
        Self::build(buffer_len, config, 1, |_| Ok::<_, Infallible>(()))
    }
}

impl<H, S> Pool<H, S> {
    /// Makes a pool that calls `hook` once with the memory of each new slab, before using it.
    ///
    /// The slab covers whole pages and shares none with another allocation, so it can be
    /// registered or pinned. The hook must leave its bytes alone. What the hook returns is there
    /// for [`Item::slab`], and is dropped just before the memory is freed, on the thread that drops
    /// the last of the pool and its items. A hook that fails gives [`Error::Hook`], and is tried
    /// again when the pool next runs dry.
    pub fn with_hook<E>(
        buffer_len: usize,
        config: Config,
        hook: impl FnMut(NonNull<[u8]>) -> Result<S, E> + Send + 'static,
    ) -> Result<Self, Error>
    where
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        Self::build(buffer_len, config, rustix::param::page_size(), hook)
    }

    fn build<E>(
        buffer_len: usize,
        config: Config,
        granule: usize,
        mut hook: impl FnMut(NonNull<[u8]>) -> Result<S, E> + Send + 'static,
    ) -> Result<Self, Error>
    where
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        config.check()?;
        let buffer = Layout::from_size_align(buffer_len, config.align)
            .map_err(|_| Error::InvalidConfig("the buffers are larger than any allocation"))?;
        let mut pool = Pool {
            free: Vec::new(),
            shared: Shared::allocate(),
            newest: None,
            next_fresh: 0,
            touched: 0,
            capacity: 0,
            slabs: 0,
            bytes: 0,
            collected: 0,
            buffer,
            granule,
            config,
            hook: Box::new(move |slab| hook(slab).map_err(|error| Error::Hook(error.into()))),
        };
        if config.initial > 0 {
            pool.grow(config.initial)?;
        }
        Ok(pool)
    }

    /// Takes an item and gives it `header`. The buffer is not cleared.
    ///
    /// The pool grows only when all of its items are in use. On an error `header` is dropped.
    #[inline]
    pub fn take(&mut self, header: H) -> Result<Item<H, S>, Error> {
        let node = match self.free.pop() {
            Some(node) => node,
            None => self.find_node()?,
        };
        // SAFETY: no item owns this node, and it points to its slab. With a header it is just what
        // `into_raw` gives.
        unsafe {
            (&raw mut (*node.as_ptr()).header).write(header);
            Ok(Item::from_raw(node.cast()))
        }
    }

    /// Takes `item` back, with no atomic operation and no allocation.
    ///
    /// An item of another pool is dropped, which sends it to its own.
    #[inline]
    pub fn put(&mut self, item: Item<H, S>) {
        if item.shared() != self.shared {
            return drop_foreign(item);
        }
        let node = item.into_raw().cast::<Node<H, S>>();
        self.free.push(node);
        // SAFETY: the item's header is initialised, and nobody can take the node until we return.
        unsafe { (&raw mut (*node.as_ptr()).header).drop_in_place() }
    }

    /// The length of every buffer.
    #[inline]
    pub fn buffer_len(&self) -> usize {
        self.buffer.size()
    }

    /// The pool's counts.
    pub fn stats(&self) -> Stats {
        Stats {
            capacity: self.capacity,
            in_use: self.touched - self.free.len() - self.shared().dropped.len(),
            high_water: self.touched,
            slabs: self.slabs,
            bytes: self.bytes,
        }
    }

    fn shared(&self) -> &Shared<S> {
        // SAFETY: the shared state is alive until the pool adjusts the balance, in `drop`.
        unsafe { self.shared.as_ref() }
    }

    /// Finds a node when `free` is empty: a dropped one, a fresh one, or one from a new slab.
    #[cold]
    fn find_node(&mut self) -> Result<NonNull<Node<H, S>>, Error> {
        if let Some(node) = self.shared().dropped.pop() {
            self.collected += 1;
            return Ok(node.cast());
        }
        if self.touched == self.capacity {
            match self.config.max - self.capacity {
                0 => return Err(Error::Exhausted { max: self.config.max }),
                room => self.grow(room.min(self.config.step))?,
            }
        }
        let (slab, geometry) = self.newest.expect("a pool with fresh nodes has a slab");
        let offset = geometry.first + self.next_fresh * geometry.stride;
        self.next_fresh += 1;
        self.touched += 1;
        // SAFETY: the shared state keeps the slab alive. It had a fresh node left, so `offset` is
        // that of an aligned node inside it that nobody uses.
        unsafe {
            let node = slab.as_ref().memory.bytes().byte_add(offset).cast::<Node<H, S>>();
            (&raw mut (*node.as_ptr()).slab).write(slab);
            Ok(node)
        }
    }

    /// Adds a slab of `items` fresh nodes. `free` is empty, and no other fresh node is left.
    fn grow(&mut self, items: usize) -> Result<(), Error> {
        let buffer_len = self.buffer_len();
        let out_of_memory = || Error::OutOfMemory { items, buffer_len };
        let geometry = Geometry::new(Layout::new::<Node<H, S>>(), self.buffer, items, self.granule)
            .ok_or_else(out_of_memory)?;
        let memory = Memory::zeroed(geometry.layout).ok_or_else(out_of_memory)?;
        self.free.try_reserve(self.capacity + items).map_err(|_| out_of_memory())?;
        let value = (self.hook)(memory.bytes())?;
        let slab = self.shared().keep(Slab { shared: self.shared, buffer_len, value, memory });
        self.newest = Some((slab, geometry));
        self.next_fresh = 0;
        self.capacity += items;
        self.slabs += 1;
        self.bytes += geometry.layout.size();
        Ok(())
    }
}

/// Keeps the queue's code out of every caller of `put`.
#[cold]
#[inline(never)]
pub(crate) fn drop_foreign<H, S>(item: Item<H, S>) {
    drop(item);
}

impl<H, S> Drop for Pool<H, S> {
    fn drop(&mut self) {
        let alive_or_queued = (self.touched - self.free.len()) as i64;
        // SAFETY: these and the collected ones are all the items that left and were not put back.
        unsafe { Shared::add_to_balance(self.shared, -(alive_or_queued + self.collected)) }
    }
}

impl<H, S> fmt::Debug for Pool<H, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("buffer_len", &self.buffer_len())
            .field("config", &self.config)
            .field("stats", &self.stats())
            .finish()
    }
}
