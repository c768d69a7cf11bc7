//! The transport on real sockets: over loopback, and between network namespaces.

mod common;
mod devices;
mod lossy;
mod namespaces;
mod restart;
mod traffic;

use btl::Identity;
use usnic_btl::{Config, Usnic, udp};

use common::{carrier, losing, open};

#[global_allocator]
static ALLOCATOR: testkit::CountingAllocator = testkit::CountingAllocator;

btl::conformance::suite! { mod conformance: processes, [messages], open }

btl::conformance::suite! {
    mod conformance_under_loss_and_without_offload: threads, [messages], |identity: Identity| {
        let mut config = udp::Config::loopback();
        config.offload = false;
        Usnic::new(losing(carrier(&config), identity.me.0, 0.05), identity, Config::default())
    }
}
