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

    /// If `function` is a form of a collective, the name of its blocking form, without `MPI_`.
    pub(crate) fn collective(&self, function: &Function) -> Option<String> {
        let has = |name: String| self.rows.iter().any(|row| row.short_name() == name);
        let name = function.short_name();
        let stems = [name.strip_prefix('i'), name.strip_suffix("_init"), Some(&name)];
        let mut stems = stems.into_iter().flatten();
        let stem = stems.find(|stem| has(format!("i{stem}")) && has(format!("{stem}_init")));
        stem.map(String::from)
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

/// Large-count forms that cannot share a generic Rust function with their plain form.
const SEPARATE_LARGE_FORMS: [&str; 3] =
    ["MPI_Type_create_resized_c", "MPI_Type_get_contents_c", "MPI_Type_get_envelope_c"];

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

    /// The name in lower case, without the prefix or the suffix of a large-count form.
    pub(crate) fn short_name(&self) -> String {
        let name = self.name["MPI_".len()..].trim_start_matches("T_").trim_end_matches("_x");
        let is_separate = SEPARATE_LARGE_FORMS.contains(&self.name);
        if is_separate { name } else { name.trim_end_matches("_c") }.to_lowercase()
    }

    /// The fixed parameters.
    pub(crate) fn parameters(&self) -> impl Iterator<Item = Parameter> {
        self.signature.split(", ").filter(|text| !["void", "..."].contains(text)).map(|text| {
            let base = text.trim_start_matches("const ").split(' ').next().unwrap_or(text);
            Parameter {
                base,
                pointers: text.matches('*').count() + usize::from(text.contains('[')),
            }
        })
    }
}
