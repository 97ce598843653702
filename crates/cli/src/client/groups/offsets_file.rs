//! The CSV of `--export` and `--from-file`: `[group,]topic,partition,offset`, also as a spreadsheet saves it.

use std::collections::HashMap;

const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Row {
    pub(super) group: Option<String>,
    pub(super) topic: String,
    pub(super) partition: i32,
    pub(super) offset: i64,
}

impl Row {
    pub(super) fn to_csv(&self) -> String {
        let group = match &self.group {
            None => String::new(),
            Some(name) if name.contains(DELIMITERS) || name.contains(['"', ' ', '#']) => {
                format!("\"{}\",", name.replace('"', "\"\""))
            }
            Some(name) => format!("{name},"),
        };
        format!("{group}{},{},{}\n", self.topic, self.partition, self.offset)
    }
}

/// Which cell holds what.
#[derive(Clone, Copy, Debug)]
struct Layout {
    delimiter: char,
    /// How many columns at the left are empty.
    margin: usize,
    width: usize,
    group: Option<usize>,
    topic: usize,
    partition: usize,
    offset: usize,
}

impl Layout {
    fn from_header(delimiter: char, cells: &[String]) -> Option<Self> {
        let find = |names: &[&str]| {
            cells
                .iter()
                .position(|cell| names.contains(&cell.to_lowercase().replace(['_', ' '], "-").as_str()))
        };
        let group = find(&["group"]);
        let topic = find(&["topic"])?;
        let partition = find(&["partition"])?;
        let offset = find(&["new-offset"]).or(find(&["offset"]))?;
        Some(Self { delimiter, margin: 0, width: cells.len(), group, topic, partition, offset })
    }

    fn from_row(delimiter: char, cells: &[String]) -> Option<Self> {
        let width = cells.len();
        let margin = cells.iter().take_while(|cell| cell.is_empty()).count();
        let group = match width - margin {
            3 => None,
            4 => Some(margin),
            _ => return None,
        };
        Some(Self {
            delimiter,
            margin,
            width,
            group,
            topic: width - 3,
            partition: width - 2,
            offset: width - 1,
        })
    }

    /// The layout that `guess` finds in a line, with any delimiter.
    fn detect(line: &str, guess: fn(char, &[String]) -> Option<Self>) -> Option<Self> {
        DELIMITERS.into_iter().find_map(|delimiter| guess(delimiter, &cells(line, delimiter)?))
    }

    fn read(&self, line: &str) -> Result<Row, String> {
        let cells = cells(line, self.delimiter).ok_or("a quote is not closed")?;
        if cells.len() > self.width {
            return Err(format!("it has {} cells, but the first row has {}", cells.len(), self.width));
        }
        if let Some(stray) = cells.iter().take(self.margin).find(|cell| !cell.is_empty()) {
            return Err(format!("'{stray}' is in a column that the first row leaves empty"));
        }
        let cell = |index: usize, what| {
            cells.get(index).filter(|cell| !cell.is_empty()).ok_or_else(|| format!("the {what} is missing"))
        };
        let number = |index, what| {
            let text = cell(index, what)?;
            // Tools that hold numbers as floats write `5.0`. `5.000` may be thousands, and `5E+09` has lost digits.
            let number =
                text.strip_suffix(".0").unwrap_or(text).parse::<i64>().ok().filter(|number| *number >= 0);
            number.ok_or_else(|| {
                format!("the {what} '{text}' is not a whole number of 0 or more, in plain digits")
            })
        };
        Ok(Row {
            group: self.group.map(|index| cell(index, "group")).transpose()?.cloned(),
            topic: cell(self.topic, "topic")?.clone(),
            partition: number(self.partition, "partition")?
                .try_into()
                .or(Err("the partition is too large"))?,
            offset: number(self.offset, "offset")?,
        })
    }
}

pub(super) fn parse(text: &str) -> Result<Vec<Row>, String> {
    let is_blank =
        |line: &str| line.chars().all(|c| c.is_whitespace() || c == '"' || DELIMITERS.contains(&c));
    let lines: Vec<_> = text.lines().zip(1..).filter(|(line, _)| !is_blank(line)).collect();
    let (layout, lines) = find_table(&lines)?;

    let mut rows = Vec::new();
    let mut seen = HashMap::new();
    for &(line, number) in lines {
        let row = layout.read(line).map_err(|cause| format!("line {number}: {cause}"))?;
        match seen.insert((row.group.clone(), row.topic.clone(), row.partition), (row.offset, number)) {
            None => rows.push(row),
            Some((offset, _)) if offset == row.offset => {}
            Some((_, earlier)) => {
                return Err(format!(
                    "line {number}: line {earlier} gives {}-{} another offset",
                    row.topic, row.partition
                ));
            }
        }
    }
    if rows.is_empty() { Err("it holds no offsets".to_owned()) } else { Ok(rows) }
}

/// A line and its number.
type Line<'a> = (&'a str, usize);

