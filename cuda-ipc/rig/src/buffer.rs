//! A buffer of any kind, made through the driver as a C program would.

use std::alloc::{self, Layout};
use std::sync::Arc;

use cudarc::driver::{CudaStream, result, sys};

const GRANULE: usize = 2 << 20;

/// The ways to allocate.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The heap.
    Host,
    /// The heap, then `cuMemHostRegister`.
    Pinned,
    /// `cuMemAlloc`.
    Plain,
    /// `cuMemAllocAsync`.
    Pool,
    /// `cuMemAllocManaged`.
    Managed,
    /// One reservation, mapped in 2 MiB parts. It is never freed.
    Virtual,
}

/// Memory that is freed when dropped. Using it makes its context current.
#[derive(Debug)]
pub struct Buffer {
    stream: Option<Arc<CudaStream>>,
    kind: Kind,
    address: u64,
    len: usize,
}

fn pages(len: usize) -> Layout {
    Layout::from_size_align(len, rustix::param::page_size()).expect("a sane length").pad_to_align()
}

impl Buffer {
    /// `len` bytes on the heap, with no call to the driver.
    pub fn host(len: usize) -> Self {
        assert_ne!(len, 0);
        // SAFETY: the layout is not empty.
        let address = unsafe { alloc::alloc_zeroed(pages(len)) }.expose_provenance() as u64;
        Self { stream: None, kind: Kind::Host, address, len }
    }

    /// `len` bytes of `kind`, which hold anything.
    pub fn new(stream: &Arc<CudaStream>, kind: Kind, len: usize) -> Self {
        stream.context().bind_to_thread().expect("a context");
        let attach = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL;
        // SAFETY: these only allocate, or pin what we own.
        let address = unsafe {
            match kind {
                Kind::Host => return Self::host(len),
                Kind::Pinned => {
                    let address = std::mem::ManuallyDrop::new(Self::host(len)).address;
                    let pinned = sys::cuMemHostRegister_v2(address as _, pages(len).size(), 0);
                    pinned.result().map(|()| address)
                }
                Kind::Plain => result::malloc_sync(len),
                Kind::Pool => result::malloc_async(stream.cu_stream(), len),
                Kind::Managed => result::malloc_managed(len, attach),
                Kind::Virtual => map_in_parts(stream.context().cu_device(), len),
            }
        };
        stream.synchronize().expect("the allocation");
        Self { stream: Some(Arc::clone(stream)), kind, address: address.expect("memory"), len }
    }

    /// The same buffer, holding [`testkit::pattern`] for `seed`.
    #[must_use]
    pub fn filled(self, seed: u64) -> Self {
        let data = testkit::pattern(seed, self.len);
        self.copy(self.address, data.as_ptr().expose_provenance() as u64);
        self
    }

    /// What the buffer holds now.
    pub fn bytes(&self) -> Vec<u8> {
        let mut data = vec![0; self.len];
        self.copy(data.as_mut_ptr().expose_provenance() as u64, self.address);
        data
    }

    fn copy(&self, to: u64, from: u64) {
        match self.stream.as_ref().filter(|_| self.is_device()) {
            Some(stream) => {
                stream.context().bind_to_thread().expect("a context");
                // SAFETY: both sides have our length, and outlive the wait.
                let queued = unsafe { sys::cuMemcpyAsync(to, from, self.len, stream.cu_stream()) };
                queued.result().and_then(|()| stream.synchronize()).expect("a copy");
            }
            // SAFETY: both sides are host memory of our length.
            None => unsafe { (to as *mut u8).copy_from(from as *const u8, self.len) },
        }
    }

    /// The first byte.
    pub fn address(&self) -> *mut u8 {
        self.address as *mut u8
    }

    /// The number of bytes, which is never zero.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Whether only the driver may touch it.
    pub fn is_device(&self) -> bool {
        !matches!(self.kind, Kind::Host | Kind::Pinned)
    }
}

fn map_in_parts(device: sys::CUdevice, len: usize) -> Result<u64, result::DriverError> {
    let len = len.next_multiple_of(GRANULE);
    let on_device = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    let location = sys::CUmemLocation { type_: on_device, id: device };
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let (mut base, mut part) = (0, 0);
    // SAFETY: zero is valid in every field of the properties, and the calls only allocate.
    unsafe {
        let pinned = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        let properties = sys::CUmemAllocationProp { type_: pinned, location, ..std::mem::zeroed() };
        sys::cuMemAddressReserve(&mut base, len, 0, 0, 0).result()?;
        for at in (base..base + len as u64).step_by(GRANULE) {
            sys::cuMemCreate(&mut part, GRANULE, &properties, 0).result()?;
            sys::cuMemMap(at, GRANULE, 0, part, 0).result()?;
        }
        sys::cuMemSetAccess(base, len, &sys::CUmemAccessDesc { location, flags }, 1).result()?;
    }
    Ok(base)
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(stream) = &self.stream {
            stream.context().bind_to_thread().expect("a context");
            // SAFETY: each undoes what `new` did.
            let freed = unsafe {
                match self.kind {
                    Kind::Host | Kind::Virtual => Ok(()),
                    Kind::Pinned => sys::cuMemHostUnregister(self.address().cast()).result(),
                    Kind::Plain | Kind::Managed => result::free_sync(self.address),
                    Kind::Pool => result::free_async(self.address, stream.cu_stream()),
                }
            };
            freed.expect("freeing");
        }
        if !self.is_device() {
            // SAFETY: `host` allocated this, with this layout.
            unsafe { alloc::dealloc(self.address(), pages(self.len)) };
        }
    }
}
