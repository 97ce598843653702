//! The results: every run of every row, kept in a file that later runs of single rows are merged into.

mod chart;
mod line;
mod table;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) use self::line::{Figure, Line, Measure};
use crate::{Result, rows};

const FORMAT_VERSION: u32 = 2;

/// What one row measured.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Section {
    row: String,
    kafka_version: String,
    cores: usize,
    /// A quick run only shows that the benchmark works; its figures mean nothing.
    quick: bool,
    seconds_taken: u64,
    lines: Vec<Line>,
}

impl Section {
    pub(crate) fn new(kafka_version: String, quick: bool) -> Self {
        let cores = std::thread::available_parallelism().map_or(0, usize::from);
        Self { row: String::new(), kafka_version, cores, quick, seconds_taken: 0, lines: Vec::new() }
    }

    pub(crate) fn line(&mut self, measure: Measure<'_>, case: &str) -> &mut Line {
        self.place_of(Line::new(measure, case))
    }

    /// The line of the same measure and case, which is added if there is none. A measure's lines stay together.
    fn place_of(&mut self, line: Line) -> &mut Line {
        let is_same_measure =
            |other: &Line| (&other.measure, &other.columns) == (&line.measure, &line.columns);
        let found = self.lines.iter().position(|other| is_same_measure(other) && other.case == line.case);
        let next = self.lines.iter().rposition(is_same_measure).map_or(self.lines.len(), |last| last + 1);
        if found.is_none() {
            self.lines.insert(next, line);
        }
        &mut self.lines[found.unwrap_or(next)]
    }

    /// Takes the lines so far, as those of `row`.
    pub(crate) fn finish(&mut self, row: &str, taken: Duration) -> Self {
        let lines = std::mem::take(&mut self.lines);
        Self { row: row.to_owned(), seconds_taken: taken.as_secs(), lines, ..self.clone() }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Results {
    format_version: u32,
    sections: Vec<Section>,
}

impl Results {
    pub(crate) fn new() -> Self {
        Self { format_version: FORMAT_VERSION, sections: Vec::new() }
    }

    pub(crate) fn load(file: &Path) -> Result<Self> {
        let parse = || -> Result<Self> {
            let value: serde_json::Value = serde_json::from_slice(&std::fs::read(file)?)?;
            let version = &value["format_version"];
            if *version != FORMAT_VERSION {
                return Err(format!("its format is {version}, and not {FORMAT_VERSION}; move it away").into());
            }
            Ok(serde_json::from_value(value)?)
        };
        Ok(parse().map_err(|error| format!("cannot read the results in {}: {error}", file.display()))?)
    }

    pub(crate) fn save(&self, file: &Path) -> Result<()> {
        let unfinished = file.with_extension("part");
        crate::write(&unfinished, &serde_json::to_string_pretty(self)?)?;
        Ok(std::fs::rename(unfinished, file)?)
    }

    /// Replaces a row's results. If only some of its cases ran, it replaces the lines that got all their figures.
    pub(crate) fn merge(&mut self, mut section: Section, is_partial: bool) {
        if is_partial {
            section.lines.retain(Line::is_complete);
        }
        match self.sections.iter_mut().find(|old| old.row == section.row) {
            Some(old) if is_partial => {
                section.lines.iter().for_each(|line| old.place_of(line.clone()).clone_from(line));
            }
            Some(old) => *old = section,
            None => self.sections.push(section),
        }
        self.sections.sort_by_key(|section| rows::ALL.iter().position(|row| row.name == section.row));
    }

    fn lines(&self) -> impl Iterator<Item = &Line> {
        self.sections.iter().flat_map(|section| &section.lines)
    }

    pub(crate) fn summary(&self) -> String {
        if self.sections.iter().any(|section| section.quick) {
            return "This was a quick run, too short for its figures to mean anything.".to_owned();
        }
        let verdicts: Vec<_> = self.lines().filter_map(Line::is_met).collect();
        let met = verdicts.iter().filter(|is_met| **is_met).count();
        format!(
            "{met} of {} targets are met. Figures are medians, with the lowest and highest; c: the client set the pace.",
            verdicts.len()
        )
    }
}
