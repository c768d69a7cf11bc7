//! Error classes and codes: the standard's, and those that the program has added.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use crate::abi::*;
use crate::threads::lock;

struct Added {
    /// A class is its own.
    class: c_int,
    text: Option<Vec<u8>>,
}

static ADDED: Mutex<BTreeMap<c_int, Added>> = Mutex::new(BTreeMap::new());

/// The value of the attribute `MPI_LASTUSEDCODE`. It changes only under the lock of `ADDED`.
pub(crate) static LAST_USED: AtomicI32 = AtomicI32::new(MPI_ERR_LASTCODE);

/// The name of one of the standard's classes.
pub(crate) fn name(code: c_int) -> Option<&'static str> {
    ERROR_CLASSES.iter().find(|(class, _)| *class == code).map(|(_, name)| *name)
}

pub(crate) fn class(code: c_int) -> Option<c_int> {
    name(code).map(|_| code).or_else(|| Some(lock(&ADDED).get(&code)?.class))
}

/// The string of an added code, which is empty until the program gives it one.
pub(crate) fn text(code: c_int) -> Option<Vec<u8>> {
    lock(&ADDED).get(&code).map(|added| added.text.clone().unwrap_or_default())
}

/// Adds a code in `class`, or a class if there is none. `None` if no number is left.
pub(crate) fn add(class: Option<c_int>) -> Option<c_int> {
    let mut added = lock(&ADDED);
    let code = LAST_USED.load(Relaxed).checked_add(1)?;
    added.insert(code, Added { class: class.unwrap_or(code), text: None });
    LAST_USED.store(code, Relaxed);
    Some(code)
}

/// Changes the string of an added code, and gives the old one. `None` for any other code.
pub(crate) fn replace_text(code: c_int, text: Option<&[u8]>) -> Option<Option<Vec<u8>>> {
    lock(&ADDED).get_mut(&code).map(|it| std::mem::replace(&mut it.text, text.map(<[u8]>::to_vec)))
}

/// Removes an added class or code, or says what stands in the way.
pub(crate) fn remove(code: c_int, is_class: bool) -> Result<(), &'static str> {
    let mut added = lock(&ADDED);
    let found = added.get(&code).filter(|it| (it.class == code) == is_class);
    if found.ok_or("the program has not added it")?.text.is_some() {
        return Err("it still has a string");
    }
    if is_class && added.range(code..).skip(1).any(|(_, it)| it.class == code) {
        return Err("it still has codes");
    }
    added.remove(&code);
    LAST_USED.store(added.last_key_value().map_or(MPI_ERR_LASTCODE, |(&last, _)| last), Relaxed);
    Ok(())
}
