//! What transports over IP share: finding this host's interfaces, choosing among them, and
//! rating the path between two addresses.
//!
//! ```
//! use btl::net::{Filter, interfaces};
//!
//! let filter = Filter::new(vec!["127.0.0.0/8".parse()?], vec![]);
//! for interface in interfaces()? {
//!     match filter.check(&[&interface.name], interface.address) {
//!         Ok(()) => println!("using {interface}"),
//!         Err(why) => println!("skipping {interface}: {why}"),
//!     }
//! }
//! # Ok::<(), btl::Error>(())
//! ```

mod filter;
mod interface;
mod site;

pub use filter::{Filter, Rejection, Selector};
pub use interface::{Interface, interfaces};
pub use site::{Site, host_id};
