//! Patterns in RE2's syntax, which Kafka takes (KIP-848, KIP-1152). They are translated for `regex_lite`, which gives
//! other meanings to some of the same characters.

use std::fmt::Write;

use anabranch_api::{Error, ErrorCode, Result};
use regex_lite::{Regex, RegexBuilder};

const MAX_COMPILED_BYTES: usize = 256 << 10;

/// What a topic's name can hold of each Unicode class. No other class has any of its characters.
#[rustfmt::skip]
const UNICODE_CLASSES: &[(&str, &str)] = &[
    ("Any", r"A-Za-z0-9._\-"), ("L", "A-Za-z"), ("Latin", "A-Za-z"), ("Lu", "A-Z"), ("Ll", "a-z"), ("N", "0-9"),
    ("Nd", "0-9"), ("P", r"._\-"), ("Po", "."), ("Pc", "_"), ("Pd", r"\-"), ("Common", r"0-9._\-"),
];

/// It matches whole names.
#[derive(Clone, Debug)]
pub struct Pattern(Regex);

impl Pattern {
    pub fn for_topics(pattern: &str) -> Result<Self> {
        Self::compile(pattern, true)
    }

    /// For names that may hold any character. Unicode classes are refused.
    pub fn for_ids(pattern: &str) -> Result<Self> {
        Self::compile(pattern, false)
    }

    fn compile(pattern: &str, is_for_topics: bool) -> Result<Self> {
        let invalid = |cause: &dyn std::fmt::Display| {
            Error::new(ErrorCode::InvalidPattern, format!("cannot use the pattern {pattern:?}: {cause}"))
        };
        let translator = Translator { rest: pattern, out: String::new(), is_for_topics };
        let translated = translator.translate().map_err(|cause| invalid(&cause))?;
        let build = |text: &str| {
            RegexBuilder::new(text).size_limit(MAX_COMPILED_BYTES).build().map_err(|error| invalid(&error))
        };
        // On its own first, or a pattern such as `a)|(b` would escape the anchors.
        build(&translated)?;
        build(&format!("^(?:{translated})$")).map(Self)
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.is_match(name)
    }
}

struct Translator<'a> {
    rest: &'a str,
    out: String,
    is_for_topics: bool,
}

/// What an escape, or an item between brackets, stands for.
enum Atom {
    Literal(char),
    /// Characters, as they are written between brackets.
    Set(String),
}

type Translated<T = ()> = Result<T, &'static str>;

impl<'a> Translator<'a> {
    fn translate(mut self) -> Translated<String> {
        while !self.rest.is_empty() {
            if self.take(r"\Q") {
                let (quoted, rest) = self.rest.split_once(r"\E").unwrap_or((self.rest, ""));
                quoted.chars().for_each(|c| self.push_literal(c));
                self.rest = rest;
            } else if let Some(assertion) =
                [r"\A", r"\z", r"\b", r"\B"].into_iter().find(|one| self.take(one))
            {
                // In a group, so that a brace after it is not read as part of it.
                let _ = write!(self.out, "(?:{assertion})");
            } else if let Some(repetition) = self.take_repetition() {
                self.out.push_str(repetition);
            } else {
                match self.next()? {
                    '\\' => match self.escape()? {
                        Atom::Literal(c) => self.push_literal(c),
                        Atom::Set(set) => _ = write!(self.out, "[{set}]"),
                    },
                    '[' => self.class()?,
                    c @ ('{' | '}' | ']') => self.push_literal(c),
                    c => self.out.push(c),
                }
            }
        }
        Ok(self.out)
    }

    fn next(&mut self) -> Translated<char> {
        let c = self.rest.chars().next().ok_or("it ends inside an escape or between brackets")?;
        self.rest = &self.rest[c.len_utf8()..];
        Ok(c)
    }

    fn take(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    fn take_until(&mut self, end: &str) -> Option<&'a str> {
        let (taken, rest) = self.rest.split_once(end)?;
        self.rest = rest;
        Some(taken)
    }

