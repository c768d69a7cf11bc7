//! The driver's functions, as cudarc declares them.
//!
//! cudarc's wrappers panic on a missing symbol, and return a Rust enum, which is undefined
//! behaviour when a newer driver answers with a code that the enum lacks. So we take the same
//! symbols from the library that cudarc opened, and read their results as integers. The compiler
//! checks each signature against cudarc's.

#![allow(non_snake_case)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent,
    CUflushGPUDirectRDMAWritesScope, CUflushGPUDirectRDMAWritesTarget, CUipcMemHandle,
    CUmemRangeHandleType, CUpointer_attribute, CUstream, CUstreamCaptureMode, CUuuid,
};

use super::{Failure, Result, code};

/// What stops working when a function is missing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Part {
    /// Every copy.
    Core,
    /// IPC.
    Ipc,
    /// Only what the function itself does.
    Extra,
}

macro_rules! functions {
    (
        checked { $($part:ident $name:ident($($arg:ident: $type:ty),*);)* }
        unchecked { $($rest:tt)* }
    ) => {
        $(const _: unsafe fn($($type),*) -> sys::CUresult = sys::$name;)*
        functions! { $($part $name($($arg: $type),*);)* $($rest)* }
    };
    ($($part:ident $name:ident($($arg:ident: $type:ty),*);)*) => {
        /// A loaded driver. Each method is as unsafe as the function of that name.
        #[derive(Debug)]
        pub(crate) struct Driver {
            $($name: Option<unsafe extern "C" fn($($type),*) -> u32>,)*
        }

        impl Driver {
            /// # Safety
            ///
            /// `library` is a CUDA driver.
            pub(super) unsafe fn resolve(library: &'static libloading::Library) -> Self {
                // SAFETY: these are the driver's signatures, and the library is never unloaded.
                unsafe { Self { $($name: library.get(stringify!($name)).ok().map(|f| *f),)* } }
            }

            /// Fails with the first function of `part` that the driver lacks.
            pub(crate) fn supports(&self, part: Part) -> Result<()> {
                $(if Part::$part == part && self.$name.is_none() {
                    return Err(Failure { call: stringify!($name), code: code::NO_SYMBOL });
                })*
                Ok(())
            }

            $(
                #[inline]
                pub(crate) unsafe fn $name(&self, $($arg: $type),*) -> Result<()> {
                    // SAFETY: the caller keeps the function's rules.
                    match self.$name.map_or(code::NO_SYMBOL, |f| unsafe { f($($arg),*) }) {
                        0 => Ok(()),
                        code => Err(Failure { call: stringify!($name), code }),
                    }
                }
            )*
        }
    };
}

functions! {
    checked {
        Core cuDriverGetVersion(version: *mut c_int);
        Core cuDeviceGetCount(count: *mut c_int);
        Core cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
        Core cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice);
        Core cuDeviceGetAttribute(value: *mut c_int, which: CUdevice_attribute, device: CUdevice);
        Core cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
        Core cuDevicePrimaryCtxRelease_v2(device: CUdevice);
        Core cuCtxPushCurrent_v2(context: CUcontext);
        Core cuCtxPopCurrent_v2(context: *mut CUcontext);
        Core cuPointerGetAttributes(
            count: c_uint, which: *mut CUpointer_attribute, values: *mut *mut c_void,
            address: CUdeviceptr
        );
        Core cuPointerSetAttribute(
            value: *const c_void, which: CUpointer_attribute, address: CUdeviceptr
        );
        Core cuStreamCreate(stream: *mut CUstream, flags: c_uint);
        Core cuStreamSynchronize(stream: CUstream);
        Core cuStreamDestroy_v2(stream: CUstream);
        Core cuEventCreate(event: *mut CUevent, flags: c_uint);
        Core cuEventRecord(event: CUevent, stream: CUstream);
        Core cuEventQuery(event: CUevent);
        Core cuEventDestroy_v2(event: CUevent);
        Core cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, len: usize, stream: CUstream);
        Core cuMemHostRegister_v2(address: *mut c_void, len: usize, flags: c_uint);
        Core cuMemHostUnregister(address: *mut c_void);
        Ipc cuDevicePrimaryCtxGetState(device: CUdevice, flags: *mut c_uint, active: *mut c_int);
        Ipc cuIpcGetMemHandle(handle: *mut CUipcMemHandle, base: CUdeviceptr);
        Ipc cuIpcOpenMemHandle_v2(base: *mut CUdeviceptr, handle: CUipcMemHandle, flags: c_uint);
        Ipc cuIpcCloseMemHandle(base: CUdeviceptr);
        Extra cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode);
        Extra cuMemGetHandleForAddressRange(
            handle: *mut c_void, base: CUdeviceptr, len: usize, kind: CUmemRangeHandleType,
            flags: u64
        );
        Extra cuFlushGPUDirectRDMAWrites(
            target: CUflushGPUDirectRDMAWritesTarget, scope: CUflushGPUDirectRDMAWritesScope
        );
    }
    // cudarc declares the first for CUDA 12 and later only, and the second with its enum.
    unchecked {
        Extra cuCtxGetId(context: CUcontext, id: *mut u64);
        Extra cuGetErrorString(code: u32, text: *mut *const c_char);
    }
}

impl Driver {
    /// Works before `cuInit`, and fails on the toolkit's stub.
    pub(super) fn version(&self) -> Result<u32> {
        let mut version = 0;
        // SAFETY: the call writes one integer.
        unsafe { self.cuDriverGetVersion(&mut version) }.map(|()| version as u32)
    }

    /// The driver's words for `code`.
    pub(super) fn describe(&self, code: u32) -> Option<&'static str> {
        let mut text = std::ptr::null();
        // SAFETY: the call writes one pointer: null, or to a C string in the driver's constants.
        unsafe {
            self.cuGetErrorString(code, &mut text).ok()?;
            (!text.is_null()).then(|| CStr::from_ptr(text).to_str().ok())?
        }
    }
}
