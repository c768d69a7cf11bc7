//! Entries of interface filters, and the rating of a path between two addresses.

#![no_main]

use std::net::IpAddr;

use btl::HostId;
use btl::net::{Filter, Selector, Site};

type RawSite = (bool, IpAddr, u8);

libfuzzer_sys::fuzz_target!(|input: (RawSite, RawSite, &str)| {
    let site = |(host, address, prefix): RawSite| Site {
        host: HostId([host.into(); 16]),
        address,
        prefix,
    };
    let (here, there, text) = (site(input.0), site(input.1), input.2);
    assert_eq!(here.affinity(&there), there.affinity(&here));

    let selector = match text.parse::<Selector>() {
        Ok(selector) => selector,
        Err(error) => return assert!(error.to_string().contains(text.trim()), "{error}"),
    };
    assert_eq!(selector.to_string().parse(), Ok(selector.clone()));

    let allows = |include: &[Selector], exclude: &[Selector]| {
        Filter::new(include.to_vec(), exclude.to_vec()).check(&["eth0"], here.address).is_ok()
    };
    let list = &[selector];
    assert_ne!(allows(list, &[]), allows(&[], list));
    assert!(!allows(list, list));
    if let Ok(address) = text.trim().parse::<IpAddr>() {
        assert_eq!(allows(list, &[]), address == here.address);
    }
});
