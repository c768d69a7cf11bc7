//! Categories: one for each component, which holds its settings and its counters.

use super::{Tool, give_index, give_text, nth, tool};
use crate::abi::*;
use crate::error::Result;
use crate::pointer::Ptr;

struct Category {
    name: &'static str,
    description: &'static str,
    /// The category that it is in.
    parent: Option<&'static str>,
    /// How the names of its variables start. The first category has those that no other has.
    prefixes: &'static [&'static str],
}

const CATEGORIES: [Category; 6] = [
    Category {
        name: "pml",
        description: "Matching, the eager and rendezvous protocols, and progress.",
        parent: None,
        prefixes: &[],
    },
    Category {
        name: "btl",
        description: "The transports, and the choice among them.",
        parent: None,
        prefixes: &["btl", "if_", "stripe"],
    },
    Category {
        name: "sm",
        description: "The shared-memory transport.",
        parent: Some("btl"),
        prefixes: &["sm_"],
    },
    Category {
        name: "usnic",
        description: "The UDP transport.",
        parent: Some("btl"),
        prefixes: &["usnic_"],
    },
    Category {
        name: "verbs",
        description: "The RDMA transport.",
        parent: Some("btl"),
        prefixes: &["verbs_"],
    },
    Category {
        name: "cuda",
        description: "CUDA device memory.",
        parent: None,
        prefixes: &["cuda"],
    },
];

/// The indices of the variables that belong to `category`, given the names of them all.
fn members<'a>(category: c_int, names: impl Iterator<Item = &'a str>) -> Vec<c_int> {
    let category_of = |name: &str| {
        let has = |it: &Category| it.prefixes.iter().any(|prefix| name.starts_with(prefix));
        CATEGORIES.iter().position(has).unwrap_or(0) as c_int
    };
    (0..).zip(names).filter(|(_, name)| category_of(name) == category).map(|(at, _)| at).collect()
}

/// The indices of what a category holds.
struct Members {
    cvars: Vec<c_int>,
    pvars: Vec<c_int>,
    categories: Vec<c_int>,
}

impl Tool {
    fn members(&self, index: c_int) -> Result<Members> {
        let parent = Some(nth(&CATEGORIES, index)?.name);
        let children = (0..).zip(&CATEGORIES).filter(|(_, it)| it.parent == parent);
        Ok(Members {
            cvars: members(index, self.settings()?.iter().map(|setting| setting.name)),
            pvars: members(index, self.variables()?.iter().map(|variable| &*variable.name)),
            categories: children.map(|(at, _)| at).collect(),
        })
    }
}

pub(crate) fn category_get_num(number: Ptr<c_int>) -> Result<()> {
    tool().and_then(|_| number.set(CATEGORIES.len() as c_int))
}

/// Categories change only when the performance variables appear.
pub(crate) fn category_changed(update_number: Ptr<c_int>) -> Result<()> {
    update_number.set(tool()?.variables()?.len() as c_int)
}

pub(crate) fn category_get_info(
    index: c_int,
    name: Ptr<u8>,
    name_len: Ptr<c_int>,
    description: Ptr<u8>,
    description_len: Ptr<c_int>,
    cvars: Ptr<c_int>,
    pvars: Ptr<c_int>,
    categories: Ptr<c_int>,
) -> Result<()> {
    let (members, category) = (tool()?.members(index)?, nth(&CATEGORIES, index)?);
    cvars.set_unless_null(members.cvars.len() as c_int);
    pvars.set_unless_null(members.pvars.len() as c_int);
    categories.set_unless_null(members.categories.len() as c_int);
    give_text(category.name, name, name_len)?;
    give_text(category.description, description, description_len)
}

pub(crate) fn category_get_index(name: Ptr<u8>, index: Ptr<c_int>) -> Result<()> {
    let name = tool().and_then(|_| name.read_text())?;
    give_index(CATEGORIES.iter().position(|category| category.name.as_bytes() == name), index)
}

pub(crate) fn category_get_cvars(index: c_int, room: c_int, out: Ptr<c_int>) -> Result<()> {
    out.store(room, tool()?.members(index)?.cvars.into_iter())
}

pub(crate) fn category_get_pvars(index: c_int, room: c_int, out: Ptr<c_int>) -> Result<()> {
    out.store(room, tool()?.members(index)?.pvars.into_iter())
}

pub(crate) fn category_get_categories(index: c_int, room: c_int, out: Ptr<c_int>) -> Result<()> {
    out.store(room, tool()?.members(index)?.categories.into_iter())
}

pub(crate) fn category_get_num_events(index: c_int, number: Ptr<c_int>) -> Result<()> {
    tool().and_then(|_| nth(&CATEGORIES, index)).and_then(|_| number.set(0))
}

pub(crate) fn category_get_events(index: c_int, room: c_int, out: Ptr<c_int>) -> Result<()> {
    tool().and_then(|_| nth(&CATEGORIES, index)).and_then(|_| out.store(room, [].into_iter()))
}
