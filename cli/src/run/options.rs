//! The launcher's options, and the values that they take.

use std::ffi::{OsStr, OsString};
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::builder::{OsStringValueParser, PathBufValueParser, TypedValueParser};
use clap::value_parser;

use super::binding::BindTo;

/// The heading of the options that belong to the program after them, and not to the whole job.
pub(super) const FOR_ONE_PROGRAM: &str = "Options of one program";

/// Start ranks of a program on this host
#[derive(Debug, clap::Parser)]
#[command(version, args_override_self = true)]
#[command(after_help = "Options take one dash or two. A `:` starts another program of the same \
    job, as in `-n 1 ./server : -n 3 ./client`.")]
pub(crate) struct Segment {
    #[command(flatten)]
    pub(super) options: Options,
    #[command(flatten)]
    pub(super) program: Program,
}

#[derive(Debug, clap::Args)]
pub(super) struct Options {
    /// Where ranks may run
    #[arg(long, value_enum, value_name = "WHAT", default_value_t, ignore_case = true)]
    pub(super) bind_to: BindTo,

    /// Bind each rank to this many cores
    #[arg(long, alias = "cpus-per-rank", alias = "cpus-per-proc", value_name = "N")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pub(super) cores_per_rank: Option<u32>,

    /// Ranks for each host, which stands in for a missing `-n`
    #[arg(short = 'N', long, visible_alias = "npernode", value_name = "N")]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pub(super) ppn: Option<u32>,

    /// Any part of the host, since ranks are always spread over all of them. `:PE=N` adds
    /// `--cores-per-rank N`, and `ppr:N:node` is `--ppn N`
    #[arg(long, value_name = "WHAT", value_parser = Mapping::parse)]
    pub(super) map_by: Option<Mapping>,

    /// Print the processors that each rank is bound to
    #[arg(long)]
    pub(super) report_bindings: bool,

    /// Set a variable for every program; `-genv NAME VALUE` works too
    #[arg(long, value_name = "NAME=VALUE", value_parser = Variable::parser())]
    pub(super) genv: Vec<Variable>,

    /// Start each line of output with `[1,RANK]<stdout>: ` or `[1,RANK]<stderr>: `
    #[arg(long)]
    pub(super) tag_output: bool,

    /// Start each line of output with `[RANK] `
    #[arg(short = 'l', long)]
    pub(super) prepend_rank: bool,

    /// End the job after this long [default: MPIEXEC_TIMEOUT, or else never]
    #[arg(long, value_name = "SECONDS")]
    pub(super) timeout: Option<i32>,

    /// Let the other ranks carry on when one fails
    #[arg(long)]
    pub(super) keep_going: bool,

    /// How long ranks have to exit, once told to, before they are killed
    #[arg(long, value_name = "SECONDS", default_value_t = 3)]
    pub(super) grace: u32,

    /// Has no effect: there may always be more ranks than cores
    #[arg(long, visible_alias = "use-hwthread-cpus")]
    oversubscribe: bool,

    /// Has no effect: ranks are always the launcher's own children
    #[arg(long, value_parser = ["fork"], value_name = "HOW")]
    launcher: Option<String>,

    /// Has no effect: rank 0 always reads standard input; for none, use `</dev/null`
    #[arg(long, value_parser = ["0"], value_name = "RANK")]
    stdin: Option<String>,

    /// Has no effect: any user may start a job
    #[arg(long)]
    allow_run_as_root: bool,

    /// Has no effect: ranks always inherit the launcher's variables
    #[arg(long, alias = "envall")]
    genvall: bool,
}

#[derive(Debug, clap::Args)]
pub(super) struct Program {
    /// How many ranks to start [default: the slots of `--host`, or else 1]
    #[arg(short = 'n', long, short_alias = 'c', visible_alias = "np", value_name = "N")]
    #[arg(value_parser = value_parser!(u32).range(1..), help_heading = FOR_ONE_PROGRAM)]
    pub(super) ranks: Option<u32>,

    /// This host, as `localhost` or by its own name
    #[arg(short = 'H', long = "host", visible_alias = "hosts", value_name = "HOST[:SLOTS]")]
    #[arg(value_parser = slots, help_heading = FOR_ONE_PROGRAM)]
    slots: Vec<u32>,

    /// The same in a file, with a `HOST[:SLOTS]` or a `HOST slots=N` on each line
    #[arg(short = 'f', long, alias = "machinefile", value_name = "FILE")]
    #[arg(help_heading = FOR_ONE_PROGRAM)]
    #[arg(value_parser = PathBufValueParser::new().try_map(slots_in))]
    hostfile: Option<u32>,

    /// Set a variable; before the first program, it is set for all of them
    #[arg(short = 'x', long, value_name = "NAME[=VALUE]")]
    #[arg(value_parser = Variable::parser(), help_heading = FOR_ONE_PROGRAM)]
    pub(super) export: Vec<Variable>,

    /// Set a variable; `-env NAME VALUE` works too
    #[arg(long, value_name = "NAME=VALUE")]
    #[arg(value_parser = Variable::parser(), help_heading = FOR_ONE_PROGRAM)]
    pub(super) env: Vec<Variable>,

    /// The working directory
    #[arg(long, alias = "wd", value_name = "DIR", help_heading = FOR_ONE_PROGRAM)]
    #[arg(value_parser = PathBufValueParser::new().try_map(directory))]
    pub(super) wdir: Option<PathBuf>,

    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true)]
    pub(super) command: Vec<OsString>,
}

