//! Latency and bandwidth over message size, as an SVG.

use std::path::Path;

use anyhow::{Context, Result};
use plotters::coord::Shift;
use plotters::prelude::*;

use super::report::{PlacementReport, RowReport, SuiteReport};
use super::row::{Kind, short};

const PANEL: (u32, u32) = (520, 380);
const FONT: &str = "sans-serif";
/// Okabe and Ito's palette, which stays distinct to colour-blind readers.
const COLOURS: [RGBColor; 7] = [
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

/// Draws a latency and a bandwidth panel for each placement.
pub(super) fn draw(suite: &SuiteReport, file: &Path) -> Result<()> {
    let lines = suite.placements.len().max(1);
    let page = SVGBackend::new(file, (2 * PANEL.0, lines as u32 * PANEL.1)).into_drawing_area();
    page.fill(&WHITE)?;
    for (placement, areas) in suite.placements.iter().zip(page.split_evenly((lines, 2)).chunks(2)) {
        panel(&areas[0], suite, placement, Kind::Lat, "latency")?;
        panel(&areas[1], suite, placement, Kind::Bw, "bandwidth")?;
    }
    page.present().with_context(|| format!("cannot write {}", file.display()))
}

fn panel(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    suite: &SuiteReport,
    placement: &PlacementReport,
    kind: Kind,
    quantity: &str,
) -> Result<()> {
    let rows = || placement.rows.iter().filter(|r| r.row.kind == kind && r.row.size > 0);
    let curve = |name: &str| -> Vec<(f64, f64)> {
        let point = |r: &RowReport| Some((r.row.size as f64, r.figures.get(name)?.median));
        rows().filter_map(point).collect()
    };
    let curves: Vec<_> = suite.contestants.iter().map(|e| (e.name, curve(e.name))).collect();
    let points = || curves.iter().flat_map(|(_, curve)| curve);
    let (Some(sizes), Some(figures)) = (span(points().map(|p| p.0)), span(points().map(|p| p.1)))
    else {
        return Ok(());
    };

    let ticks = rows().map(|r| r.row.size as f64).collect();
    let mut chart = ChartBuilder::on(area)
        .caption(format!("{}, {}: {quantity}", suite.title, placement.name), (FONT, 20))
        .margin(14)
        .x_label_area_size(40)
        .y_label_area_size(54)
        .build_cartesian_2d(sizes.log_scale().with_key_points(ticks), figures.log_scale())?;
    chart
        .configure_mesh()
        .label_style((FONT, 15))
        .light_line_style(BLACK.mix(0.04))
        .bold_line_style(BLACK.mix(0.12))
        .x_desc("message size, bytes")
        .y_desc(kind.unit())
        .x_label_formatter(&|size| short(*size as usize))
        .y_label_formatter(&|figure| ((figure * 1e4).round() / 1e4).to_string())
        .draw()?;
    for ((name, curve), colour) in curves.into_iter().zip(COLOURS.iter().cycle()) {
        let style = colour.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(curve, style).point_size(2))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::LowerRight).background_style(WHITE.mix(0.8));
    Ok(legend.label_font((FONT, 15)).draw()?)
}

/// A range that holds all of `values`, with some air on a logarithmic axis.
fn span(values: impl Iterator<Item = f64> + Clone) -> Option<std::ops::Range<f64>> {
    Some(values.clone().reduce(f64::min)? / 1.5..values.reduce(f64::max)? * 1.5)
}
