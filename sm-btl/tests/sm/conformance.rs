//! The suite that every transport runs.

use sm_btl::SmBtl;

use crate::node::config;

btl::conformance::suite! {
    mod by_default: processes, [messages, rma], |identity| SmBtl::open(identity, &config())
}

btl::conformance::suite! {
    mod with_least_rings_and_no_membarrier: processes, [messages], |identity| {
        testkit::deny_syscalls(&[libc::SYS_membarrier], libc::EPERM);
        let mut config = config();
        config.ring_size = 8 << 10;
        SmBtl::open(identity, &config)
    }
}
