//! The integers that stand for handles. A predefined handle is its own. Any other is a word, and
//! gets a number when the program first asks for one.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::abi::*;
use crate::object::FIRST_OBJECT;
use crate::runtime;
use crate::threads::lock;
use crate::token::Token;

/// Objects reuse their handles, so their entries can stay. Tokens do not, so those that have ended
/// are removed, and their numbers used again.
struct Numbers {
    /// The handle for each number from `FIRST_OBJECT` on, or zero.
    handles: Vec<usize>,
    positions: BTreeMap<usize, usize>,
    unused: Vec<usize>,
    /// How many there may be before the next search for tokens that have ended.
    limit: usize,
}

static NUMBERS: Mutex<Numbers> = Mutex::new(Numbers {
    handles: Vec::new(),
    positions: BTreeMap::new(),
    unused: Vec::new(),
    limit: 0,
});

impl Numbers {
    fn add(&mut self, handle: usize) -> usize {
        let position = self.unused.pop().unwrap_or_else(|| {
            self.handles.push(0);
            self.handles.len() - 1
        });
        self.handles[position] = handle;
        self.positions.insert(handle, position);
        position
    }
}

/// It asks the worker without holding the table, which a reduction inside the worker may want.
fn remove_ended_tokens() {
    let mut numbers = lock(&NUMBERS);
    if numbers.positions.len() < numbers.limit {
        return;
    }
    let mut ended =
        Vec::from_iter(numbers.positions.keys().filter_map(|&it| Token::of(MPI_Request(it))));
    drop(numbers);
    // Inside the worker, every token would seem to have ended.
    let Some(runtime) = runtime::get().ok().filter(|it| it.worker.completions().is_ok()) else {
        return;
    };
    ended.retain(|token| !token.exists(&runtime.worker));
    numbers = lock(&NUMBERS);
    for token in ended {
        if let Some(position) = numbers.positions.remove(&token.handle().0) {
            numbers.handles[position] = 0;
            numbers.unused.push(position);
        }
    }
    numbers.limit = 2 * numbers.positions.len() + 64;
}

pub(crate) fn of_handle(handle: usize) -> c_int {
    if handle < FIRST_OBJECT {
        return handle as c_int;
    }
    if Token::of(MPI_Request(handle)).is_some() {
        remove_ended_tokens();
    }
    let mut numbers = lock(&NUMBERS);
    let known = numbers.positions.get(&handle).copied();
    (FIRST_OBJECT + known.unwrap_or_else(|| numbers.add(handle))) as c_int
}

/// A number that stands for nothing gives a handle that every function refuses.
pub(crate) fn handle(number: c_int) -> usize {
    match (number as usize).checked_sub(FIRST_OBJECT) {
        None => number as usize,
        Some(position) => lock(&NUMBERS).handles.get(position).copied().unwrap_or(0),
    }
}
