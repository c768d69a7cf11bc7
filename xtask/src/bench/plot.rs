//! Figures over message size, as an SVG.

use std::path::Path;

use anyhow::{Context, Result};
use plotters::coord::Shift;
use plotters::prelude::*;

use super::report::{PlacementReport, SuiteReport};
use super::row::{Kind, short};
use super::sweep::Step;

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

/// A contestant's figure at each size.
type Curve = Vec<(usize, f64)>;

/// Draws two panels for each placement: latency and bandwidth, or a sweep's times and ratios.
pub(super) fn draw(suite: &SuiteReport, file: &Path) -> Result<()> {
    let lines = suite.placements.len().max(1);
    let page = SVGBackend::new(file, (2 * PANEL.0, lines as u32 * PANEL.1)).into_drawing_area();
    page.fill(&WHITE)?;
    for (placement, areas) in suite.placements.iter().zip(page.split_evenly((lines, 2)).chunks(2)) {
        let panel = |side: usize, quantity: &str, unit, curve: &dyn Fn(&str) -> Curve| {
            let title = format!("{}, {}: {quantity}", suite.title, placement.name);
            let curves = suite.contestants.iter().map(|it| (it.name, curve(it.name)));
            panel(&areas[side], &title, unit, curves.collect())
        };
        if placement.sweep.is_empty() {
            panel(0, "latency", Kind::Lat.unit(), &|name| figures(placement, Kind::Lat, name))?;
            panel(1, "bandwidth", Kind::Bw.unit(), &|name| figures(placement, Kind::Bw, name))?;
            continue;
        }
        let curve = |figure: &dyn Fn(&Step) -> Option<f64>| {
            placement.sweep.iter().filter_map(|step| Some((step.size, figure(step)?))).collect()
        };
        panel(0, "lat and touch", "geometric mean, µs", &|name| {
            curve(&|step| step.times.get(name).copied())
        })?;
        panel(1, "against the best peer", "time over the best peer's", &|name| {
            curve(&|step| Some(step.times.get(name)? / step.times.get(step.best_peer?)?))
        })?;
    }
    page.present().with_context(|| format!("cannot write {}", file.display()))
}

fn figures(placement: &PlacementReport, kind: Kind, contestant: &str) -> Curve {
    let rows = placement.rows.iter().filter(|r| r.row.kind == kind && r.row.size > 0);
    rows.filter_map(|r| Some((r.row.size, r.figures.get(contestant)?.median))).collect()
}

fn panel(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    title: &str,
    unit: &str,
    curves: Vec<(&str, Curve)>,
) -> Result<()> {
    let points = || curves.iter().flat_map(|(_, curve)| curve).map(real);
    let (Some(sizes), Some(figures)) = (span(points().map(|p| p.0)), span(points().map(|p| p.1)))
    else {
        return Ok(());
    };

    let ticks = (0..=30).step_by(3).map(|power| f64::from(1 << power));
    let ticks = ticks.filter(|tick| sizes.contains(tick)).collect();
    let mut chart = ChartBuilder::on(area)
        .caption(title, (FONT, 20))
        .margin(14)
        .x_label_area_size(40)
        .y_label_area_size(70)
        .build_cartesian_2d(sizes.log_scale().with_key_points(ticks), figures.log_scale())?;
    chart
        .configure_mesh()
        .label_style((FONT, 15))
        .light_line_style(BLACK.mix(0.04))
        .bold_line_style(BLACK.mix(0.12))
        .x_desc("message size, bytes")
        .y_desc(unit)
        .x_label_formatter(&|size| short(*size as usize))
        .y_label_formatter(&|figure| ((figure * 1e4).round() / 1e4).to_string())
        .draw()?;
    for ((name, curve), colour) in curves.into_iter().zip(COLOURS.iter().cycle()) {
        let style = colour.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(curve.iter().map(real), style).point_size(2))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).background_style(WHITE.mix(0.8));
    Ok(legend.label_font((FONT, 15)).draw()?)
}

fn real(&(size, figure): &(usize, f64)) -> (f64, f64) {
    (size as f64, figure)
}

/// A range that holds all of `values`, with a margin on a logarithmic axis.
fn span(values: impl Iterator<Item = f64> + Clone) -> Option<std::ops::Range<f64>> {
    Some(values.clone().reduce(f64::min)? / 1.5..values.reduce(f64::max)? * 1.5)
}
