//! Choosing topics by a regular expression.

use anabranch_cluster::pattern;

use super::failure::{Context, Result};

/// Matches whole names. As in Kafka's tools, commas part alternatives.
#[derive(Debug)]
pub(super) struct Pattern {
    expression: String,
    whole: pattern::Pattern,
}

impl Pattern {
    pub(super) fn new(text: &str) -> Result<Self> {
        let expression = Self::alternatives(&text.trim_matches([' ', '"', '\'']).replace(' ', ""));
        let whole = pattern::Pattern::for_topics(&expression);
        Ok(Self {
            whole: whole.context(format_args!("'{text}' is not a valid regular expression"))?,
            expression,
        })
    }

    /// The same expression, with a bar for each comma that parts alternatives.
    pub(super) fn alternatives(text: &str) -> String {
        let mut expression = String::new();
        let mut in_braces = false;
        for c in text.replace(", ", ",").chars() {
            in_braces = c == '{' || (in_braces && c != '}');
            expression.push(if c == ',' && !in_braces { '|' } else { c });
        }
        expression
    }

    pub(super) fn expression(&self) -> &str {
        &self.expression
    }

    pub(super) fn matches(&self, name: &str) -> bool {
        self.whole.matches(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::failure::message_of;

    #[test]
    fn a_pattern_matches_whole_names_and_lists() {
        let pattern = Pattern::new("orders, log-.*,x{1,2}").unwrap();
        assert!(["orders", "log-eu", "xx"].iter().all(|name| pattern.matches(name)));
        assert!(!["orders2", "backlog-eu", "xxx"].iter().any(|name| pattern.matches(name)));
    }

    #[test]
    fn a_broken_pattern_is_named() {
        assert!(message_of(Pattern::new("a)|(b")).starts_with("'a)|(b' is not a valid regular expression"));
    }
}
