//! Reliable UDP, with one endpoint on each network device.

use btl::Inspect;
use btl::net::Filter;
use usnic_btl::{Config, Usnic, udp};

use super::{MAX_RAILS, Site, Stack, Transport};
use crate::Result;

const FAMILY: &str = "usnic";

pub(super) fn open(stack: &mut Stack, site: Site<'_>) -> Result<()> {
    let settings = site.settings;
    let mut sockets = udp::Config::default();
    sockets.filter = Filter::new(settings.if_include.clone(), settings.if_exclude.clone());
    sockets.receive_buffer = settings.usnic_receive_buffer.0;
    sockets.offload = settings.usnic_offload;
    let mut config = Config::default();
    config.timeout = settings.usnic_timeout;
    config.connect_timeout = settings.usnic_connect_timeout;
    config.window = settings.usnic_window.0;

    let devices = match udp::open(&sockets) {
        Ok(devices) => devices,
        Err(error) => return stack.failed(FAMILY, FAMILY, error),
    };
    if devices.carriers.is_empty() && devices.unavailable.is_empty() {
        stack.off(FAMILY, FAMILY, "no network interface is up");
    }
    for (rail, carrier) in (0..).zip(devices.carriers) {
        let device = carrier.device();
        if rail >= MAX_RAILS {
            stack.surplus(FAMILY, device);
            continue;
        }
        let identity = site.identity(rail);
        match Usnic::new(carrier, identity, config) {
            Ok(transport) => stack.add(identity, Transport::Boxed(Box::new(transport))),
            Err(error) => stack.failed(FAMILY, device, error)?,
        }
    }
    for skipped in devices.unavailable {
        stack.off(FAMILY, skipped.device, skipped.error);
    }
    Ok(())
}
