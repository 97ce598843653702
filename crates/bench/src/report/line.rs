//! One line of a table: our runs, those that they are compared with, their ratio, and its target.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::subject::System;

/// A client that keeps this much of a core busy, and more than the server does, is what limits a run.
const BUSY_CORE: f64 = 0.85;
pub(super) const KAFKA: &str = "Kafka";

/// A bound on a line's ratio, or on its value if it is compared with nothing.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Target {
    AtLeast(f64),
    AtMost(f64),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Measure<'a> {
    pub(crate) name: &'a str,
    /// The headings of the two figures.
    pub(crate) columns: (&'static str, Option<&'static str>),
    pub(crate) target: Option<Target>,
}

impl<'a> Measure<'a> {
    /// Anabranch against Kafka, with no target.
    pub(crate) const fn new(name: &'a str) -> Self {
        Self { name, columns: ("Anabranch", Some(KAFKA)), target: None }
    }

    pub(crate) const fn between(self, ours: &'static str, theirs: &'static str) -> Self {
        Self { columns: (ours, Some(theirs)), ..self }
    }

    pub(crate) const fn alone(self) -> Self {
        Self { columns: (self.columns.0, None), ..self }
    }

    pub(crate) const fn at_least(self, bound: f64) -> Self {
        Self { target: Some(Target::AtLeast(bound)), ..self }
    }

    pub(crate) const fn at_most(self, bound: f64) -> Self {
        Self { target: Some(Target::AtMost(bound)), ..self }
    }
}

/// Every run's value for one side.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Figure {
    pub(crate) runs: Vec<f64>,
    /// In how many of them the client, not the server, set the pace.
    client_limited_runs: usize,
}

impl Figure {
    pub(crate) fn add(&mut self, value: f64) -> &mut Self {
        self.runs.push(value);
        self
    }

    /// Notes how many cores each side kept busy in the run that was added last.
    pub(crate) fn note_cores(&mut self, client: f64, server: f64) {
        self.client_limited_runs += usize::from(client >= BUSY_CORE && client > server);
    }

    /// It is 0 if there are no runs.
    pub(crate) fn median(&self) -> f64 {
        let mut sorted = self.runs.clone();
        sorted.sort_by(f64::total_cmp);
        sorted.get(sorted.len() / 2).map_or(0.0, |upper| upper.midpoint(sorted[(sorted.len() - 1) / 2]))
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Spread::of(self.median(), self.runs.iter().copied()) {
            Some(spread) if 2 * self.client_limited_runs > self.runs.len() => {
                write!(f, "{} c", spread.show(""))
            }
            Some(spread) => f.write_str(&spread.show("")),
            None => f.write_str("-"),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Spread {
    pub(super) median: f64,
    pub(super) lowest: f64,
    pub(super) highest: f64,
}

impl Spread {
    fn of(median: f64, runs: impl Iterator<Item = f64> + Clone) -> Option<Self> {
        Some(Self { median, lowest: runs.clone().reduce(f64::min)?, highest: runs.reduce(f64::max)? })
    }

    /// How many decimals are worth showing.
    pub(super) fn digits(self) -> usize {
        match self.median {
            100.0.. => 0,
            10.0.. => 1,
            0.02.. => 2,
            _ => 3,
        }
    }

    pub(super) fn show(self, unit: &str) -> String {
        let Self { median, lowest, highest } = self;
        let digits = self.digits();
        format!("{median:.digits$}{unit} ({lowest:.digits$}-{highest:.digits$})")
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Line {
    pub(super) measure: String,
    pub(super) case: String,
    pub(super) columns: (String, Option<String>),
    pub(super) target: Option<Target>,
    pub(crate) ours: Figure,
    pub(crate) theirs: Figure,
}

impl Line {
    pub(super) fn new(Measure { name, columns, target }: Measure<'_>, case: &str) -> Self {
        let columns = (columns.0.to_owned(), columns.1.map(str::to_owned));
        Self {
            measure: name.to_owned(),
            case: case.to_owned(),
            columns,
            target,
            ours: Default::default(),
            theirs: Default::default(),
        }
    }

    pub(crate) fn of(&mut self, system: System) -> &mut Figure {
        if system == System::Anabranch { &mut self.ours } else { &mut self.theirs }
    }

    pub(crate) fn add(&mut self, ours: f64, theirs: f64) {
        self.ours.add(ours);
        self.theirs.add(theirs);
    }

    pub(super) fn is_complete(&self) -> bool {
        !self.ours.runs.is_empty() && self.theirs.runs.is_empty() == self.columns.1.is_none()
    }

    /// Our median over theirs, with the lowest and highest ratio of the two sides' runs in one round.
    pub(super) fn ratio(&self) -> Option<Spread> {
        let theirs = Some(self.theirs.median()).filter(|median| *median > 0.0)?;
        let rounds = self.ours.runs.iter().zip(&self.theirs.runs).filter(|(_, theirs)| **theirs > 0.0);
        Spread::of(self.ours.median() / theirs, rounds.map(|(ours, theirs)| ours / theirs))
    }

    pub(super) fn is_met(&self) -> Option<bool> {
        let value = match self.columns.1 {
            Some(_) => self.ratio()?.median,
            None => self.is_complete().then(|| self.ours.median())?,
        };
        Some(match self.target? {
            Target::AtLeast(bound) => value >= bound,
            Target::AtMost(bound) => value <= bound,
        })
    }

    /// As in "2x or more".
    pub(super) fn aim(&self) -> Option<String> {
        let unit = if self.columns.1.is_some() { "x" } else { "" };
        Some(match self.target? {
            Target::AtLeast(bound) => format!("{bound}{unit} or more"),
            Target::AtMost(bound) => format!("{bound}{unit} or less"),
        })
    }
}
