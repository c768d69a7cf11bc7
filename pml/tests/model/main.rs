//! The shared worker's real lock under loom, which tries every order that the memory model allows.

// The lock is included once for each set of orderings.
#![allow(clippy::duplicate_mod)]

/// Includes the lock and its models with these orderings, in place of `Release` and of a full fence.
macro_rules! lock_with {
    ($name:ident, $publish:ident, $fence:ident) => {
        #[path = "."]
        mod $name {
            pub(crate) use loom::sync::atomic::Ordering::{$fence as FENCE, $publish as PUBLISH};

            #[path = "../../src/driver/lock/biased.rs"]
            mod biased;
            pub(crate) mod models;
            mod policy;
            mod sync;
        }
    };
}

lock_with!(faithful, Release, SeqCst);
lock_with!(without_release, Relaxed, SeqCst);
lock_with!(without_fences, Release, AcqRel);

fn check(model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(model);
}

macro_rules! check {
    ($($model:ident,)+) => {$(
        mod $model {
            #[test]
            fn holds() {
                crate::check(crate::faithful::models::$model);
            }

            #[test]
            #[should_panic(expected = "Causality violation")]
            fn fails_without_release() {
                crate::check(crate::without_release::models::$model);
            }

            #[test]
            #[should_panic(expected = "Causality violation")]
            fn fails_without_fences() {
                crate::check(crate::without_fences::models::$model);
            }
        }
    )+};
}

check! {
    the_bias_is_taken_from_a_thread_that_is_using_it,
    the_bias_is_given_up_while_another_thread_takes_it,
    a_thread_that_has_lost_the_bias_does_not_disturb_two_others,
}
