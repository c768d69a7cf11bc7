//! Binary values of any length as short words: `m` (more) or `z` (the last), then hexadecimal.

use std::fmt::Write;

/// The length of a piece that carries one byte.
pub(super) const MIN_LEN: usize = 3;

/// What follows a piece.
#[derive(Debug)]
pub(super) enum Rest {
    More,
    End,
}

/// Cuts `value` into one or more pieces of at most `max_len` characters.
pub(super) fn split(value: &[u8], max_len: usize) -> impl Iterator<Item = String> {
    let mut unsent = Some(value);
    std::iter::from_fn(move || {
        let bytes = unsent?;
        let (now, later) = bytes.split_at(bytes.len().min((max_len - 1) / 2));
        unsent = (!later.is_empty()).then_some(later);
        let mut piece = String::from(if later.is_empty() { 'z' } else { 'm' });
        for byte in now {
            let _infallible = write!(piece, "{byte:02x}");
        }
        Some(piece)
    })
}

/// Adds a piece's bytes to `value`, or returns `None` if [`split`] could not have made it.
pub(super) fn append(piece: &str, value: &mut Vec<u8>) -> Option<Rest> {
    let (rest, digits) = match piece.as_bytes() {
        [b'm', digits @ ..] if !digits.is_empty() => (Rest::More, digits),
        [b'z', digits @ ..] => (Rest::End, digits),
        _ => return None,
    };
    let digit = |byte: u8| char::from(byte).to_digit(16);
    for pair in digits.chunks(2) {
        let &[high, low] = pair else { return None };
        value.push((digit(high)? << 4 | digit(low)?) as u8);
    }
    Some(rest)
}
