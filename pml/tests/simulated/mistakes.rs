//! Mistakes in settings, convertors and plugged-in memory get errors that say what they were.

use std::sync::Arc;
use std::task::Poll;

use btl::opaque::{Config, OpaqueMemory};
use btl::{Allocation, Inspect, Memory, Staged};
use pml::{
    Builder, Convert, ConvertError, Deadline, Dest, Error, Pack, Pieces, Rank, Raw, Tag, Unpack,
};

use crate::network::{bare, job};

const ME: (Rank, Tag) = (Rank(0), Tag(0));

#[test]
fn a_value_that_a_transport_or_device_refuses_fails_the_start() {
    for (family, name, value) in [
        ("sm", "sm_ring_size", "4k"),
        #[cfg(feature = "usnic")]
        ("usnic", "usnic_timeout", "1 ms"),
        #[cfg(feature = "verbs")]
        ("verbs", "verbs_max_transfer", "0"),
        ("cuda", "cuda_piece", "0"),
    ] {
        let btl = if family == "cuda" { "self" } else { family };
        let settings = [("btl", btl), ("if_include", "127.0.0.1"), (name, value)];
        let set = |builder: Builder, (name, value)| builder.set(name, value).unwrap();
        let error =
            settings.into_iter().fold(Builder::default(), set).open(Rank(0), 2).unwrap_err();
        let named = error.to_string().contains(&format!("TAGWIRE_{}_", family.to_uppercase()));
        assert!(matches!(error, Error::Setting { .. }) && named, "{error}");
    }
}

#[test]
fn safe_code_cannot_choose_a_library_to_load() {
    let error = bare().set("verbs_library", "libother.so").unwrap_err();
    assert!(error.to_string().contains("`Builder::verbs_library`"), "{error}");
}

#[test]
#[cfg(feature = "usnic")]
fn a_filter_that_leaves_no_device_is_named_when_a_rank_cannot_be_reached() {
    let workers =
        job(2, |_| bare().set("btl", "usnic").unwrap().set("if_include", "nosuch0").unwrap());
    let error = workers[0].send((Rank(1), Tag(0)), "").unwrap_err();
    assert!(error.to_string().contains("it matches nothing in the include list"), "{error}");
}

#[test]
fn a_nested_convertor_refuses_a_piece_beyond_its_end() {
    let mut bytes = [0_u8; 4];
    let mut pieces = Pieces::new([&mut bytes[..]]);
    assert!(pieces.unpack(1, &[7; 3]).is_ok() && pieces.pack(0, &mut [0; 4]).is_ok());
    assert!(pieces.unpack(2, &[7; 3]).is_err() && pieces.pack(usize::MAX, &mut [0; 4]).is_err());
}

#[test]
fn a_convertor_that_waits_for_its_own_worker_ends() {
    struct Calling<F>(F);
    impl<F: Fn() + Sync> Pack for Calling<F> {
        fn packed_len(&self) -> usize {
            1
        }

        fn pack(&self, _: usize, _: &mut [u8]) -> Result<(), ConvertError> {
            self.0();
            Ok(())
        }
    }

    let _watchdog = testkit::watchdog();
    let memory = Arc::new(OpaqueMemory::new(Config::default()).unwrap());
    let handle = job(1, |_| bare().device_memory(memory.clone())).remove(0).into_handle().unwrap();
    let request = handle.irecv((Rank(0), Tag(1)), vec![0_u8]);
    let asking = Calling(|| {
        assert_eq!(request.wait_until(Deadline::Never), Err(Error::Reentered));
        assert_eq!(handle.attach_buffer(vec![7]).unwrap_err().error, Error::Reentered);
        assert!(handle.device_memory().is_some());
    });
    handle.send(ME, &Convert(asking)).unwrap();
    let spinning = Calling(|| while !request.test() {});
    assert!(matches!(handle.send(ME, &Convert(spinning)), Err(Error::Convertor { .. })));
}

#[test]
fn a_staged_copy_that_comes_up_short_fails_only_its_send() {
    struct Stingy;
    impl Inspect for Stingy {
        fn family(&self) -> &'static str {
            "stingy"
        }
    }
    impl Staged for Stingy {
        fn poll(&mut self) -> Poll<btl::Result<&[u8]>> {
            Poll::Ready(Ok(&[]))
        }
    }
    // SAFETY: it touches no memory.
    unsafe impl Memory for Stingy {
        fn classify(&self, address: *const u8) -> Option<Allocation> {
            Some(Allocation::new(address.addr(), 8, 0))
        }

        fn piece(&self) -> usize {
            8
        }

        unsafe fn read(&self, _: *const u8, _: usize) -> btl::Result<Box<dyn Staged>> {
            Ok(Box::new(Self))
        }

        unsafe fn write(&self, _: *mut u8, _: &[u8]) -> btl::Result<Box<dyn Staged>> {
            Ok(Box::new(Self))
        }
    }

    let worker = job(1, |_| bare().device_memory(Arc::new(Stingy))).remove(0);
    worker.attach_buffer(vec![0; 8]).unwrap();
    let mut bytes = [0_u8; 8];
    // SAFETY: the bytes outlive both sends.
    let data = unsafe { Raw::new(bytes.as_mut_ptr(), bytes.len()) };
    for dest in [Dest::from(ME), Dest::from(ME).buffered()] {
        assert!(matches!(worker.send(dest, &data), Err(Error::Buffer { .. })));
    }
    worker.send(ME, "still open").unwrap();
}
