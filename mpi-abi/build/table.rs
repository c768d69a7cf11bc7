//! The format of the tables: `[heading] title`, then one row a line.

pub(crate) struct Section<Row> {
    pub(crate) heading: &'static str,
    pub(crate) title: &'static str,
    pub(crate) rows: Vec<Row>,
}

impl<Row> Section<Row> {
    pub(crate) fn parse(text: &'static str, row: fn(&'static str) -> Option<Row>) -> Vec<Self> {
        let mut sections = Vec::new();
        for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            if let Some((heading, title)) = line.strip_prefix('[').and_then(|it| it.split_once(']'))
            {
                sections.push(Self { heading, title: title.trim(), rows: Vec::new() });
            } else {
                let row = row(line).unwrap_or_else(|| panic!("cannot read the row `{line}`"));
                sections.last_mut().expect("a heading comes first").rows.push(row);
            }
        }
        sections
    }
}

impl Section<Function> {
    /// The module that implements these functions, if any does.
    pub(crate) fn module(&self) -> Option<&str> {
        (self.heading != "unsupported").then_some(self.heading)
    }
}

pub(crate) struct Constant {
    pub(crate) name: &'static str,
    /// A number, or the name of another constant.
    pub(crate) value: &'static str,
}

impl Constant {
    pub(crate) fn parse(line: &'static str) -> Option<Self> {
        line.split_once(' ').map(|(name, value)| Self { name, value })
    }

    pub(crate) fn is_alias(&self) -> bool {
        self.value.starts_with("MPI_")
    }
}

pub(crate) struct Function {
    pub(crate) returns: &'static str,
    pub(crate) name: &'static str,
    /// As in C, between the parentheses.
    pub(crate) signature: &'static str,
}

/// A parameter's C type: `const int counts[]` is one pointer away from `int`.
pub(crate) struct Parameter {
    pub(crate) base: &'static str,
    pub(crate) pointers: usize,
}

impl Function {
    pub(crate) fn parse(line: &'static str) -> Option<Self> {
        let (returns, rest) = line.split_once(' ')?;
        let (name, signature) = rest.strip_suffix(')')?.split_once('(')?;
        Some(Self { returns, name, signature })
    }

    /// The fixed parameters.
    pub(crate) fn parameters(&self) -> impl Iterator<Item = Parameter> {
        self.signature.split(", ").filter(|text| !["void", "..."].contains(text)).map(|text| {
            let base = text.trim_start_matches("const ").split(' ').next().unwrap_or(text);
            Parameter { base, pointers: text.matches('*').count() + text.matches("[]").count() }
        })
    }
}
