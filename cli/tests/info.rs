//! `tagwire info`, and the manual page that the same definitions feed.

use std::process::{Command, Output};

use serde_json::Value;

fn info(arguments: &[&str], variables: &[(&str, &str)]) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tagwire"));
    command.arg("info").args(arguments).env("TAGWIRE_IF_INCLUDE", "lo");
    command.envs(variables.iter().copied()).output().unwrap()
}

fn find<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|item| item["name"] == name).unwrap()
}

#[test]
fn it_says_what_is_on_and_why_the_rest_is_off() {
    let variables = [("TAGWIRE_BTL", "^usnic,"), ("TAGWIRE_EAGER_LIMIT", "64k")];
    let report: Value = serde_json::from_slice(&info(&["--json"], &variables).stdout).unwrap();
    assert_eq!(find(&report["components"], "sm")["enabled"], true);
    assert_eq!(find(&report["components"], "usnic")["note"], "excluded by TAGWIRE_BTL");
    assert_eq!(find(&report["settings"], "eager_limit")["value"], "64 KiB");

    let text = String::from_utf8(info(&[], &variables).stdout).unwrap();
    assert!(
        text.contains("off  excluded by TAGWIRE_BTL") && text.contains("LIMIT=64 KiB"),
        "{text}"
    );
}

#[test]
fn a_bad_value_is_an_error_and_a_misspelt_variable_a_warning() {
    let said = |output: &Output| String::from_utf8_lossy(&output.stderr).into_owned();
    let bad = info(&[], &[("TAGWIRE_BTL", "tcp")]);
    assert!(!bad.status.success() && said(&bad).contains("TAGWIRE_BTL=\"tcp\""), "{bad:?}");

    let misspelt = info(&[], &[("TAGWIRE_BLT", "sm")]);
    assert!(misspelt.status.success() && said(&misspelt).contains("did you mean TAGWIRE_BTL?"));
}

/// The manual lies outside the package, which is one reason why `tests` is left out of it.
#[test]
fn the_manual_has_the_table_of_settings() {
    let mut table = String::from("| Variable | Default | Meaning | Takes |\n|---|---|---|---|\n");
    for setting in pml::Builder::default().settings() {
        let pml::Setting { variable, default, description, choices, .. } = setting;
        table += &format!("| `{variable}` | {default} | {description} | {choices} |\n");
    }
    let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md");
    let page = std::fs::read_to_string(page).unwrap();
    assert!(page.ends_with(&table), "docs/settings.md should end with:\n{table}");
}
