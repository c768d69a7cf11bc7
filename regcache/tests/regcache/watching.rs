//! What watching covers, and what it must leave undisturbed.

use std::fs::{self, File};
use std::io::{self, Read};
use std::slice;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;

use regcache::{Access, Reason, Request};
use testkit::CountingAllocator;

use crate::alone;
use crate::mock::Mock;
use crate::support::{Area, is_fresh, look_up, pages, pointer, reaches, ring, watching};

#[test]
fn only_private_anonymous_memory_is_cached() {
    static ZEROED: [AtomicU8; 1 << 18] = [const { AtomicU8::new(0) }; 1 << 18];
    static FROM_FILE: [u8; 3] = [1, 2, 3];
    alone(|| {
        let cache = watching(Mock::default());
        let verdict = |request| cache.get(request).unwrap().uncached();
        let on_stack = std::hint::black_box([0_u8; 64]);
        assert_eq!(verdict(Request::slice(&on_stack, Access::empty())), None);
        assert_eq!(verdict(Request::slice(&ZEROED[1 << 17..], Access::empty())), None);

        let refused = Some(Reason::Unwatchable);
        assert_eq!(verdict(Request::slice(&FROM_FILE, Access::empty())), refused);
        let area = Area::new(pages(3));
        area.map(pages(1), pages(1), libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1);
        assert_eq!(verdict(area.request(0, area.len)), refused);
        area.unmap(pages(1), pages(1));
        assert_eq!(verdict(area.request(0, area.len)), refused);
        assert_eq!(cache.stats().unwatchable, 3);
    });
}

#[test]
fn a_buffer_over_several_mappings_is_watched_in_each() {
    alone(|| {
        let (cache, area) = (watching(Mock::default()), Area::new(pages(3)));
        area.advise(pages(1), pages(1), libc::MADV_DONTFORK);
        for page in 0..3 {
            assert_eq!(
                [(); 2].map(|()| *cache.get(area.request(0, area.len)).unwrap()),
                [page + 1; 2]
            );
            area.advise(pages(page as usize), pages(1), libc::MADV_DONTNEED);
        }
        assert_eq!(*cache.get(area.request(0, area.len)).unwrap(), 4);
    });
}

#[test]
fn watching_splits_no_mapping() {
    alone(|| {
        let (cache, area) = (watching(Mock::default()), Area::new(pages(200)));
        for page in (1..200).step_by(2) {
            cache.get(area.request(pages(page), 1)).unwrap();
        }
        let whole = format!("{:x}-{:x} ", area.start, area.start + area.len);
        assert!(fs::read_to_string("/proc/self/maps").unwrap().contains(&whole));
    });
}

#[test]
fn only_a_mapping_pieced_together_after_watching_cannot_be_grown() {
    alone(|| {
        let cache = watching(Mock::default());
        let grows = |watched: bool, pieced: bool| {
            let area = Area::new(pages(8));
            area.unmap(pages(4), pages(4));
            if watched {
                assert_eq!(cache.get(area.request(0, 1)).unwrap().uncached(), None);
            }
            if pieced {
                area.replace(pages(2), pages(2));
            }
            // SAFETY: It grows into the area's own hole, and the area lends no references.
            let grown = unsafe { libc::mremap(pointer(area.start), pages(4), area.len, 0) };
            grown.addr() == area.start
        };
        assert!(grows(false, true) && grows(true, false));
        assert!(!grows(true, true));
        assert_eq!(io::Error::last_os_error().raw_os_error(), Some(libc::EFAULT));
    });
}

#[test]
fn discarding_beside_a_registration_in_use_leaves_it_valid() {
    alone(|| {
        let (cache, area) = (watching(ring()), Area::new(pages(12)));
        let held = look_up(&cache, area.start + pages(4), pages(4));
        area.advise(0, pages(4), libc::MADV_DONTNEED);
        area.advise(pages(8), pages(4), libc::MADV_DONTNEED);
        assert_eq!(*look_up(&cache, area.start + pages(4), pages(4)), *held);

        // Even when a page of the registration itself goes, the rest still serves its holder.
        area.advise(pages(7), pages(1), libc::MADV_DONTNEED);
        assert!(is_fresh(&cache, area.start + pages(4), pages(4)));
        assert!(reaches(cache.registrar(), *held, area.start + pages(4)));
    });
}

#[test]
fn watched_pages_never_populated_can_be_touched_and_read_into() {
    alone(|| {
        let (cache, area) = (watching(Mock::default()), Area::new(pages(8)));
        assert_eq!(cache.get(area.request(0, area.len)).unwrap().uncached(), None);
        // SAFETY: The area outlives the slice, and nothing else touches it.
        let bytes =
            unsafe { slice::from_raw_parts_mut(pointer(area.start).cast::<u8>(), area.len) };
        assert_eq!(std::hint::black_box(bytes[0]), 0);
        bytes[pages(1)] = 1;
        File::open("/dev/urandom").unwrap().read_exact(&mut bytes[pages(4)..]).unwrap();
        assert!(bytes[pages(7)..].iter().any(|&byte| byte != 0));
    });
}

#[test]
fn a_registrar_may_unmap_watched_memory_even_what_it_is_registering() {
    alone(|| {
        let (cache, area) = (watching(Mock::default()), Arc::new(Area::new(pages(4))));
        let inner = Arc::clone(&area);
        cache.registrar().records().during_register =
            Some(Box::new(move || inner.replace(0, pages(1))));
        assert_eq!([(); 3].map(|()| *cache.get(area.request(0, area.len)).unwrap()), [1, 2, 2]);
    });
}

#[test]
fn a_cache_that_falls_behind_the_log_drops_everything() {
    alone(|| {
        let (cache, area) = (watching(ring()), Area::new(pages(2)));
        assert!(is_fresh(&cache, area.start, 1));
        area.advise(0, pages(1), libc::MADV_DONTNEED);
        (0..4096).for_each(|_| area.advise(pages(1), pages(1), libc::MADV_DONTNEED));
        assert!(is_fresh(&cache, area.start, 1));
        assert_eq!(cache.stats().overflows, 1);
    });
}

#[test]
fn reclaiming_releases_what_has_been_unmapped() {
    alone(|| {
        let (cache, area) = (watching(Mock::default()), Area::new(pages(1)));
        cache.get(area.request(0, 1)).unwrap();
        drop(area);
        assert_eq!(cache.registrar().live(), [1]);
        cache.reclaim();
        assert_eq!(cache.registrar().live(), []);
    });
}

#[test]
fn a_watched_hit_allocates_nothing() {
    alone(|| {
        let (cache, area) = (watching(Mock::default()), Area::new(pages(1)));
        let get = || *cache.get(area.request(0, 1)).unwrap();
        let (first, (second, usage)) = (get(), CountingAllocator::measure(get));
        assert_eq!((second, usage.allocations), (first, 0));
    });
}

#[test]
fn all_caches_share_one_monitor_thread() {
    alone(|| {
        let threads = || fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
        let _first = watching(Mock::default());
        let before: Vec<_> = threads().collect();
        let _more = [(); 3].map(|()| watching(Mock::default()));
        assert!(threads().all(|thread| before.contains(&thread)));
    });
}