/// The layout, and the lines that it applies to. Titles are skipped only above a header row: without one, a title could
/// as well be a damaged row.
fn find_table<'a, 'b>(lines: &'a [Line<'b>]) -> Result<(Layout, &'a [Line<'b>]), String> {
    // Excel's way to name the delimiter.
    let names_delimiter = lines.first().is_some_and(|(line, _)| line.len() == 5 && line.starts_with("sep="));
    let lines = &lines[usize::from(names_delimiter)..];
    let &(first, number) = lines.first().ok_or("it holds no offsets")?;
    let is_row =
        |line| Layout::detect(line, Layout::from_row).is_some_and(|layout| layout.read(line).is_ok());
    for (index, (line, _)) in lines.iter().enumerate().take_while(|(_, (line, _))| !is_row(line)) {
        if let Some(header) = Layout::detect(line, Layout::from_header) {
            return Ok((header, &lines[index + 1..]));
        }
    }
    let cause = match Layout::detect(first, Layout::from_row).map(|layout| (layout, layout.read(first))) {
        Some((layout, Ok(_))) => return Ok((layout, lines)),
        Some((_, Err(cause))) => cause,
        None => "expected topic,partition,offset or group,topic,partition,offset".to_owned(),
    };
    let start: String = first.trim().chars().take(40).collect();
    Err(format!(
        "line {number}: {cause}; if '{}' is a title, remove it, or put a header row such as topic,partition,offset \
         above the offsets",
        start.escape_debug()
    ))
}

/// A line's cells, without the empty ones at its end. `None` if a quote is not closed.
fn cells(line: &str, delimiter: char) -> Option<Vec<String>> {
    let mut in_quotes = false;
    let split = line.trim_end_matches(|c: char| c == delimiter || c.is_whitespace()).split(|c| {
        in_quotes ^= c == '"';
        c == delimiter && !in_quotes
    });
    let unquote = |cell: &str| match cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(inner) => inner.replace("\"\"", "\""),
        None => cell.to_owned(),
    };
    let mut cells: Vec<_> = split.map(str::trim).map(unquote).collect();
    while cells.pop_if(|cell| cell.is_empty()).is_some() {}
    (!in_quotes).then_some(cells)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(group: Option<&str>, partition: i32, offset: i64) -> Row {
        Row { group: group.map(str::to_owned), topic: "t".to_owned(), partition, offset }
    }

    #[test]
    fn saved_forms_give_the_same_rows() {
        for text in [
            "t,0,5\nt,1,7",
            "\n t , 0 , 5 \n,,\n\"t\",\"1\",\"7\",,\nt,1,7\n",
            "Offsets of billing,,\nas of Monday, 9:00, by ann\n\ntopic,partition,offset\nt,0,5\nt,1,7",
            ",t,0,5\n,t,1,7",
            ";;Title\n;;topic;partition;offset\n;;t;0;5\n;;t;1;7",
            "\tt\t0\t5\n\tt\t1\t7",
            "sep=;\nt;0.0;5.0\nt;1;7\n",
            "Offset\tTopic\tPartition\tNote\n5\tt\t0\tlate, again\n7\tt\t1\n",
        ] {
            assert_eq!(parse(text).unwrap(), [row(None, 0, 5), row(None, 1, 7)], "{text:?}");
        }
    }

    #[test]
    fn any_group_name_survives_an_export() {
        let rows = [row(Some(" a,\"b\";"), 0, 5), row(Some("plain"), 0, 6)];
        assert_eq!(parse(&rows.iter().map(Row::to_csv).collect::<String>()).unwrap(), rows);
    }

    #[test]
    fn errors_give_the_line() {
        for (text, start) in [
            ("t,0,5\n\nt,1,1.234", "line 3: the offset '1.234' is not"),
            ("t,0,5\nt,1,1,234", "line 2: it has 4 cells"),
            ("t,0,5\nt,1", "line 2: the offset is missing"),
            ("t,0,5\n,1,5", "line 2: the topic is missing"),
            ("t,0,5\nt,0,6", "line 2: line 1 gives t-0 another offset"),
            ("t,0,5\n\"t,1,6", "line 2: a quote is not closed"),
            (",t,0,5\ng,t,1,5", "line 2: 'g' is in a column that the first row leaves empty"),
            ("t,0,5\ntopic,partition,offset\nt,1,5", "line 2: the partition 'partition' is not"),
            ("t,5", "line 1: expected topic,partition,offset"),
            ("topic,partition,offset\n", "it holds no offsets"),
        ] {
            let message = parse(text).unwrap_err();
            assert!(message.starts_with(start), "{message}");
        }
    }

    #[test]
    fn a_title_with_no_header_under_it_is_named() {
        let message = parse("\nBilling offsets\nt,0,5").unwrap_err();
        assert!(
            message.starts_with("line 2: ") && message.contains("if 'Billing offsets' is a title"),
            "{message}"
        );
    }
}
