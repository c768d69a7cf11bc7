//! The names that the `tagwire` command takes and prints, found by running it.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Drivers, Names, Tree, output_of};

/// A transport has counters only while it is open, so each of these shows that one was.
const COUNTER_PREFIXES: [&str; 5] = ["pml_", "sm_", "usnic_", "verbs_", "cuda_"];

/// Each subcommand, flag and listed value that the help shows, as in `run --bind-to core`.
pub(super) fn flags(tree: &Tree) -> Result<Names> {
    let help = |subcommand: Option<&str>| {
        anyhow::Ok(output_of(Command::new(&tree.tagwire).args(subcommand).arg("-h"))?.0)
    };
    let top = help(None)?;
    let mut names = flags_in("tagwire", &top);
    let listed = top.lines().skip_while(|line| *line != "Commands:").skip(1);
    for subcommand in listed.map_while(|line| line.split_whitespace().next()) {
        if subcommand != "help" {
            names.extend(flags_in(subcommand, &help(Some(subcommand))?));
        }
    }
    Ok(names)
}

fn flags_in(command: &str, help: &str) -> Names {
    let (mut names, mut flag) = (Names::from([command.to_owned()]), "");
    for line in help.lines() {
        for word in line.split_whitespace().take_while(|word| word.starts_with('-')) {
            flag = word.trim_end_matches(',');
            names.insert(format!("{command} {flag}"));
        }
        if let Some((_, values)) = line.split_once("[possible values: ") {
            let values = values.trim_end_matches(']').split(", ");
            names.extend(values.map(|value| format!("{command} {flag} {value}")));
        }
    }
    names
}

/// Each setting, by its variable and by its name in code.
pub(super) fn variables(tree: &Tree, drivers: &Drivers) -> Result<Names> {
    let info = info(tree, drivers)?;
    let settings = info["settings"].as_array().context("`tagwire info` lists no settings")?;
    Ok(settings
        .iter()
        .map(|it| format!("{} ({})", text(&it["variable"]), text(&it["name"])))
        .collect())
}

/// Each performance variable with its class, from a job that has every transport open.
pub(super) fn counters(tree: &Tree, drivers: &Drivers) -> Result<Names> {
    let mut names = Names::new();
    for report in perf(tree, drivers, "host")?.reports {
        let variables = report["variables"].as_array().context("a report lists no variables")?;
        names.extend(
            variables.iter().map(|it| format!("{} ({})", text(&it["name"]), text(&it["class"]))),
        );
    }
    for prefix in COUNTER_PREFIXES {
        let found = names.iter().any(|name| name.starts_with(prefix));
        ensure!(found, "no report of {} has a {prefix}* counter", tree.tagwire.display());
    }
    Ok(names)
}

/// The path and type of each field in the output of `info`, of `perf` and of `TAGWIRE_REPORT`.
pub(super) fn json_fields(tree: &Tree, drivers: &Drivers) -> Result<Names> {
    let mut names = Names::new();
    add_fields("info", &info(tree, drivers)?, &mut names);
    for memory in ["host", "cuda"] {
        let Perf { results, reports } = perf(tree, drivers, memory)?;
        add_fields("perf", &results, &mut names);
        reports.iter().for_each(|report| add_fields("report", report, &mut names));
    }
    Ok(names)
}

fn add_fields(path: &str, value: &Value, names: &mut Names) {
    let kind = match value {
        Value::Object(fields) => {
            return fields
                .iter()
                .for_each(|(key, it)| add_fields(&format!("{path}.{key}"), it, names));
        }
        Value::Array(items) => {
            return items.iter().for_each(|it| add_fields(&format!("{path}[]"), it, names));
        }
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
    };
    names.insert(format!("{path} ({kind})"));
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn info(tree: &Tree, drivers: &Drivers) -> Result<Value> {
    let (out, _) = output_of(drivers.command(&tree.tagwire).args(["info", "--json"]))?;
    Ok(serde_json::from_str(&out)?)
}

/// What `tagwire perf` prints, and what its workers report as they close.
struct Perf {
    results: Value,
    reports: Vec<Value>,
}

fn perf(tree: &Tree, drivers: &Drivers, memory: &str) -> Result<Perf> {
    let mut perf = drivers.command(&tree.tagwire);
    perf.args(["perf", "--json", "--rows", "lat-8", "--memory", memory]);
    let (out, err) = output_of(perf.env("TAGWIRE_REPORT", "on"))?;
    let reports = err.lines().filter(|line| line.starts_with('{')).map(serde_json::from_str);
    Ok(Perf { results: serde_json::from_str(&out)?, reports: reports.collect::<Result<_, _>>()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_are_read_from_the_start_of_a_line_and_not_from_its_description() {
        let help = "Usage: tagwire run --old\n  -n, --ranks <N>  Unlike --other\n      \
                    --bind-to <WHAT>  Where [default: core] [possible values: core, none]\n";
        let expected = ["", " --bind-to", " --bind-to core", " --bind-to none", " --ranks", " -n"];
        assert_eq!(flags_in("run", help), expected.map(|it| format!("run{it}")).into());
    }
}
