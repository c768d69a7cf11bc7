//! Loading the functions at run time.

use std::error::Error;
use std::io;

/// The name under which the dynamic loader finds librdmacm.
pub const LIBRARY: &str = "librdmacm.so.1";

/// The loader's own words, which are in the error's source.
pub(crate) fn explain(error: libloading::Error) -> io::Error {
    let words = error.source().map_or_else(|| error.to_string(), ToString::to_string);
    io::Error::new(io::ErrorKind::NotFound, words)
}

/// Turns C declarations into a table of function pointers, and the code that fills it.
macro_rules! functions {
    (
        required { $(fn $name:ident($($arg:ident: $kind:ty),*) $(-> $ret:ty)?;)* }
        optional { $(fn $new:ident($($new_arg:ident: $new_kind:ty),*) $(-> $new_ret:ty)?;)* }
    ) => {
        /// The functions of librdmacm and libibverbs. Those that older versions lack are optional.
        #[derive(Debug, Clone)]
        #[non_exhaustive]
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($arg: $kind),*) $(-> $ret)?,)*
            $(pub $new: Option<unsafe extern "C" fn($($new_arg: $new_kind),*) $(-> $new_ret)?>,)*
        }

        impl Library {
            /// Loads the library at `path`, usually [`LIBRARY`](crate::LIBRARY), for good.
            ///
            /// # Safety
            ///
            /// The file is rdma-core's librdmacm, or keeps the same contract.
            pub unsafe fn load(path: impl AsRef<std::ffi::OsStr>) -> std::io::Result<Self> {
                use crate::library::explain;
                // SAFETY: the caller vouches for the file. The signatures come from its headers,
                // and the pointers stay valid because it is never unloaded.
                unsafe {
                    let file = libloading::Library::new(path.as_ref()).map_err(explain)?;
                    let file = std::mem::ManuallyDrop::new(file);
                    Ok(Self {
                        $($name: *file.get(stringify!($name)).map_err(explain)?,)*
                        $($new: file.get(stringify!($new)).ok().map(|symbol| *symbol),)*
                    })
                }
            }
        }
    };
}

pub(crate) use functions;