impl Program {
    pub(super) fn ranks(&self) -> u32 {
        let slots = self.slots.iter().copied().reduce(u32::saturating_add);
        self.ranks.or(slots).or(self.hostfile).unwrap_or(1)
    }
}

/// A variable for the ranks' environment.
#[derive(Clone, Debug)]
pub(super) struct Variable {
    pub(super) name: OsString,
    /// `None` asks for the launcher's own value, which ranks inherit in any case.
    pub(super) value: Option<OsString>,
}

impl Variable {
    fn parser() -> impl TypedValueParser<Value = Self> {
        OsStringValueParser::new().try_map(|text| match split_at_equals(&text) {
            (name, _) if name.is_empty() => Err("the variable has no name"),
            (name, value) => Ok(Self { name: name.into(), value: value.map(Into::into) }),
        })
    }
}

/// The text before the first `=`, and that after it if there is one.
pub(super) fn split_at_equals(text: &OsStr) -> (&OsStr, Option<&OsStr>) {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    (parts.next().unwrap_or_default(), parts.next())
}

/// What Open MPI's `--map-by` means on one host.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Mapping {
    pub(super) cores: Option<u32>,
    /// The number in `ppr:N:PART`, and whether that part is the whole host.
    pub(super) per_part: Option<(u32, bool)>,
}

impl Mapping {
    fn parse(text: &str) -> Result<Self, &'static str> {
        const PARTS: &str = "slot node package socket numa l3cache l2cache l1cache core hwthread";
        const ADVICE: &str = "this launcher places ranks in order, spread over all caches and NUMA \
            nodes; use `-n N` with `--cores-per-rank N` or `--bind-to`";
        let positive = |text: &str| text.parse().ok().filter(|&number| number > 0);
        let (text, mut mapping) = (text.to_lowercase(), Self::default());
        let mut words = text.split([':', ',']).peekable();
        while let Some(word) = words.next() {
            if let Some(number) = word.strip_prefix("pe=") {
                mapping.cores = Some(positive(number).ok_or("PE takes a number of cores")?);
            } else if word == "ppr" {
                let ranks = words.next().and_then(positive).ok_or("ppr takes a number of ranks")?;
                mapping.per_part = Some((ranks, words.peek() == Some(&"node")));
            } else if !PARTS.split(' ').chain(["", "span", "oversubscribe"]).any(|it| it == word) {
                return Err(ADVICE);
            }
        }
        Ok(mapping)
    }
}

/// Adds up the slots in a list such as `localhost:2,localhost`, which must name only this host.
fn slots(list: &str) -> Result<u32, String> {
    let uname = rustix::system::uname();
    let own_name = uname.nodename().to_string_lossy();
    list.split(',').try_fold(0_u32, |sum, entry| {
        let (host, slots) = match entry.rsplit_once(':') {
            Some(parts) if entry.parse::<IpAddr>().is_err() => parts,
            _ => (entry, "1"),
        };
        if !is_this_host(host, &own_name) {
            return Err(format!(
                "this launcher starts ranks only on `localhost`, which is `{own_name}`; for \
                 `{host}`, start the same program with srun, or with Open MPI's or MPICH's mpiexec"
            ));
        }
        let sum = slots.parse().ok().filter(|&slots| slots > 0).and_then(|it| sum.checked_add(it));
        sum.ok_or_else(|| format!("`{slots}` is not a number of slots"))
    })
}

/// The same for a host file in Open MPI's form or MPICH's.
fn slots_in(path: PathBuf) -> Result<u32, String> {
    let text = std::fs::read_to_string(path).map_err(|error| error.to_string())?;
    let entries = text.lines().filter_map(|line| {
        let mut words = line.split('#').next()?.split_whitespace();
        let (host, count) = (words.next()?, words.find_map(|word| word.strip_prefix("slots=")));
        Some(count.map_or(host.to_owned(), |count| format!("{host}:{count}")))
    });
    slots(&Vec::from_iter(entries).join(","))
}

/// Goes by the names alone, since a name server may take long to answer.
fn is_this_host(host: &str, own_name: &str) -> bool {
    let (host, own_name) = (host.to_lowercase(), own_name.to_lowercase());
    let without_domain = |name: &str| name.split('.').next().unwrap_or_default().to_owned();
    match host.parse::<IpAddr>() {
        Ok(address) => address.is_loopback(),
        Err(_) => {
            ["localhost", &own_name, &without_domain(&own_name)].contains(&host.as_str())
                || without_domain(&host) == own_name
        }
    }
}

fn directory(path: PathBuf) -> std::io::Result<PathBuf> {
    let path = path.canonicalize()?;
    if path.is_dir() { Ok(path) } else { Err(std::io::ErrorKind::NotADirectory.into()) }
}

#[cfg(test)]
mod tests {
    use super::is_this_host;

    #[test]
    fn a_host_is_known_with_or_without_its_domain() {
        for host in ["localhost", "127.0.0.1", "::1", "node1", "NODE1.example.org"] {
            assert!(
                is_this_host(host, "node1") && is_this_host(host, "node1.example.org"),
                "{host}"
            );
        }
        for host in ["", "node10", "node1.example.com", "192.0.2.1"] {
            assert!(!is_this_host(host, "node1.example.org"), "{host}");
        }
    }
}
