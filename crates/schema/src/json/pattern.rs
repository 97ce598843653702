//! ECMA 262 regular expressions, matched in linear time.

use std::collections::HashMap;
use std::sync::Arc;

use regex_automata::meta::Regex;
use regex_syntax::hir::{Hir, HirKind};

use crate::tree::shorten;

const MAX_PATTERN_BYTES: usize = 4096;
/// Of a schema with its references. A lookahead counts as one more.
const MAX_PATTERNS: usize = 1000;
/// Of all of them, compiled. `.{1000}` alone takes a good part of a megabyte.
const MAX_COMPILED_BYTES: usize = 32 << 20;
/// What one may keep of its lazy DFA, on each thread.
const CACHE_BYTES: usize = 128 << 10;
/// At worst a match tries every position of the pattern at every byte. This lets a pattern of 5,000 have a value to itself.
const POSITIONS_PER_STEP: usize = 5;

#[derive(Debug)]
pub(super) struct Pattern {
    pub(super) source: String,
    /// Each must match, or must not. There are none if the pattern needs backtracking.
    parts: Option<Vec<Part>>,
}

#[derive(Debug)]
struct Part {
    regex: Regex,
    must_match: bool,
    positions: usize,
}

/// How many characters a pattern has, with its counted repetitions written out.
fn positions(pattern: &Hir) -> usize {
    match pattern.kind() {
        HirKind::Literal(literal) => literal.0.len(),
        HirKind::Repetition(repeated) => {
            positions(&repeated.sub).saturating_mul(repeated.max.unwrap_or(repeated.min).max(1) as usize)
        }
        kind => kind.subs().iter().map(positions).fold(0, usize::saturating_add).max(1),
    }
}

impl Pattern {
    /// Gives nothing if the pattern needs backtracking.
    pub(super) fn matches(&self, text: &str) -> Option<bool> {
        Some(self.parts.as_ref()?.iter().all(|part| part.regex.is_match(text) == part.must_match))
    }

    /// The steps that a match is charged.
    pub(super) fn cost(&self, text: &str) -> usize {
        let weights = self.parts.iter().flatten().map(|part| 1 + part.positions / POSITIONS_PER_STEP);
        weights.fold(0, usize::saturating_add).max(1).saturating_mul(1 + text.len() / 4)
    }

    /// Whether the two are known never to match the same string, as with `^a_` and `^b_`.
    pub(super) fn excludes(&self, other: &Self) -> bool {
        self.prefix().bytes().zip(other.prefix().bytes()).any(|(ours, theirs)| ours != theirs)
    }

    /// What every match starts with, as far as that is plain to see.
    fn prefix(&self) -> &str {
        let Some(rest) = self.source.strip_prefix('^').filter(|rest| !rest.contains('|')) else {
            return "";
        };
        let literal =
            rest.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || b"_-:/@".contains(byte)).count();
        let last_is_optional = rest[literal..].starts_with(['?', '*', '{', '+']);
        &rest[..literal.saturating_sub(last_is_optional.into())]
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}

/// Compiles the patterns of one schema, each once.
#[derive(Default)]
pub(super) struct Patterns {
    by_source: HashMap<String, Arc<Pattern>>,
    count: usize,
    compiled_bytes: usize,
}

impl Patterns {
    pub(super) fn compile(&mut self, source: &str) -> Result<Arc<Pattern>, String> {
        if let Some(known) = self.by_source.get(source) {
            return Ok(Arc::clone(known));
        }
        let parts =
            self.parts(source).map_err(|error| format!("the pattern `{}` {error}", shorten(source)))?;
        let pattern = Arc::new(Pattern { source: source.to_owned(), parts });
        self.by_source.insert(source.to_owned(), Arc::clone(&pattern));
        Ok(pattern)
    }

    fn parts(&mut self, source: &str) -> Result<Option<Vec<Part>>, String> {
        if source.len() > MAX_PATTERN_BYTES {
            return Err(format!("has more than {MAX_PATTERN_BYTES} bytes"));
        }
        let mut parts = Vec::new();
        for (part, wanted) in split_lookaheads(source).unwrap_or_else(|| vec![(source.to_owned(), true)]) {
            self.count += 1;
            if self.count > MAX_PATTERNS {
                return Err(format!("is over the limit of {MAX_PATTERNS} patterns"));
            }
            let invalid = || "is not a regular expression".to_owned();
            let too_large =
                || format!("takes the schema's patterns over {MAX_COMPILED_BYTES} bytes when compiled");
            let translated = jsonschema_regex::to_standard_regex(&part).map_err(|()| invalid())?;
            let config = Regex::config()
                .nfa_size_limit(Some(MAX_COMPILED_BYTES / 2))
                .hybrid_cache_capacity(CACHE_BYTES);
            let regex = match Regex::builder().configure(config).build(&translated) {
                Ok(regex) => regex,
                Err(error) if error.size_limit().is_some() => return Err(too_large()),
                Err(_) if backtracks(&part) => return Ok(None),
                Err(_) => return Err(invalid()),
            };
            self.compiled_bytes += regex.memory_usage();
            if self.compiled_bytes > MAX_COMPILED_BYTES {
                return Err(too_large());
            }
            let positions = positions(&regex_syntax::parse(&translated).map_err(|_| invalid())?);
            parts.push(Part { regex, must_match: wanted, positions });
        }
        Ok(Some(parts))
    }
}

/// Whether it has a lookaround or a backreference.
fn backtracks(source: &str) -> bool {
    ["(?=", "(?!", "(?<=", "(?<!", r"\k<"].iter().any(|syntax| source.contains(syntax))
        || source.as_bytes().windows(2).any(|pair| matches!(pair, [b'\\', b'1'..=b'9']))
}

/// `^(?=a)(?!b)c` matches where `^a` and `^c` do and `^b` does not. Most lookaheads in schemas have this form.
fn split_lookaheads(source: &str) -> Option<Vec<(String, bool)>> {
    let mut rest = source.strip_prefix('^')?;
    let mut parts = Vec::new();
    while rest.starts_with("(?=") || rest.starts_with("(?!") {
        let end = 3 + find_outside_groups(&rest[3..], b')')?;
        parts.push((format!("^(?:{})", &rest[3..end]), rest.starts_with("(?=")));
        rest = &rest[end + 1..];
    }
    if rest.starts_with(['?', '*', '+', '{']) || find_outside_groups(rest, b'|').is_some() {
        return None;
    }
    parts.push((format!("^{rest}"), true));
    Some(parts)
}

fn find_outside_groups(source: &str, wanted: u8) -> Option<usize> {
    let mut depth = 0;
    let mut in_class = false;
    let mut bytes = source.bytes().enumerate();
    while let Some((index, byte)) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'[' | b']' => in_class = byte == b'[',
            _ if in_class => {}
            _ if byte == wanted && depth == 0 => return Some(index),
            b'(' => depth += 1,
            b')' => depth -= 1,
            _ => {}
        }
    }
    None
}
