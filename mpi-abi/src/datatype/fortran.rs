//! Fortran's datatypes that are chosen by size, or by precision and range, with gfortran's kinds.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::{Contents, Derived, Predefined};
use crate::abi::*;
use crate::error::{Result, ensure, error};
use crate::threads::lock;

/// Each kind of integer, after the largest decimal range that it serves.
const INTEGERS: [(c_int, MPI_Datatype); 5] = [
    (2, MPI_INTEGER1),
    (4, MPI_INTEGER2),
    (9, MPI_INTEGER4),
    (18, MPI_INTEGER8),
    (38, MPI_INTEGER16),
];

/// Each kind of real and of complex number, after the largest precision and range that it serves.
const REALS: [(c_int, c_int, MPI_Datatype, MPI_Datatype); 4] = [
    (6, 37, MPI_REAL4, MPI_COMPLEX8),
    (15, 307, MPI_REAL8, MPI_COMPLEX16),
    (18, 4931, MPI_LONG_DOUBLE, MPI_C_LONG_DOUBLE_COMPLEX),
    (33, 4931, MPI_REAL16, MPI_COMPLEX32),
];

/// A type class that MPICH's header for this ABI has as an extension, and that mpi4py uses.
const MPIX_TYPECLASS_LOGICAL: c_int = 191;

/// The handles so far, by combiner, precision and range. The same arguments give the same handle.
static PARAMETERIZED: Mutex<BTreeMap<[c_int; 3], MPI_Datatype>> = Mutex::new(BTreeMap::new());

/// The unnamed datatype for one of the three `MPI_COMBINER_F90_` combiners. The precision or the
/// range may be `MPI_UNDEFINED`, and an integer's precision is.
pub(crate) fn parameterized(
    combiner: c_int,
    precision: c_int,
    range: c_int,
) -> Result<MPI_Datatype> {
    let is_given = precision != MPI_UNDEFINED || range != MPI_UNDEFINED;
    ensure!(is_given, MPI_ERR_ARG, "neither a precision nor a range is given");
    let (mut known, key) = (lock(&PARAMETERIZED), [combiner, precision, range]);
    if let Some(&handle) = known.get(&key) {
        return Ok(handle);
    }
    // `MPI_UNDEFINED` is negative, so every kind serves it.
    let real = REALS.iter().find(|kind| precision <= kind.0 && range <= kind.1);
    let (named, arguments) = match combiner {
        MPI_COMBINER_F90_REAL => (real.map(|kind| kind.2), &key[1..]),
        MPI_COMBINER_F90_COMPLEX => (real.map(|kind| kind.3), &key[1..]),
        _ => (INTEGERS.iter().find(|kind| range <= kind.0).map(|kind| kind.1), &key[2..]),
    };
    let named = named.and_then(Predefined::find);
    let named = named.ok_or_else(|| error!(MPI_ERR_ARG, "no type has that precision and range"))?;
    let contents = Contents::new::<c_int>(combiner).with_integers(arguments.iter().copied())?;
    let old = &named.state.definition;
    let handle = Derived::create_permanent(old.rearranged(old.layout.clone(), contents)?, named)?;
    known.insert(key, handle);
    Ok(handle)
}

/// The named datatype of a type class that has `size` bytes.
pub(crate) fn match_size(class: c_int, size: c_int) -> Result<MPI_Datatype> {
    let (name, sized): (_, &[_]) = match class {
        MPI_TYPECLASS_INTEGER => ("integer", &INTEGERS.map(|kind| kind.1)),
        MPI_TYPECLASS_REAL => ("real", &[MPI_REAL2, MPI_REAL4, MPI_REAL8, MPI_REAL16]),
        MPI_TYPECLASS_COMPLEX => {
            ("complex", &[MPI_COMPLEX4, MPI_COMPLEX8, MPI_COMPLEX16, MPI_COMPLEX32])
        }
        MPIX_TYPECLASS_LOGICAL => {
            ("logical", &[MPI_LOGICAL1, MPI_LOGICAL2, MPI_LOGICAL4, MPI_LOGICAL8, MPI_LOGICAL16])
        }
        _ => return Err(error!(MPI_ERR_ARG, "{class} is not a type class")),
    };
    let fits = |&it: &MPI_Datatype| Predefined::find(it).is_some_and(|it| it.size as c_int == size);
    let found = sized.iter().copied().find(fits);
    found.ok_or_else(|| error!(MPI_ERR_ARG, "no {name} datatype has {size} bytes"))
}
