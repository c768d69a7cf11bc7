//! The real ring, copy queue and write gate under loom, which tries every order that the memory
//! model allows.

// The models leave some of the included code unused, and include it twice on purpose.
#![allow(dead_code, unreachable_pub, clippy::duplicate_mod)]

#[path = "."]
mod faithful {
    pub(crate) use loom::sync::atomic::Ordering::Release as PUBLISH;
    pub(crate) use loom::sync::atomic::Ordering::SeqCst as FENCE;

    #[path = "../../src/rma/copy_queue.rs"]
    mod copy_queue;
    mod cpu;
    pub(crate) mod models;
    #[path = "../../src/ring/mod.rs"]
    mod ring;
    #[path = "."]
    mod shm {
        pub(crate) mod segment;
    }
    #[path = "../../src/stores.rs"]
    mod stores;
    mod sync;
    #[path = "../../src/rma/write_gate.rs"]
    mod write_gate;
}

/// The same code, with its release stores relaxed and its full fences no longer full.
#[path = "."]
mod weakened {
    pub(crate) use loom::sync::atomic::Ordering::AcqRel as FENCE;
    pub(crate) use loom::sync::atomic::Ordering::Relaxed as PUBLISH;

    #[path = "../../src/rma/copy_queue.rs"]
    mod copy_queue;
    mod cpu;
    pub(crate) mod models;
    #[path = "../../src/ring/mod.rs"]
    mod ring;
    #[path = "."]
    mod shm {
        pub(crate) mod segment;
    }
    #[path = "../../src/stores.rs"]
    mod stores;
    mod sync;
    #[path = "../../src/rma/write_gate.rs"]
    mod write_gate;
}

/// Each model holds for the real code, and fails with the given words once that is weakened.
macro_rules! check {
    ($($model:ident: $failure:literal,)+) => {$(
        mod $model {
            #[test]
            fn holds() {
                loom::model(crate::faithful::models::$model);
            }

            #[test]
            #[should_panic(expected = $failure)]
            fn fails_when_weakened() {
                loom::model(crate::weakened::models::$model);
            }
        }
    )+};
}

check! {
    a_record_is_whole_when_its_header_shows: "Causality violation",
    room_is_reused_only_after_its_release_and_old_payload_stays_old: "Causality violation",
    lines_are_claimed_only_while_nobody_else_uses_them: "Causality violation",
    lines_are_reserved_only_while_nobody_else_uses_them: "Causality violation",
    parking_misses_no_record: "the record was missed",
    a_waiting_writer_misses_no_room: "the room was missed",
    a_get_completes_only_once_every_share_is_written: "Causality violation",
    a_staged_share_counts_only_once_it_is_taken_from_the_ring: "was counted",
    nobody_writes_after_the_gate_is_closed: "Causality violation",
}
