//! The few types and functions of the PMIx standard ABI that a client needs, made safe.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::offset_of;
use std::path::Path;
use std::ptr;

use static_assertions::const_assert_eq;

/// A `pmix_status_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Status(c_int);

impl Status {
    const SUCCESS: Self = Self(0);
    const TYPE_MISMATCH: Self = Self(-18);
    pub(super) const UNREACHABLE: Self = Self(-25);
    pub(super) const NOT_FOUND: Self = Self(-46);
    pub(super) const LOST_CONNECTION: Self = Self(-61);

    fn check(self) -> Result<(), Self> {
        if self == Self::SUCCESS { Ok(()) } else { Err(self) }
    }
}

/// A `pmix_proc_t`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(super) struct Proc {
    namespace: [u8; 256],
    pub(super) rank: u32,
}

impl Proc {
    /// Another rank of the same job.
    pub(super) fn peer(self, rank: u32) -> Self {
        Self { rank, ..self }
    }

    /// The job as a whole.
    pub(super) fn job(self) -> Self {
        self.peer(u32::MAX - 1)
    }
}

const BOOL: u16 = 1;
const UINT32: u16 = 14;
const BYTE_OBJECT: u16 = 27;
const SCOPE_GLOBAL: u8 = 3;

/// A `pmix_value_t`.
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    uint32: u32,
    bytes: ByteObject,
    /// As large and as aligned as the members left out.
    widest: [u64; 3],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct ByteObject {
    start: *const u8,
    len: usize,
}

/// A `pmix_info_t`.
#[repr(C)]
struct Info {
    key: [u8; 512],
    directives: u32,
    value: Value,
}

const_assert_eq!(size_of::<Proc>(), 260);
#[cfg(target_pointer_width = "64")]
const_assert_eq!(size_of::<Info>(), 552);
#[cfg(target_pointer_width = "64")]
const_assert_eq!(offset_of!(Info, value) + offset_of!(Value, data), 528);

impl Info {
    /// Turns the option `name` on.
    fn flag(name: &str) -> Self {
        let mut key = [0; 512];
        key[..name.len()].copy_from_slice(name.as_bytes());
        let mut data = Data { widest: [0; 3] };
        data.flag = true;
        Self { key, directives: 0, value: Value { kind: BOOL, data } }
    }
}

/// What [`Library::get`] found.
#[derive(Debug)]
pub(super) enum Found {
    Number(u32),
    Bytes(Vec<u8>),
}

/// libpmix's entry points. All of them may block, and may be called from any thread.
#[derive(Clone, Copy, Debug)]
pub(super) struct Library {
    init: unsafe extern "C" fn(*mut Proc, *mut Info, usize) -> Status,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> Status,
    commit: unsafe extern "C" fn() -> Status,
    fence: unsafe extern "C" fn(*const Proc, usize, *const Info, usize) -> Status,
    get: GetFn,
    abort: unsafe extern "C" fn(c_int, *const c_char, *mut Proc, usize) -> Status,
    finalize: unsafe extern "C" fn(*const Info, usize) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
}

type GetFn =
    unsafe extern "C" fn(*const Proc, *const c_char, *const Info, usize, *mut *mut Value) -> Status;

impl Library {
    /// Loads libpmix for good: its threads may outlive any owner.
    pub(super) fn load(path: &Path) -> Result<Self, libloading::Error> {
        use libloading::os::unix::{Library as Handle, RTLD_GLOBAL, RTLD_LAZY};
        // SAFETY: the file is a libpmix, whose initializers have no preconditions, and each symbol
        // has the type that the PMIx standard gives it. The library is never unloaded, so the
        // pointers stay valid. Its plugins look its symbols up globally.
        unsafe {
            let handle = Handle::open(Some(path), RTLD_LAZY | RTLD_GLOBAL)?;
            let library = Self {
                init: *handle.get(b"PMIx_Init")?,
                put: *handle.get(b"PMIx_Put")?,
                commit: *handle.get(b"PMIx_Commit")?,
                fence: *handle.get(b"PMIx_Fence")?,
                get: *handle.get(b"PMIx_Get")?,
                abort: *handle.get(b"PMIx_Abort")?,
                finalize: *handle.get(b"PMIx_Finalize")?,
                error_string: *handle.get(b"PMIx_Error_string")?,
            };
            std::mem::forget(handle);
            Ok(library)
        }
    }

    pub(super) fn init(self) -> Result<Proc, Status> {
        let mut me = Proc { namespace: [0; 256], rank: 0 };
        // SAFETY: `me` is writable, and the list of options is empty.
        unsafe { (self.init)(&mut me, ptr::null_mut(), 0) }.check().map(|()| me)
    }

    pub(super) fn put(self, key: &CStr, bytes: &[u8]) -> Result<(), Status> {
        let bytes = ByteObject { start: bytes.as_ptr(), len: bytes.len() };
        let mut value = Value { kind: BYTE_OBJECT, data: Data { bytes } };
        // SAFETY: the library copies the key and the bytes before it returns.
        unsafe { (self.put)(SCOPE_GLOBAL, key.as_ptr(), &mut value) }.check()
    }

    pub(super) fn commit(self) -> Result<(), Status> {
        // SAFETY: no preconditions.
        unsafe { (self.commit)() }.check()
    }

    /// A barrier that leaves every rank's values with the server on each host.
    pub(super) fn fence(self, job: Proc) -> Result<(), Status> {
        // SAFETY: both lists have the one element stated, and outlive this blocking call.
        unsafe { (self.fence)(&job, 1, &Info::flag("pmix.collect"), 1) }.check()
    }

    /// Asks this host's server, which is told not to wait for a key that it lacks.
    pub(super) fn get(self, owner: Proc, key: &CStr) -> Result<Found, Status> {
        let mut value = ptr::null_mut();
        let immediate = Info::flag("pmix.immediate");
        // SAFETY: the arguments outlive this blocking call, and `value` is writable.
        unsafe { (self.get)(&owner, key.as_ptr(), &immediate, 1, &mut value) }.check()?;
        if value.is_null() {
            return Err(Status::NOT_FOUND);
        }
        // SAFETY: on success the value is ours, `kind` names its live member, and both it and a
        // byte object's bytes come from `malloc`. Old versions export no function to free them.
        unsafe {
            let found = match (*value).kind {
                UINT32 => Ok(Found::Number((*value).data.uint32)),
                BYTE_OBJECT if !(*value).data.bytes.start.is_null() => {
                    let ByteObject { start, len } = (*value).data.bytes;
                    let bytes = std::slice::from_raw_parts(start, len).to_vec();
                    libc::free(start as *mut c_void);
                    Ok(Found::Bytes(bytes))
                }
                _ => Err(Status::TYPE_MISMATCH),
            };
            libc::free(value.cast());
            found
        }
    }

    pub(super) fn abort(self, status: i32, message: &CStr) -> Result<(), Status> {
        // SAFETY: the message outlives the call, and an empty list means the whole job.
        unsafe { (self.abort)(status, message.as_ptr(), ptr::null_mut(), 0) }.check()
    }

    pub(super) fn finalize(self) -> Result<(), Status> {
        // SAFETY: the list of options is empty.
        unsafe { (self.finalize)(ptr::null(), 0) }.check()
    }

    pub(super) fn describe(self, status: Status) -> String {
        // SAFETY: the library returns a static string for every status, known or not.
        let name = unsafe { CStr::from_ptr((self.error_string)(status)) };
        format!("{} ({})", name.to_string_lossy(), status.0)
    }
}
