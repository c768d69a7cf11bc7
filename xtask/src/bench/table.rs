//! The report as text, for a terminal or as Markdown.

use super::report::{Entrant, PlacementReport, Report, RowReport, SuiteReport, Verdict};
use super::row::rounded;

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
            paragraphs.push(grid(&cells(&suite.contestants, placement), markdown));
        }
        paragraphs.push(notes(suite));
    }
    let skipped = report.skipped.iter();
    paragraphs.extend(skipped.map(|it| format!("Suite {} was skipped: {}", it.name, it.reason)));
    paragraphs.join("\n\n") + "\n"
}

/// The table of one placement, headings first.
fn cells(entrants: &[Entrant], placement: &PlacementReport) -> Vec<Vec<String>> {
    let with_peers = entrants.iter().any(|entrant| entrant.peer);
    let compared = || entrants.iter().filter(move |entrant| with_peers && !entrant.peer);
    let judged = !placement.targets.is_empty();

    let mut headings = vec!["workload".to_string()];
    headings.extend(entrants.iter().map(|entrant| entrant.name.into()));
    headings.extend(compared().map(|entrant| format!("{}/best", entrant.name)));
    headings.extend(judged.then(|| "target".into()));

    let line = |row: &RowReport| {
        let figure = |e: &Entrant| row.figures.get(e.name).map(|figure| rounded(figure.median));
        let ratio = |e: &Entrant| row.ratios.get(e.name).map(|ratio| format!("{ratio:.2}×"));
        let numbers = entrants.iter().map(figure).chain(compared().map(ratio));
        let verdict = placement.targets.iter().find(|v| v.rows.last() == Some(&row.name.as_str()));
        let mut cells = vec![format!("{}, {}", row.name, row.unit)];
        cells.extend(numbers.map(|cell| cell.unwrap_or_else(|| "-".into())));
        cells.extend(judged.then(|| verdict.map(target).unwrap_or_default()));
        cells
    };
    [headings].into_iter().chain(placement.rows.iter().map(line)).collect()
}

fn target(verdict: &Verdict) -> String {
    let bound = if verdict.higher_is_better { '≥' } else { '≤' };
    let outcome = if verdict.met { "met" } else { "missed" };
    let text = format!("{bound} {:.2}× {outcome}", verdict.target);
    match verdict.rows {
        [] | [_] => text,
        [others @ .., _] => format!("{text} ({:.2}× with {})", verdict.ratio, others.join(", ")),
    }
}

/// Lines up `cells`: words to the left and numbers to the right.
fn grid(cells: &[Vec<String>], markdown: bool) -> String {
    let width = |column: usize| cells.iter().map(|line| line[column].chars().count()).max();
    let columns: Vec<_> = (cells[0].iter().enumerate())
        .map(|(column, heading)| (width(column).unwrap_or(0), column == 0 || heading == "target"))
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
