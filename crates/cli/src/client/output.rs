//! Writing data to stdout and all else to stderr, as tables or as JSON.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use super::failure::{Context, Failure, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Format {
    Text,
    Json,
}

impl Format {
    /// Prints one of two forms of the same result.
    pub(super) fn print(self, text: impl AsRef<[u8]>, json: impl Into<serde_json::Value>) -> Result<()> {
        match self {
            Self::Text => print(text),
            Self::Json => print(format!("{:#}\n", json.into())),
        }
    }
}

/// Writes to stdout, and flushes.
pub(crate) fn print(bytes: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    written(stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()))
}

/// What the outcome of a write to stdout means for the command.
pub(super) fn written(outcome: io::Result<()>) -> Result<()> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(Failure::OutputClosed),
        outcome => outcome.context("cannot write to standard output"),
    }
}

/// Writes one line to stderr. Unlike `eprintln!`, it does not panic if that is closed.
pub(crate) fn note(line: impl Display) {
    let _ = io::stderr().write_all((printable(&line.to_string()) + "\n").as_bytes());
}

/// Escapes whatever would steer a terminal, or turn the text around it.
pub(super) fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// A flag and its value, as a shell must be given them.
pub(super) fn flag(name: &str, value: &str) -> String {
    let separator = if value.starts_with('-') { '=' } else { ' ' };
    if !value.is_empty() && value.chars().all(|c| c.is_ascii_alphanumeric() || "._-:,/".contains(c)) {
        format!("--{name}{separator}{value}")
    } else {
        format!("--{name}{separator}'{}'", value.replace('\'', r"'\''"))
    }
}

pub(super) fn counted(count: impl Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

pub(super) fn joined(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// Kafka's tools show a value that is missing as `-`.
pub(super) fn or_dash(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).filter(|text| !text.is_empty()).unwrap_or_else(|| "-".to_owned())
}

/// Left-aligned columns, at least as wide as Kafka's tools make them.
#[derive(Debug)]
pub(super) struct Table {
    /// The titles, then the rows.
    lines: Vec<Vec<String>>,
    shown: Vec<bool>,
    narrow: bool,
}

impl Table {
    pub(super) fn new(titles: &[&str]) -> Self {
        Self {
            lines: vec![titles.iter().map(|title| (*title).to_owned()).collect()],
            shown: vec![true; titles.len()],
            narrow: false,
        }
    }

    /// For a table that Kafka's tools do not have: each column is as wide as it needs, with two spaces after it.
    pub(super) fn narrow(self) -> Self {
        Self { narrow: true, ..self }
    }

    /// Leaves these columns out unless `shown`. Rows still have a cell for each.
    pub(super) fn only_if(mut self, shown: bool, titles: &[&str]) -> Self {
        for (title, flag) in self.lines[0].iter().zip(&mut self.shown) {
            *flag &= shown || !titles.contains(&title.as_str());
        }
        self
    }

    pub(super) fn row(&mut self, cells: &[&dyn Display]) {
        assert_eq!(cells.len(), self.shown.len(), "a row has a cell for each column");
        self.lines.push(cells.iter().map(|cell| printable(&cell.to_string())).collect());
    }

    pub(super) fn render(&self) -> String {
        let width = |column: usize| {
            let least = if self.lines[0][column] == "PARTITION" { 10 } else { 15 };
            let widest = self.lines.iter().map(|line| line[column].chars().count()).fold(0, usize::max);
            if self.narrow { widest + 1 } else { widest.max(least) }
        };
        let columns: Vec<_> = (0..self.shown.len())
            .filter(|column| self.shown[*column])
            .map(|column| (column, width(column)))
            .collect();
        let mut text = String::new();
        for line in &self.lines {
            for &(column, width) in &columns {
                text.push_str(&line[column]);
                text.extend(std::iter::repeat_n(' ', width + 1 - line[column].chars().count()));
            }
            text.truncate(text.trim_end_matches(' ').len());
            text.push('\n');
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_grows_to_fit_and_hides_columns() {
        let mut table = Table::new(&["GROUP", "EPOCH", "PARTITION", "LAG"]).only_if(false, &["EPOCH"]);
        table.row(&[&"a-name-of-18-chars", &7, &0, &12]);
        assert_eq!(table.render(), "GROUP              PARTITION  LAG\na-name-of-18-chars 0          12\n");
    }

    #[test]
    fn a_table_never_holds_a_control_character() {
        let mut table = Table::new(&["CLIENT-ID"]);
        table.row(&[&"é\x1b[2J\n\u{9b}\u{202e}"]);
        assert_eq!(table.render(), "CLIENT-ID\né\\u{1b}[2J\\n\\u{9b}\\u{202e}\n");
    }
}
