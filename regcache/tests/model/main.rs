//! The real look-up table under loom, which tries the orders that the memory model allows.
//!
//! The modules that the table needs from its crate are the real ones, except `entry` and `sync`.

// The models leave some of the included code unused.
#![allow(dead_code)]

mod entry;
#[path = "../../src/key.rs"]
mod key;
mod models;
#[path = "../../src/span.rs"]
mod span;
mod sync;

#[path = "../../src/slot"]
mod slot {
    mod pool;
    pub(crate) mod reference;
    pub(crate) mod table;
}

use regcache::{Access, Registrar};

use self::sync::{WEAKENING, Weakening};

fn explore(model: fn(), weakening: Weakening) {
    WEAKENING.set(weakening);
    let mut builder = loom::model::Builder::new();
    // Filling a chunk of the pool takes many steps, though none that could go another way.
    builder.max_branches = 10_000;
    // A key is four atomics, so the orders are too many to try them all in a few seconds.
    // `LOOM_MAX_PREEMPTIONS` raises the bound.
    builder.preemption_bound.get_or_insert(2);
    builder.check(model);
}

/// Each model holds for the real code, and has a data race once either half of its
/// synchronisation is relaxed.
macro_rules! check {
    ($($model:ident,)+) => {$(
        mod $model {
            use super::*;

            #[test]
            fn holds() {
                explore(models::$model, Weakening::None);
            }

            #[test]
            #[should_panic(expected = "Causality violation")]
            fn fails_without_acquire() {
                explore(models::$model, Weakening::NoAcquire);
            }

            #[test]
            #[should_panic(expected = "Causality violation")]
            fn fails_without_release() {
                explore(models::$model, Weakening::NoRelease);
            }
        }
    )+};
}

check! {
    a_hit_sees_the_whole_of_a_new_entry,
    a_hit_through_a_bucket_sees_the_whole_of_a_new_entry,
    an_entry_is_evicted_only_when_idle_and_released_after_its_last_use,
    an_invalidated_entry_is_released_once_by_its_last_holder,
    a_recycled_slot_never_serves_its_old_key,
    an_entry_is_relocated_only_when_idle,
}
