//! Small changes to bytes whose layout a target need not know.

use arbitrary::Arbitrary;

/// One change. Places wrap around, so that every edit hits.
#[derive(Debug, Clone, Arbitrary)]
pub enum Edit {
    Flip {
        byte: u8,
        mask: u8,
    },
    /// Moves a count, a length or an index, in the little-endian word of 32 bits with this number.
    Add {
        word: u8,
        delta: i16,
    },
    /// Overwrites 64 bits from the start of such a word.
    Set {
        word: u8,
        value: u64,
    },
    Truncate(u8),
    Insert {
        byte: u8,
        bytes: Vec<u8>,
    },
    Append(Vec<u8>),
}

impl Edit {
    pub fn apply(&self, bytes: &mut Vec<u8>) {
        let len = bytes.len();
        let word_at = |word: &u8| usize::from(*word) % (len / 4) * 4;
        match self {
            Self::Flip { byte, mask } if len > 0 => bytes[usize::from(*byte) % len] ^= mask,
            Self::Add { word, delta } if len >= 4 => {
                let word = bytes[word_at(word)..].first_chunk_mut().expect("a whole word");
                *word =
                    u32::from_le_bytes(*word).wrapping_add_signed((*delta).into()).to_le_bytes();
            }
            Self::Set { word, value } if len >= 4 => {
                let rest = bytes[word_at(word)..].iter_mut();
                rest.zip(value.to_le_bytes()).for_each(|(old, new)| *old = new);
            }
            Self::Truncate(len) => bytes.truncate((*len).into()),
            Self::Insert { byte, bytes: new } => {
                let at = usize::from(*byte) % (len + 1);
                bytes.splice(at..at, new.iter().copied());
            }
            Self::Append(more) => bytes.extend(more),
            _ => {}
        }
    }
}

/// A copy of `bytes` after `edits`.
pub fn edited(bytes: &[u8], edits: &[Edit]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    edits.iter().for_each(|edit| edit.apply(&mut bytes));
    bytes
}