    /// `{2}`, `{2,}` or `{2,5}`. Any other brace is a literal one.
    fn take_repetition(&mut self) -> Option<&'a str> {
        fn after_digits(text: &str) -> &str {
            text.trim_start_matches(|c: char| c.is_ascii_digit())
        }
        let counts =
            self.rest.strip_prefix('{').filter(|counts| counts.starts_with(|c: char| c.is_ascii_digit()))?;
        let after_min = after_digits(counts);
        let rest = after_min.strip_prefix(',').map_or(after_min, after_digits).strip_prefix('}')?;
        let repetition = &self.rest[..self.rest.len() - rest.len()];
        self.rest = rest;
        Some(repetition)
    }

    fn push_literal(&mut self, c: char) {
        let _ = write!(self.out, r"\x{{{:x}}}", u32::from(c));
    }

    /// What follows a `[`. A `]` at the start, a `[`, and a `-` that makes no range are literal.
    fn class(&mut self) -> Translated {
        let opening = if self.take("^") { "[^" } else { "[" };
        self.out.push_str(opening);
        loop {
            match self.class_item()? {
                Atom::Set(set) => self.out.push_str(&set),
                Atom::Literal(first) => {
                    self.push_literal(first);
                    if !self.rest.starts_with("-]") && self.take("-") {
                        let Atom::Literal(last) = self.class_item()? else {
                            return Err("a range ends in a class");
                        };
                        self.out.push('-');
                        self.push_literal(last);
                    }
                }
            }
            if self.take("]") {
                self.out.push(']');
                return Ok(());
            }
        }
    }

    fn class_item(&mut self) -> Translated<Atom> {
        if self.rest.starts_with("[:")
            && let Some(named) = self.take_until(":]")
        {
            return Ok(Atom::Set(format!("{named}:]")));
        }
        match self.next()? {
            '\\' => self.escape(),
            c => Ok(Atom::Literal(c)),
        }
    }

    /// What follows a backslash.
    fn escape(&mut self) -> Translated<Atom> {
        let code = |digits: &str, radix| {
            let c = u32::from_str_radix(digits, radix).ok().and_then(char::from_u32);
            c.map(Atom::Literal).ok_or("an escape names no character")
        };
        let octal_digits = self.rest.bytes().take(3).take_while(|byte| matches!(byte, b'0'..=b'7')).count();
        if octal_digits > 1 || self.rest.starts_with('0') {
            let (digits, rest) = self.rest.split_at(octal_digits);
            self.rest = rest;
            return code(digits, 8);
        }
        match self.next()? {
            c @ ('d' | 'D' | 's' | 'S' | 'w' | 'W') => Ok(Atom::Set(format!(r"\{c}"))),
            c @ ('p' | 'P') => self.unicode_class(c == 'P'),
            'x' if self.take("{") => code(self.take_until("}").unwrap_or_default(), 16),
            'x' => code(&String::from_iter([self.next()?, self.next()?]), 16),
            'a' => Ok(Atom::Literal('\x07')),
            'f' => Ok(Atom::Literal('\x0c')),
            'n' => Ok(Atom::Literal('\n')),
            'r' => Ok(Atom::Literal('\r')),
            't' => Ok(Atom::Literal('\t')),
            'v' => Ok(Atom::Literal('\x0b')),
            c if c.is_alphanumeric() => {
                Err("it has an escape that RE2 does not know, such as a backreference")
            }
            c => Ok(Atom::Literal(c)),
        }
    }

    fn unicode_class(&mut self, is_negated: bool) -> Translated<Atom> {
        if !self.is_for_topics {
            return Err("Unicode classes are supported only in patterns for topics");
        }
        let name = match self.next()? {
            '{' => self.take_until("}").ok_or("the name of a Unicode class does not end")?.to_owned(),
            letter => letter.to_string(),
        };
        let (name, is_negated) =
            name.strip_prefix('^').map_or((&*name, is_negated), |name| (name, !is_negated));
        let members =
            UNICODE_CLASSES.iter().find(|(known, _)| *known == name).map_or("", |(_, members)| members);
        // No topic's name has a NUL, which keeps the brackets from being empty.
        let class = Regex::new(&format!(r"[\x00{members}]")).expect("the table holds valid classes");
        let ascii = (b'-'..=b'z').map(char::from);
        let chosen = ascii.filter(|c| class.is_match(c.encode_utf8(&mut [0; 1])) != is_negated);
        Ok(Atom::Set(
            std::iter::once('\0').chain(chosen).map(|c| format!(r"\x{:02x}", u32::from(c))).collect(),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_means_what_it_does_in_re2() {
        for (pattern, matched, unmatched) in [
            (r"\Qa.b\E-.*", "a.b-1", "axb-1"),
            (r"x\Qa.b", "xa.b", "xaab"),
            (r"[\w-.]+", "a-b.c_1", "a b"),
            (r"[a-c-e]", "-", "d"),
            (r"[]a[]+", "]a[", "b"),
            (r"[a&&b~~]+", "a&b~", "c"),
            (r"[--.]+", "-.", "a"),
            (r"[^\d[:upper:]]+", "ab", "aB"),
            (r"a{2}b{1,}c{0,1}", "aabb", "abb"),
            (r"a{,2}{x}", "a{,2}{x}", "aa"),
            (r"a\_\<b\>", "a_<b>", "a_b"),
            (r"\101\x42\x{43}", "ABC", "abc"),
            (r"(?i)(?P<stem>orders)\b.*\z", "ORDERS-eu", "orders2"),
            (r"\p{Lu}\pL+\PL[\p{^L}]\p{Greek}?", "Abc-1", "abc-1"),
            ("a|b", "b", "ab"),
        ] {
            let compiled = Pattern::for_topics(pattern).unwrap();
            assert!(compiled.matches(matched) && !compiled.matches(unmatched), "{pattern}");
        }
    }

    #[test]
    fn what_re2_refuses_is_refused_with_the_pattern() {
        for pattern in
            ["a)|(b", "[a", r"a\", r"(a)\1", r"[a-\d]", "[z-a]", "(?=a)", r"\y", r"\x{110000}", "*"]
        {
            let refusal = Pattern::for_topics(pattern).unwrap_err();
            assert!(refusal.message().contains(&format!("{pattern:?}")), "{refusal}");
        }
        assert!(Pattern::for_ids(r"\pL").unwrap_err().message().contains("Unicode"));
    }
}
