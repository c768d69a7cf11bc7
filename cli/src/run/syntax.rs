//! Rewriting an `mpiexec` command line into the form that clap reads.
//!
//! Open MPI and MPICH take long options with one dash, options with two values, and several
//! programs with a `:` between them. Clap takes none of these.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use clap::{Arg, Command};

use super::options::{FOR_ONE_PROGRAM, split_at_equals};

/// Options of other launchers that this one cannot honour, and what to do instead.
const ADVICE: &[(&str, &str)] = &[
    (
        "launcher-exec bootstrap rmk prefix nolocal",
        "it starts ranks on this host only, as its own children; leave the option out",
    ),
    (
        "mca gmca omca pmixmca prtemca tune",
        "Tagwire's settings are variables, as in `-x TAGWIRE_BTL=sm`; `tagwire info` lists them",
    ),
    ("iface", "use `-x TAGWIRE_IF_INCLUDE=NAME`"),
    (
        "cpu-set cpu-list slot-list rankfile rf",
        "start it under `taskset -c LIST`, and the ranks share out those processors",
    ),
    (
        "rank-by npersocket bynode byslot bycore bysocket binding",
        "use `-n N` with `--cores-per-rank N` or `--bind-to`",
    ),
    ("membind", "use `--bind-to numa`, or start the program under numactl"),
    ("display display-map display-allocation", "use `--report-bindings`"),
    (
        "envlist genvlist envnone genvnone",
        "ranks inherit all its variables; leave the option out, or start it under `env -i`",
    ),
    (
        "output output-filename outfile-pattern errfile-pattern prepend-pattern timestamp-output",
        "use `--tag-output` or `-l`, or `sh -c './app >out.$PMI_RANK'` for a file for each rank",
    ),
    ("merge-stderr-to-stdout", "use the shell's `2>&1`"),
    ("disable-auto-cleanup enable-recovery with-ft continuous", "use `--keep-going`"),
    ("app configfile", "give the programs on the command line, with a `:` between them"),
    ("path", "use `-x PATH=DIR`, or give the program's path"),
    ("xterm gdb", "make the tool the program, as in `xterm -e gdb ./app`"),
];

/// One command line for each program. The options of the whole job are moved to the first.
pub(super) fn segments(
    command: &Command,
    mut words: &[OsString],
) -> Result<Vec<Vec<OsString>>, String> {
    let mut segments = Vec::new();
    let mut of_the_job = Vec::new();
    loop {
        let mut segment = vec![command.get_name().into()];
        while let Some(word) = words.first().filter(|word| is_option(word)) {
            words = &words[1..];
            let (option, value) = find(command, word)?;
            let is_own = option.get_help_heading() == Some(FOR_ONE_PROGRAM);
            let list = if is_own { &mut segment } else { &mut of_the_job };
            list.extend(rewrite(option, word, value, &mut words)?);
        }
        let has_dashes = words.first().is_some_and(|word| word == "--");
        let colon = words.iter().position(|word| word == ":");
        let program = &words[usize::from(has_dashes)..colon.unwrap_or(words.len())];
        if program.is_empty() && (colon.is_some() || !segments.is_empty()) {
            return Err("a `:` needs a program on each side; to pass it to the program as an \
                        argument, use `sh -c './app :'`"
                .to_owned());
        }
        segment.push("--".into());
        segment.extend_from_slice(program);
        segments.push(segment);
        match colon {
            Some(colon) => words = &words[colon + 1..],
            None => break,
        }
    }
    segments[0].splice(1..1, of_the_job);
    Ok(segments)
}

fn is_option(word: &OsStr) -> bool {
    word.as_bytes().starts_with(b"-") && word != "--" && word != "-"
}

/// The option that `word` names, and the value that is attached to it.
fn find<'a>(command: &'a Command, word: &'a OsStr) -> Result<(&'a Arg, Option<&'a OsStr>), String> {
    let (flag, value) = split_at_equals(word);
    let flag = flag.to_str().unwrap_or_default();
    let name = flag.strip_prefix("--").or(flag.strip_prefix('-')).unwrap_or(flag);
    // A count may follow its option directly, as in `-n4`.
    let (name, value) = match name.split_at(name.find(char::is_numeric).unwrap_or(name.len())) {
        (name @ ("n" | "np"), count) if !count.is_empty() => (name, Some(count.as_ref())),
        _ => (name, value),
    };
    let has_name = |option: &&Arg| {
        let shorts = option.get_all_short_aliases().into_iter().flatten();
        let longs = option.get_all_aliases().into_iter().flatten();
        shorts.chain(option.get_short()).any(|short| name.chars().eq([short]))
            || longs.chain(option.get_long()).any(|long| name == long)
    };
    let option = command.get_arguments().find(has_name).ok_or_else(|| {
        let row = ADVICE.iter().find(|(names, _)| names.split(' ').any(|it| it == name));
        let advice = row.map_or(
            "leave it out, or start the same program with the launcher that has it",
            |(_, advice)| advice,
        );
        format!("Tagwire's launcher has no option `{}`: {advice}", word.display())
    })?;
    Ok((option, value))
}

/// Spells `option` as `--long=value`, taking from `rest` whatever is not `attached` to its `word`.
fn rewrite(
    option: &Arg,
    word: &OsStr,
    attached: Option<&OsStr>,
    rest: &mut &[OsString],
) -> Result<Vec<OsString>, String> {
    let long = option.get_long().expect("every option has a long name");
    let mut next = |what: &str| {
        let next = rest.split_off_first().cloned();
        next.ok_or_else(|| format!("`{}` needs {what}", word.display()))
    };
    let mut value = match attached {
        Some(value) => value.to_owned(),
        None if option.get_action().takes_values() => next("a value")?,
        // Its help is shorter than that of `--help`.
        None if word == "-h" => return Ok(vec![word.to_owned()]),
        None => return Ok(vec![format!("--{long}").into()]),
    };
    if matches!(long, "env" | "genv") && split_at_equals(&value).1.is_none() {
        value.extend(["=".into(), next("a name and a value")?]);
    }
    if let ("bind-to", Some((to, qualifiers))) = (long, value.to_string_lossy().split_once(':')) {
        return qualified_binding(to, qualifiers);
    }
    Ok(vec![[format!("--{long}=").into(), value].into_iter().collect()])
}

/// MPICH's `core:2` gives each rank two cores. Open MPI's qualifiers allow what is always allowed.
fn qualified_binding(to: &str, qualifiers: &str) -> Result<Vec<OsString>, String> {
    let mut words = vec![format!("--bind-to={to}").into()];
    for qualifier in qualifiers.to_lowercase().split([':', ',']) {
        if to.eq_ignore_ascii_case("core") && qualifier.parse::<u32>().is_ok() {
            words.push(format!("--cores-per-rank={qualifier}").into());
        } else if !["overload-allowed", "if-supported"].contains(&qualifier) {
            return Err(format!(
                "Tagwire's launcher cannot bind to `{to}:{qualifiers}`: use `--cores-per-rank N`, \
                 or start it under `taskset -c LIST`"
            ));
        }
    }
    Ok(words)
}
