//! The results as Markdown tables.

use super::line::KAFKA;
use super::{Line, Results, Section};
use crate::Result;

const END_MARK: &str = "<!-- end -->";

impl Section {
    /// One table for each pair of things that it compares.
    fn tables(&self) -> String {
        let mut groups: Vec<Vec<&Line>> = Vec::new();
        for line in &self.lines {
            match groups.iter_mut().find(|group| group[0].columns == line.columns) {
                Some(group) => group.push(line),
                None => groups.push(vec![line]),
            }
        }
        groups.iter().map(|lines| self.table(lines)).collect::<Vec<_>>().join("\n")
    }

    fn table(&self, lines: &[&Line]) -> String {
        let (ours, theirs) = lines[0].columns.clone();
        let theirs =
            theirs.map(|name| if name == KAFKA { format!("{name} {}", self.kafka_version) } else { name });
        let headings = ["Measure", "Case", &ours, theirs.as_deref().unwrap_or_default(), "Ratio", "Target"];
        let mut rows = vec![headings.map(str::to_owned)];
        rows.extend(lines.iter().map(|line| self.cells(line)));
        let is_used = |column: &usize| rows[1..].iter().any(|row| !row[*column].is_empty());
        let columns: Vec<_> = (0..headings.len()).filter(is_used).collect();
        let widths: [usize; 6] =
            std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
        rows.insert(1, widths.map(|width| "-".repeat(width)));
        let show = |row: &[String; 6]| {
            let cells: String =
                columns.iter().map(|&column| format!("| {:1$} ", row[column], widths[column])).collect();
            cells + "|\n"
        };
        rows.iter().map(show).collect()
    }

    fn cells(&self, line: &Line) -> [String; 6] {
        let verdict = match line.is_met().filter(|_| !self.quick) {
            Some(true) => ": met",
            Some(false) => ": **missed**",
            None => "",
        };
        [
            line.measure.clone(),
            line.case.clone(),
            line.ours.to_string(),
            if line.columns.1.is_some() { line.theirs.to_string() } else { String::new() },
            line.ratio().map(|ratio| ratio.show("x")).unwrap_or_default(),
            line.aim().map(|aim| aim + verdict).unwrap_or_default(),
        ]
    }

    pub(crate) fn titled(&self) -> String {
        format!("## {}: {} s on {} cores\n\n{}", self.row, self.seconds_taken, self.cores, self.tables())
    }
}

impl Results {
    pub(crate) fn tables(&self) -> String {
        self.sections.iter().map(Section::titled).collect::<Vec<_>>().join("\n")
    }

    /// A Markdown page, with each measured row's tables between its `<!-- ROW -->` and the next `<!-- end -->`.
    pub(crate) fn fill(&self, page: &str) -> Result<String> {
        self.sections.iter().try_fold(page.to_owned(), |page, section| {
            let mark = format!("<!-- {} -->\n", section.row);
            let missing = || format!("the page has no {} with {END_MARK} after it", mark.trim_end());
            let (before, rest) = page.split_once(&mark).ok_or_else(missing)?;
            let (_, after) =
                rest.split_once(END_MARK).filter(|(old, _)| !old.contains("<!--")).ok_or_else(missing)?;
            Ok(format!("{before}{mark}\n{}\n{END_MARK}{after}", section.tables()))
        })
    }
}
