//! Lets a fuzz target past the checksum.

use super::wire::Header;

/// Makes an altered `datagram` look intact, if it is long enough to have a header.
pub fn reseal(datagram: &mut [u8]) {
    if let Some((header, _)) = Header::parse_quoted(datagram) {
        header.seal(datagram);
    }
}
