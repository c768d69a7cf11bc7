//! Overlapping and shifting windows.

use regcache::{Cache, Request, Stats};

use crate::alone;
use crate::mock::{EXPLICIT, Mock, at, mocked};
use crate::support::{Area, pages, watching};

const GIB: usize = 1 << 30;

/// 64 KiB, with the usual pages.
fn window() -> usize {
    pages(16)
}

/// Looks up a window at each offset, and requires every registration to stay small.
fn visit(
    cache: &Cache<Mock>,
    offsets: impl Iterator<Item = usize>,
    request: impl Fn(usize) -> Request,
) -> Stats {
    for offset in offsets {
        assert!(cache.get(request(offset)).unwrap().range().len() <= 16 * window());
    }
    cache.stats()
}

fn sliding(len: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..len - window() + 1).step_by(pages(1))
}

#[track_caller]
fn assert_mostly_hits_and_is_linear(stats: Stats, len: usize) {
    assert!(stats.hits > 20 * stats.misses && stats.total_bytes <= 3 * len as u64, "{stats:?}");
}

#[test]
fn a_window_sliding_over_a_gibibyte_mostly_hits_and_registers_linearly() {
    alone(|| {
        let area = Area::new(GIB);
        let request = |offset| area.request(offset, window());
        let up = visit(&watching(Mock::default()), sliding(GIB), request);
        let down = visit(&watching(Mock::default()), sliding(GIB).rev(), request);
        eprintln!("{up:?}");
        assert_mostly_hits_and_is_linear(up, GIB);
        assert_mostly_hits_and_is_linear(down, GIB);
    });
}

#[test]
fn windows_at_random_offsets_mostly_hit() {
    alone(|| {
        let (area, mut random) = (Area::new(pages(4096)), fastrand::Rng::with_seed(1));
        let offsets = (0..20_000).map(|_| random.usize(..area.len - window()));
        let stats = visit(&watching(Mock::default()), offsets, |at| area.request(at, window()));
        assert!(stats.hits > 50 * stats.misses && stats.bytes <= 4 * area.len, "{stats:?}");
    });
}

#[test]
fn without_the_kernel_a_window_widens_only_within_its_allocation() {
    let area = Area::new(pages(2048));
    let allocation = area.start..area.start + area.len;
    let (cache, mock) = mocked(EXPLICIT);
    let request = |offset| area.request(offset, window());
    let stats = visit(&cache, sliding(area.len), |at| request(at).within(allocation.clone()));
    assert_mostly_hits_and_is_linear(stats, area.len);
    let inside = |address| allocation.contains(&address);
    assert!(mock.records().live.values().all(|range| inside(range.start) && inside(range.end - 1)));

    let stats = visit(&mocked(EXPLICIT).0, sliding(area.len), request);
    assert!(stats.total_bytes <= stats.misses * (window() + pages(1)) as u64, "{stats:?}");
}

#[test]
fn a_window_between_two_registrations_joins_them() {
    let (cache, mock) = mocked(EXPLICIT);
    for numbers in [16..20, 20..24, 18..22, 17..21, 19..23] {
        cache.get(at(numbers)).unwrap();
    }
    assert_eq!(mock.records().live, [(3, pages(16)..pages(24))].into());
}

#[test]
fn buffers_that_only_share_a_page_are_not_widened() {
    let (cache, _) = mocked(EXPLICIT);
    cache.get(at(16..21)).unwrap();
    assert_eq!(cache.get(at(20..25).within(0..GIB)).unwrap().range(), pages(20)..pages(25));
}

#[test]
fn a_refused_widening_falls_back_to_the_window() {
    let (cache, mock) = mocked(EXPLICIT);
    mock.records().forbidden = Some(pages(22));
    cache.get(at(16..20)).unwrap();
    assert_eq!(cache.get(at(17..21).within(0..GIB)).unwrap().range(), pages(17)..pages(21));
}

#[test]
fn widening_avoids_discarded_pages_until_they_are_unmapped() {
    alone(|| {
        let area = Area::new(pages(400));
        // Whether a window on either side of page 200 is widened over it.
        let slide = || {
            let cache = watching(Mock::default());
            let get = |page| cache.get(area.request(pages(page), pages(8))).unwrap().range();
            let ranges: Vec<_> = (160..=192).chain(201..240).map(get).collect();
            assert!(ranges.iter().any(|range| range.len() > pages(8)));
            ranges.iter().any(|range| range.contains(&(area.start + pages(200))))
        };
        assert!(slide());
        area.advise(pages(200), pages(1), libc::MADV_DONTNEED);
        assert!(!slide());
        area.replace(0, area.len);
        assert!(slide());
    });
}
