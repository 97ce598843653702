//! What changed between two texts, line by line.

use std::time::Duration;

use similar::{ChangeTag, TextDiff};

/// After this the rest is given as removed and added whole, which is true although longer than it need be.
const TIME_LIMIT: Duration = Duration::from_millis(500);
const CONTEXT_LINES: usize = 4;
const MAX_LINES: usize = 5000;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Line {
    Same(String),
    Removed(String),
    Added(String),
    /// Stands for lines that are the same, and far from any change.
    Gap,
}

#[derive(Debug)]
pub(super) struct Diff {
    /// Empty if the texts are the same.
    pub(super) lines: Vec<Line>,
    pub(super) is_cut: bool,
}

impl Diff {
    pub(super) fn new(old: &str, new: &str) -> Self {
        let diff = &TextDiff::configure().timeout(TIME_LIMIT).diff_lines(old, new);
        let groups = diff.grouped_ops(CONTEXT_LINES);
        let lines = groups.iter().flat_map(|group| {
            let changes = group.iter().flat_map(|operation| diff.iter_changes(operation));
            std::iter::once(Line::Gap).chain(changes.map(|change| {
                let text = change.value().trim_end_matches(['\r', '\n']).to_owned();
                match change.tag() {
                    ChangeTag::Equal => Line::Same(text),
                    ChangeTag::Delete => Line::Removed(text),
                    ChangeTag::Insert => Line::Added(text),
                }
            }))
        });
        let mut lines = lines.skip(1);
        Self { lines: lines.by_ref().take(MAX_LINES).collect(), is_cut: lines.next().is_some() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbered(count: usize, prefix: &str) -> String {
        (0..count).map(|number| format!("{prefix}{number}\n")).collect()
    }

    #[test]
    fn only_changes_and_the_lines_around_them_are_kept() {
        let old = numbered(100, "");
        assert!(Diff::new(&old, &old).lines.is_empty());
        let Diff { lines, is_cut } = Diff::new(&old, &(old.replacen("0\n", "", 1) + "end\n"));
        assert_eq!((lines.len(), is_cut), (11, false));
        assert_eq!(
            [&lines[0], &lines[5], &lines[10]],
            [&Line::Removed("0".into()), &Line::Gap, &Line::Added("end".into())]
        );
    }

    #[test]
    fn a_huge_change_is_cut() {
        let diff = Diff::new(&numbered(50_000, "a"), &numbered(50_000, "b"));
        assert!(diff.is_cut && diff.lines.len() == MAX_LINES);
    }
}
