//! RDMA's addresses, private data, frame headers and keys. No device is opened.

#![no_main]

use arbitrary::Arbitrary;
use fuzz::{Edit, edited};
use verbs_btl::fuzzing;

#[derive(Debug, Arbitrary)]
enum Input<'a> {
    ConnectionData {
        sample: u8,
        edits: Vec<Edit>,
    },
    Frames(Vec<&'a [u8]>),
    Key {
        start: u64,
        size: u64,
        key: u32,
        bind: Option<u32>,
        part: (u64, usize),
        edit: Option<Edit>,
    },
}

libfuzzer_sys::fuzz_target!(|input: Input<'_>| match input {
    Input::ConnectionData { sample, edits } => {
        let samples = fuzzing::samples();
        fuzzing::connection_data(&edited(&samples[usize::from(sample) % samples.len()], &edits));
    }
    Input::Frames(frames) => fuzzing::frames(&frames),
    Input::Key { start, size, key, bind, part: (offset, len), edit } => {
        let honest = fuzzing::key(start, key, size, bind);
        let key = edited(&honest, edit.as_slice());
        let inside = start.checked_add(size).is_some()
            && u128::from(offset) + len as u128 <= u128::from(size);
        let expected = (inside && key == honest).then(|| start + offset);
        assert_eq!(fuzzing::locate(&key, offset, len), expected);
    }
});
