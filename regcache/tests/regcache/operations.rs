//! Every way to change what is mapped at an address, against really pinned pages.
//!
//! Each test runs a cache with invalidation off beside the watching one. That it goes stale shows
//! that the operation did change the pages, and that the check can tell.

use std::ffi::c_int;
use std::fs::File;
use std::os::fd::AsRawFd;

use libc::{MAP_PRIVATE, MAP_SHARED, MREMAP_FIXED, MREMAP_MAYMOVE};
use regcache::Reason;
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};

use crate::alone;
use crate::environment::in_child;
use crate::support::{
    Area, READ_WRITE, is_fresh, look_up, pages, pointer, ring, succeed, unwatched, watching,
};

const MADV_GUARD_INSTALL: c_int = 102;
const MADV_GUARD_REMOVE: c_int = 103;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    /// The pages stay, and so does the registration.
    Hit,
    /// The pages stay, but the kernel warns that they might not.
    NeedlessMiss,
    /// The pages change, and the kernel says so.
    Miss,
    /// The pages change unreported, but such memory is never cached.
    Uncached,
    /// The pages change unreported. The documented remedy is to invalidate by hand.
    NotGuaranteed,
}

fn check(expected: Outcome, address: usize, len: usize, operation: impl FnOnce()) {
    let (caches, unwatched) = ([watching(ring()), watching(ring())], unwatched());
    let uncached = (expected == Outcome::Uncached).then_some(Reason::Unwatchable);
    for cache in &caches {
        assert_eq!(look_up(cache, address, len).uncached(), uncached);
        assert!(is_fresh(cache, address, len));
        assert_eq!(cache.stats().hits, u64::from(uncached.is_none()));
    }
    assert!(is_fresh(&unwatched, address, len));

    operation();

    let pages_stay = matches!(expected, Outcome::Hit | Outcome::NeedlessMiss);
    assert_eq!(is_fresh(&unwatched, address, len), pages_stay);
    for cache in &caches {
        if expected == Outcome::NotGuaranteed {
            cache.invalidate(address, len);
        }
        let hits = cache.stats().hits;
        assert!(is_fresh(cache, address, len), "{}", cache.dump());
        assert_eq!(cache.stats().hits - hits, u64::from(expected == Outcome::Hit));
    }
}

fn on_anonymous(expected: Outcome, operation: impl FnOnce(&Area)) {
    alone(|| {
        let area = Area::new(pages(16));
        check(expected, area.start, area.len, || operation(&area));
    });
}

fn on_memfd(sharing: c_int, operation: impl FnOnce(&Area, &File)) {
    alone(|| {
        let area = Area::new(pages(16));
        let file = File::from(memfd_create("pages", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(2 * area.len as u64).unwrap();
        area.map(0, area.len, sharing, file.as_raw_fd());
        check(Outcome::Uncached, area.start, area.len, || operation(&area, &file));
    });
}

fn remap(from: &Area, old_len: usize, new_len: usize, flags: c_int, to: usize) {
    // SAFETY: Both ranges lie in areas, which lend no references.
    let moved = unsafe { libc::mremap(pointer(from.start), old_len, new_len, flags, pointer(to)) };
    assert_eq!(moved.addr(), to);
}

/// Attaches a new System V segment over `area`.
fn attach_segment(area: &Area) {
    // SAFETY: The area lends no references, and the segment is ours.
    unsafe {
        let segment = libc::shmget(libc::IPC_PRIVATE, area.len, 0o600);
        succeed(segment);
        let attached = libc::shmat(segment, pointer(area.start), libc::SHM_REMAP);
        succeed(libc::shmctl(segment, libc::IPC_RMID, std::ptr::null_mut()));
        assert_eq!(attached.addr(), area.start);
    }
}

#[test]
fn unmapping_and_mapping_the_same_address_misses() {
    on_anonymous(Outcome::Miss, |area| {
        area.unmap(0, area.len);
        area.replace(0, area.len);
    });
}

#[test]
fn unmapping_one_page_misses() {
    on_anonymous(Outcome::Miss, |area| {
        area.unmap(pages(15), pages(1));
        area.replace(pages(15), pages(1));
    });
}

#[test]
fn mapping_over_misses() {
    on_anonymous(Outcome::Miss, |area| area.replace(0, pages(1)));
}

#[test]
fn shrinking_by_mremap_misses() {
    on_anonymous(Outcome::Miss, |area| {
        remap(area, area.len, pages(8), 0, area.start);
        remap(area, pages(8), area.len, 0, area.start);
    });
}

#[test]
fn moving_other_memory_onto_it_misses() {
    on_anonymous(Outcome::Miss, |area| {
        remap(&Area::new(area.len), area.len, area.len, MREMAP_MAYMOVE | MREMAP_FIXED, area.start);
    });
}

#[test]
fn moving_it_away_misses() {
    on_anonymous(Outcome::Miss, |area| {
        let other = Area::new(area.len);
        remap(area, area.len, area.len, MREMAP_MAYMOVE | MREMAP_FIXED, other.start);
        area.replace(0, area.len);
    });
}

#[test]
fn moving_only_its_pages_away_misses() {
    on_anonymous(Outcome::Miss, |area| {
        let (other, flags) = (Area::new(area.len), MREMAP_MAYMOVE | MREMAP_FIXED);
        remap(area, area.len, area.len, flags | libc::MREMAP_DONTUNMAP, other.start);
    });
}

#[test]
fn shrinking_and_regrowing_the_heap_by_raw_brk_misses_in_both_caches() {
    // SAFETY: Only the main thread's allocations use the break, and that thread is waiting.
    let brk = |end: usize| unsafe { libc::syscall(libc::SYS_brk, end) } as usize;
    alone(|| {
        let start = brk(0).next_multiple_of(pages(1));
        let end = start + pages(16);
        assert_eq!(brk(end), end);
        check(Outcome::Miss, start, end - start, || {
            assert_eq!([start, end].map(brk), [start, end])
        });
    });
}

#[cfg(target_env = "gnu")]
#[test]
fn freeing_a_block_that_malloc_mapped_misses() {
    const LEN: usize = 64 << 20;
    // SAFETY: The block is used only while allocated.
    alone(|| unsafe {
        // Threads take their stacks and arenas first, so that the block's address stays vacant.
        drop(watching(ring()));
        let block = std::hint::black_box(libc::malloc(LEN));
        check(Outcome::Miss, block.expose_provenance(), pages(16), || {
            libc::free(block);
            assert_eq!(std::hint::black_box(libc::malloc(LEN)), block);
        });
    });
}

#[cfg(target_env = "gnu")]
#[test]
fn malloc_trim_misses() {
    const LEN: usize = 1 << 20;
    // SAFETY: The block is used only while allocated.
    alone(|| unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 4 * LEN as c_int);
        let [_, block, _] = [(); 3].map(|()| std::hint::black_box(libc::malloc(LEN)));
        check(Outcome::Miss, block.expose_provenance() + LEN / 2, pages(2), || {
            libc::free(block);
            libc::malloc_trim(0);
            assert_eq!(std::hint::black_box(libc::malloc(LEN)), block);
        });
    });
}

