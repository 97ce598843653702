//! The results: medians with their spread, as a table and as JSON.

use std::fmt;

use serde::Serialize;

use crate::subject::System;

/// A client that keeps this much of a core busy, and more than the server does, is what limits a run.
const BUSY_CORE: f64 = 0.85;

/// Every run's value for one system.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Figure {
    median: f64,
    min: f64,
    max: f64,
    runs: Vec<f64>,
    /// In most runs the client, not the server, set the pace.
    client_limited: bool,
    #[serde(skip)]
    client_limited_runs: usize,
}

impl Figure {
    pub(crate) fn add(&mut self, value: f64) {
        self.runs.push(value);
        let mut sorted = self.runs.clone();
        sorted.sort_by(f64::total_cmp);
        let count = sorted.len();
        self.median = sorted[(count - 1) / 2].midpoint(sorted[count / 2]);
        (self.min, self.max) = (sorted[0], sorted[count - 1]);
    }

    /// Notes how many cores each side kept busy in the run that was added last.
    pub(crate) fn note_cores(&mut self, client: f64, server: f64) {
        self.client_limited_runs += usize::from(client >= BUSY_CORE && client > server);
        self.client_limited = 2 * self.client_limited_runs > self.runs.len();
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.runs.is_empty() {
            return f.write_str("-");
        }
        let digits = if self.median < 10.0 { 2 } else { 0 };
        let mark = if self.client_limited { " c" } else { "" };
        write!(f, "{:.digits$} ({:.digits$}-{:.digits$}){mark}", self.median, self.min, self.max)
    }
}

#[derive(Clone, Debug, Serialize)]
struct Row {
    measure: &'static str,
    case: String,
    anabranch: Figure,
    kafka: Figure,
    /// Anabranch's median over Kafka's.
    ratio: Option<f64>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Report {
    format_version: u32,
    kafka_version: String,
    cores: usize,
    /// A quick run only shows that the benchmark works; its figures mean nothing.
    quick: bool,
    rows: Vec<Row>,
}

impl Report {
    pub(crate) fn new(kafka_version: String, quick: bool) -> Self {
        let cores = std::thread::available_parallelism().map_or(0, usize::from);
        Self { format_version: 1, kafka_version, cores, quick, rows: Vec::new() }
    }

    pub(crate) fn figure(&mut self, measure: &'static str, case: &str, system: System) -> &mut Figure {
        let index =
            self.rows.iter().position(|row| row.measure == measure && row.case == case).unwrap_or_else(
                || {
                    // A measure's rows stay together.
                    let index = self
                        .rows
                        .iter()
                        .rposition(|row| row.measure == measure)
                        .map_or(self.rows.len(), |last| last + 1);
                    let (anabranch, kafka) = Default::default();
                    self.rows
                        .insert(index, Row { measure, case: case.to_owned(), anabranch, kafka, ratio: None });
                    index
                },
            );
        let row = &mut self.rows[index];
        if system == System::Anabranch { &mut row.anabranch } else { &mut row.kafka }
    }

    pub(crate) fn finish(&mut self) {
        for row in &mut self.rows {
            let both = !row.anabranch.runs.is_empty() && row.kafka.median > 0.0;
            row.ratio = both.then(|| row.anabranch.median / row.kafka.median);
        }
    }
}

/// A Markdown table.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kafka = format!("Kafka {}", self.kafka_version);
        let mut lines = vec![["Measure", "Case", "Anabranch", &kafka, "Ratio"].map(str::to_owned)];
        for Row { measure, case, anabranch, kafka, ratio } in &self.rows {
            let ratio = ratio.map_or_else(|| "-".to_owned(), |ratio| format!("{ratio:.2}x"));
            lines.push([
                (*measure).to_owned(),
                case.clone(),
                anabranch.to_string(),
                kafka.to_string(),
                ratio,
            ]);
        }
        let widths: [usize; 5] =
            std::array::from_fn(|column| lines.iter().map(|line| line[column].len()).max().unwrap_or(0));
        lines.insert(1, widths.map(|width| "-".repeat(width)));
        for line in lines {
            line.iter().zip(widths).try_for_each(|(cell, width)| write!(f, "| {cell:width$} "))?;
            writeln!(f, "|")?;
        }
        writeln!(f, "\nMedian (lowest-highest) on {} cores. c: the client set the pace.", self.cores)?;
        if self.quick {
            writeln!(f, "This was a quick run, too short for its figures to mean anything.")
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_gives_medians_their_spread_and_their_ratio() {
        let mut report = Report::new("4".into(), false);
        for (system, value, client_cores) in [
            (System::Anabranch, 90.0, 0.2),
            (System::Anabranch, 30.0, 1.0),
            (System::Anabranch, 60.0, 0.2),
            (System::Kafka, 20.0, 1.0),
        ] {
            let figure = report.figure("Speed", "small", system);
            figure.add(value);
            figure.note_cores(client_cores, 0.5);
        }
        report.finish();
        assert!(
            report.to_string().contains("| Speed   | small | 60 (30-90) | 20 (20-20) c | 3.00x |"),
            "{report}"
        );
    }
}
