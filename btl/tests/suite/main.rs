//! The in-process transport, the fault wrapper, opaque memory, and the suite that checks them.

mod conformance;

use btl::local::{Config, Network};

fn network(adjust: impl FnOnce(&mut Config)) -> Network {
    let mut config = Config::default();
    adjust(&mut config);
    Network::new(config).unwrap()
}
