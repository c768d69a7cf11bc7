//! Include and exclude lists.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;

use crate::{Error, ErrorKind};

/// An interface name (`eth4`), a device name (`mlx5_0`), an address or a CIDR range.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Selector(Pattern);

#[derive(Debug, Clone, PartialEq, Eq)]
enum Pattern {
    Name(String),
    Address(IpAddr),
    Range(IpNet),
}

impl Selector {
    /// Whether this picks `address`, on a device that goes by any of `names`.
    fn matches(&self, names: &[&str], address: IpAddr) -> bool {
        match &self.0 {
            Pattern::Name(name) => names.contains(&name.as_str()),
            Pattern::Address(own) => *own == address,
            Pattern::Range(range) => range.contains(&address),
        }
    }
}

impl FromStr for Selector {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let invalid = |what: &str| Error::new(ErrorKind::Invalid, format!("`{text}` {what}"));
        if text.contains('/') {
            let range = text.parse().map(|range| Self(Pattern::Range(range)));
            return range
                .map_err(|_| invalid("is not a CIDR range such as 10.1.0.0/16 or fd00::/64"));
        }
        if let Ok(address) = text.parse() {
            return Ok(Self(Pattern::Address(address)));
        }
        if text.is_empty() || text.contains(|c: char| c.is_whitespace() || c == ',') {
            return Err(invalid("is not one interface name, device name, address or CIDR range"));
        }
        // Taken for a name, a mistyped address would silently match nothing.
        let dotted = text.contains('.') && text.chars().all(|c| c.is_ascii_digit() || c == '.');
        if dotted || text.matches(':').count() > 1 {
            return Err(invalid("is not an address such as 10.1.0.15 or fd00::15"));
        }
        Ok(Self(Pattern::Name(text.to_owned())))
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Pattern::Name(name) => name.fmt(f),
            Pattern::Address(address) => address.fmt(f),
            Pattern::Range(range) => range.fmt(f),
        }
    }
}

/// Which addresses a transport may use. The default allows all.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Filter {
    /// Unless this is empty, an address must match one of these.
    pub include: Vec<Selector>,
    /// An address must match none of these, even if it is included.
    pub exclude: Vec<Selector>,
}

impl Filter {
    /// A filter with these two lists.
    pub const fn new(include: Vec<Selector>, exclude: Vec<Selector>) -> Self {
        Self { include, exclude }
    }

    /// Judges `address`, on a device that goes by any of `names`.
    pub fn check(&self, names: &[&str], address: IpAddr) -> Result<(), Rejection> {
        let matches = |selector: &&Selector| selector.matches(names, address);
        if let Some(selector) = self.exclude.iter().find(matches) {
            Err(Rejection::Excluded(selector.clone()))
        } else if self.include.is_empty() || self.include.iter().any(|one| matches(&one)) {
            Ok(())
        } else {
            Err(Rejection::NotIncluded)
        }
    }
}

/// Why a [`Filter`] turned an address down.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rejection {
    /// It matches this entry of the exclude list.
    Excluded(Selector),
    /// It matches no entry of the include list.
    NotIncluded,
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Excluded(selector) => write!(f, "`{selector}` is in the exclude list"),
            Self::NotIncluded => f.write_str("it matches nothing in the include list"),
        }
    }
}

impl std::error::Error for Rejection {}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(include: &[&str], exclude: &[&str]) -> Result<(), String> {
        let parse = |list: &[&str]| list.iter().map(|text| text.parse().unwrap()).collect();
        let filter = Filter { include: parse(include), exclude: parse(exclude) };
        filter.check(&["eth4", "usnic_0"], [10, 1, 0, 15].into()).map_err(|why| why.to_string())
    }

    #[test]
    fn every_form_selects_and_prints_as_written() {
        for text in ["eth4", "usnic_0", "10.1.0.15", "10.1.0.0/16", "10.1.9.9/16"] {
            assert_eq!(check(&[text], &[]), Ok(()), "{text}");
            assert_eq!(text.parse::<Selector>().unwrap().to_string(), text);
        }
        for text in ["eth", "eth4:1", "eth4.100", "10.1.0.16", "10.2.0.0/16", "::/0"] {
            assert!(check(&[text], &[]).unwrap_err().contains("include list"), "{text}");
        }
    }

    #[test]
    fn exclusion_wins_and_names_its_entry() {
        assert_eq!(check(&[], &["eth5"]), Ok(()));
        let why = check(&["eth4"], &["eth5", "10.0.0.0/8"]).unwrap_err();
        assert_eq!(why, "`10.0.0.0/8` is in the exclude list");
    }

    #[test]
    fn mistyped_addresses_and_ranges_are_not_taken_for_names() {
        for text in ["", "a b", "a,b", "10.1.0.0/33", "10.1/16", "eth0/8", "10.1.0.256", "fd::g"] {
            let error = text.parse::<Selector>().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Invalid);
            assert!(error.to_string().starts_with(&format!("`{text}` is not")), "{error}");
        }
    }
}
