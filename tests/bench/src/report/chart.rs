//! A chart against cluster size for each row that was measured at several sizes.

use anyhow::Result;
use clap::ValueEnum;
use plotters::prelude::*;

use super::series::figure;
use super::{Series, Sheet, distinct};
use crate::contender::Contender;
use crate::sections::Section;

/// In the order of [`Contender`]. They can be told apart with any common colour blindness.
const COLOURS: [RGBColor; 7] = [
    RGBColor(120, 120, 120),
    RGBColor(213, 94, 0),
    RGBColor(230, 159, 0),
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(86, 180, 233),
    RGBColor(204, 121, 167),
];
const FONT: &str = "sans-serif";

pub struct Chart<'a> {
    section: Section,
    /// At least two, and each has a median above zero.
    points: Vec<&'a Series>,
    /// Named under the key, or a line that stops short would say nothing.
    failures: Vec<&'a Series>,
}

impl Sheet {
    pub(super) fn charts(&self) -> Vec<Chart<'_>> {
        let chart = |what: &String| {
            let has_figure = |series: &&Series| series.median().is_some_and(|median| median > 0.0);
            let series = self.series.iter().filter(|series| series.what == *what);
            let points: Vec<_> = series.clone().filter(has_figure).collect();
            let failures = series.filter(|series| series.failure.is_some()).collect();
            let sizes = distinct(points.iter().map(|point| point.services));
            let section = self.section;
            (sizes.len() > 1).then_some(Chart {
                section,
                points,
                failures,
            })
        };
        let rows = distinct(self.series.iter().map(|series| &series.what));
        rows.into_iter().filter_map(chart).collect()
    }
}

impl Chart<'_> {
    pub fn title(&self) -> &str {
        &self.points[0].what
    }

    pub fn file_name(&self) -> String {
        let name = format!("{:?} {}", self.section, self.title()).to_lowercase();
        let words = name.split(|letter: char| !letter.is_alphanumeric());
        words
            .filter(|word| !word.is_empty())
            .collect::<Vec<_>>()
            .join("-")
            + ".svg"
    }

    /// Medians with their quartiles, on logarithmic axes.
    pub fn svg(&self) -> Result<String> {
        let span = |value: fn(&Series) -> f64, margin: f64| {
            let values = self.points.iter().map(|point| value(point));
            values.clone().fold(f64::MAX, f64::min) / margin..values.fold(0.0, f64::max) * margin
        };
        let sizes = span(|point| point.services.into(), 1.3);
        let values = span(|point| at(point, 0.5), 3.2);

        let mut svg = String::new();
        {
            let page = SVGBackend::with_string(&mut svg, (780, 340)).into_drawing_area();
            page.fill(&WHITE)?;
            let (plot, key) = page.split_horizontally(570);
            let mut chart = ChartBuilder::on(&plot)
                .caption(self.title(), (FONT, 19))
                .margin(12)
                .x_label_area_size(42)
                .y_label_area_size(66)
                .build_cartesian_2d(sizes.log_scale(), values.log_scale())?;
            chart
                .configure_mesh()
                .light_line_style(TRANSPARENT)
                .bold_line_style(BLACK.mix(0.1))
                .label_style((FONT, 15))
                .x_desc("Services")
                .y_desc(&self.points[0].unit)
                .x_label_formatter(&|&size| tick(size))
                .y_label_formatter(&|&value| tick(value))
                .draw()?;
            for (line, who) in (0..).zip(distinct(self.points.iter().map(|point| &point.who))) {
                let pen = colour(who).stroke_width(2);
                let points = self.points.iter().filter(|point| point.who == *who);
                let place = |point: &Series, share| (f64::from(point.services), at(point, share));
                chart.draw_series(
                    LineSeries::new(points.clone().map(|point| place(point, 0.5)), pen.filled())
                        .point_size(3),
                )?;
                chart.draw_series(points.map(|point| {
                    PathElement::new([place(point, 0.25), place(point, 0.75)], pen)
                }))?;
                let height = 60 + 22 * line;
                key.draw(&PathElement::new([(0, height + 5), (18, height + 5)], pen))?;
                key.draw(&Text::new(who.as_str(), (24, height), (FONT, 15)))?;
            }
            for (line, series) in (0..).zip(&self.failures) {
                let timed_out = series
                    .failure
                    .as_ref()
                    .is_some_and(|failure| failure.timed_out);
                let fate = if timed_out { "timed out" } else { "failed" };
                let note = format!("{fate} at {}", figure(series.services.into()));
                let height = 200 + 36 * line;
                key.draw(&Text::new(series.who.as_str(), (0, height), (FONT, 14)))?;
                key.draw(&Text::new(note, (0, height + 15), (FONT, 14)))?;
            }
            page.present()?;
        }
        Ok(svg)
    }
}

fn at(point: &Series, share: f64) -> f64 {
    point.percentile(share).unwrap_or_default()
}

/// Only 1, 2 and 5 of each decade have room for a label.
fn tick(value: f64) -> String {
    match figure(value) {
        text if !text
            .trim_start_matches(['0', '.'])
            .starts_with(['1', '2', '5']) =>
        {
            String::new()
        }
        text if text.contains('.') => text.trim_end_matches('0').trim_end_matches('.').to_owned(),
        text => text,
    }
}

fn colour(who: &str) -> RGBColor {
    let mut contenders = Contender::value_variants().iter().zip(COLOURS);
    contenders
        .find(|(contender, _)| contender.label() == who)
        .map_or(BLACK, |(_, colour)| colour)
}