#[test]
fn madv_dontneed_misses() {
    on_anonymous(Outcome::Miss, |area| area.advise(0, pages(1), libc::MADV_DONTNEED));
}

#[test]
fn madv_free_misses() {
    on_anonymous(Outcome::NeedlessMiss, |area| area.advise(0, area.len, libc::MADV_FREE));
}

#[test]
fn madv_pageout_hits() {
    on_anonymous(Outcome::Hit, |area| area.advise(0, area.len, libc::MADV_PAGEOUT));
}

#[test]
fn growing_in_place_hits() {
    alone(|| {
        let area = Area::new(pages(16));
        check(Outcome::Hit, area.start, pages(8), || {
            area.unmap(pages(8), pages(8));
            remap(&area, pages(8), area.len, 0, area.start);
        });
    });
}

#[test]
fn mprotect_hits() {
    on_anonymous(Outcome::Hit, |area| {
        for protection in [libc::PROT_NONE, READ_WRITE] {
            // SAFETY: The area lends no references.
            succeed(unsafe { libc::mprotect(pointer(area.start), area.len, protection) });
        }
    });
}

#[test]
fn writing_after_a_fork_hits() {
    on_anonymous(Outcome::Hit, |area| {
        let (mut held_open, writer) = std::io::pipe().unwrap();
        let wait_for_parent = || drop(std::io::Read::read(&mut held_open, &mut [0]));
        in_child(wait_for_parent, || {
            // SAFETY: The area lends no references.
            unsafe { pointer(area.start).write_bytes(1, area.len) };
            rustix::io::write(&writer, b"!").unwrap();
        });
    });
}

#[test]
fn guard_pages_need_invalidating_by_hand() {
    if Area::new(pages(1)).try_advise(0, pages(1), MADV_GUARD_INSTALL) != 0 {
        return eprintln!("this kernel has no guard pages, so they cannot make anything stale");
    }
    on_anonymous(Outcome::NotGuaranteed, |area| {
        area.advise(0, area.len, MADV_GUARD_INSTALL);
        area.advise(0, area.len, MADV_GUARD_REMOVE);
    });
}

#[test]
fn attaching_a_segment_over_it_needs_invalidating_by_hand() {
    on_anonymous(Outcome::NotGuaranteed, attach_segment);
}

#[test]
fn shmdt_finds_nothing_cached() {
    alone(|| {
        let area = Area::new(pages(16));
        attach_segment(&area);
        check(Outcome::Uncached, area.start, area.len, || {
            // SAFETY: The area lends no references.
            succeed(unsafe { libc::shmdt(pointer(area.start)) });
            area.replace(0, area.len);
        });
    });
}

#[test]
fn madv_remove_finds_nothing_cached() {
    on_memfd(MAP_SHARED, |area, _| area.advise(0, area.len, libc::MADV_REMOVE));
}

#[test]
fn madv_remove_through_another_mapping_finds_nothing_cached() {
    on_memfd(MAP_SHARED, |area, file| {
        let other = Area::new(area.len);
        other.map(0, other.len, MAP_SHARED, file.as_raw_fd());
        other.advise(0, other.len, libc::MADV_REMOVE);
    });
}

#[test]
fn madv_remove_in_another_process_finds_nothing_cached() {
    on_memfd(MAP_SHARED, |area, _| in_child(|| area.advise(0, area.len, libc::MADV_REMOVE), || ()));
}

#[test]
fn remap_file_pages_finds_nothing_cached() {
    on_memfd(MAP_SHARED, |area, _| {
        // SAFETY: The area lends no references.
        succeed(unsafe { libc::remap_file_pages(pointer(area.start), area.len, 0, 16, 0) });
    });
}

#[test]
fn punching_a_hole_finds_nothing_cached() {
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    on_memfd(MAP_SHARED, |area, file| fallocate(file, punch, 0, area.len as u64).unwrap());
}

#[test]
fn truncating_the_file_finds_nothing_cached_even_if_private() {
    for sharing in [MAP_SHARED, MAP_PRIVATE] {
        on_memfd(sharing, |area, file| {
            file.set_len(0).unwrap();
            file.set_len(area.len as u64).unwrap();
        });
    }
}
