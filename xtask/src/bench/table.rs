//! The report as text, for a terminal or as Markdown.

use super::report::{Participant, PlacementReport, Report, RowReport, SuiteReport, Verdict};
use super::row::{rounded, short};
use super::sweep::Step;

/// How the heading of a column of words begins.
const VERDICT: &str = "verdict on";

pub(super) fn render(report: &Report, markdown: bool) -> String {
    let machine = &report.machine;
    let mut paragraphs = vec![format!(
        "{}, {}.\nA system call takes {} µs. One core copies 64 KiB at {} GB/s and 4 MiB at {} GB/s.",
        machine.cpu,
        machine.kernel,
        rounded(machine.system_call_us),
        rounded(machine.memcpy_64k_gbps),
        rounded(machine.memcpy_4m_gbps),
    )];
    for suite in &report.suites {
        for placement in &suite.placements {
            let (title, name, crossing) = (suite.title, placement.name, placement.crossing_us);
            let crossing = rounded(crossing);
            paragraphs.push(format!("{title}, {name}: a cache line crosses in {crossing} µs."));
            let cells = if placement.sweep.is_empty() { row_cells } else { sweep_cells };
            paragraphs.push(grid(&cells(suite, placement), markdown));
        }
        paragraphs.push(notes(suite));
    }
    let skipped = report.skipped.iter();
    paragraphs.extend(skipped.map(|it| format!("Suite {} was skipped: {}", it.name, it.reason)));
    paragraphs.join("\n\n") + "\n"
}

/// The table of one placement, headings first.
fn row_cells(suite: &SuiteReport, placement: &PlacementReport) -> Vec<Vec<String>> {
    let mut headings = vec!["workload".to_string()];
    headings.extend(suite.contestants.iter().map(|participant| participant.name.into()));
    headings.extend(compared(suite).map(|participant| format!("{}/best", participant.name)));
    let has_targets = !placement.targets.is_empty();
    headings.extend(has_targets.then(|| format!("{VERDICT} {}", suite.judged)));

    let line = |row: &RowReport| {
        let verdict = placement.targets.iter().find(|v| v.rows.last() == Some(&row.name.as_str()));
        let figure = |e: &Participant| figure(row.figures.get(e.name).map(|figure| &figure.median));
        let mut cells = vec![format!("{}, {}", row.name, row.unit)];
        cells.extend(suite.contestants.iter().map(figure));
        cells.extend(compared(suite).map(|participant| ratio(row.ratios.get(participant.name))));
        cells.extend(has_targets.then(|| verdict.map(|it| target(suite, it)).unwrap_or_default()));
        cells
    };
    [headings].into_iter().chain(placement.rows.iter().map(line)).collect()
}

/// The same for a sweep: a line for each size.
fn sweep_cells(suite: &SuiteReport, placement: &PlacementReport) -> Vec<Vec<String>> {
    let mut headings = vec!["size".into(), format!("{}, µs", suite.judged)];
    headings.extend(["best peer", "its µs"].map(String::from));
    headings.extend(compared(suite).map(|participant| format!("{}/best", participant.name)));
    headings.extend(["lat".into(), "touch".into(), format!("{VERDICT} {}", suite.judged)]);

    let line = |step: &Step| {
        let best = step.best_peer.unwrap_or("-");
        let mut cells = vec![short(step.size), figure(step.times.get(suite.judged))];
        cells.extend([best.into(), figure(step.times.get(best))]);
        cells.extend(compared(suite).map(|participant| ratio(step.ratios.get(participant.name))));
        cells.extend([ratio(step.lat_ratio.as_ref()), ratio(step.touch_ratio.as_ref())]);
        let loses = step.loses.then(|| "loses".into());
        let cliff = step.cliff.map(|factor| format!("cliff of {factor:.2}×"));
        cells.push(Vec::from_iter([loses, cliff].into_iter().flatten()).join(", "));
        cells
    };
    [headings].into_iter().chain(placement.sweep.iter().map(line)).collect()
}

/// Tagwire's contestants, if there is anyone to compare them with.
fn compared(suite: &SuiteReport) -> impl Iterator<Item = &Participant> {
    let with_peers = suite.contestants.iter().any(|participant| participant.peer);
    suite.contestants.iter().filter(move |participant| with_peers && !participant.peer)
}

fn figure(figure: Option<&f64>) -> String {
    figure.map_or("-".into(), |&figure| rounded(figure))
}

fn ratio(ratio: Option<&f64>) -> String {
    ratio.map_or("-".into(), |ratio| format!("{ratio:.2}×"))
}

fn target(suite: &SuiteReport, verdict: &Verdict) -> String {
    let bound = if verdict.higher_is_better { '≥' } else { '≤' };
    let outcome = if verdict.met { "met" } else { "missed" };
    let text = format!("{bound} {:.2}× {outcome}", verdict.target);
    let means = Vec::from_iter(compared(suite).map(|it| ratio(verdict.ratios.get(it.name))));
    match verdict.rows {
        [] | [_] => text,
        [others @ .., _] => format!("{text} (with {}: {})", others.join(", "), means.join(", ")),
    }
}

/// Lines up `cells`: words to the left and numbers to the right.
fn grid(cells: &[Vec<String>], markdown: bool) -> String {
    let width = |column: usize| cells.iter().map(|line| line[column].chars().count()).max();
    let columns: Vec<_> = (cells[0].iter().enumerate())
        .map(|(column, heading)| {
            (width(column).unwrap_or(0), column == 0 || heading.starts_with(VERDICT))
        })
        .collect();
    let join = |cells: Vec<String>| match markdown {
        true => format!("| {} |", cells.join(" | ")),
        false => format!("  {}", cells.join("   ").trim_end()),
    };
    let pad = |(cell, &(width, left)): (&String, &(usize, bool))| match left {
        true => format!("{cell:<width$}"),
        false => format!("{cell:>width$}"),
    };
    let mut lines: Vec<_> =
        cells.iter().map(|line| join(line.iter().zip(&columns).map(pad).collect())).collect();
    if markdown {
        let rule = |&(width, left)| format!("{:->width$}", if left { '-' } else { ':' });
        lines.insert(1, join(columns.iter().map(rule).collect()));
    }
    lines.join("\n")
}

fn notes(suite: &SuiteReport) -> String {
    let ran = suite.contestants.iter().map(|e| format!("- {}: {}", e.name, e.library));
    let skipped = suite.skipped.iter().map(|s| format!("- {}: skipped: {}", s.name, s.reason));
    let samples = format!(
        "- Medians of {} samples, less {} during which the placement changed.",
        suite.samples, suite.discarded
    );
    let mut rows = suite.placements.iter().flat_map(|placement| &placement.rows);
    let gaps = (rows.any(|row| row.figures.len() < suite.contestants.len()))
        .then(|| "- A dash means too few samples in that placement; raise --seconds.".into());
    ran.chain(skipped).chain([samples]).chain(gaps).collect::<Vec<_>>().join("\n")
}
