//! `NAME=VALUE` settings from flags and from Java properties files.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use super::failure::{Context, Result, fail};
use super::output::note;
use super::text_file;

pub(super) type Pair = (String, String);

/// Splits at the first `=`. The value is kept exactly, since it may be a separator such as a space.
pub(super) fn pair(text: &str) -> Result<Pair, String> {
    match text.split_once('=') {
        Some((name, value)) if !name.trim().is_empty() => Ok((name.trim().to_owned(), value.to_owned())),
        _ => Err("expected NAME=VALUE".to_owned()),
    }
}

struct Entry {
    value: String,
    /// Starts a message about it: the file and line, or nothing for a flag.
    origin: String,
}

/// The value may be a password.
impl std::fmt::Debug for Entry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Entry").field("origin", &self.origin).finish_non_exhaustive()
    }
}

#[derive(Debug, Default)]
pub(super) struct Properties {
    entries: BTreeMap<String, Entry>,
    asked_for: Vec<&'static str>,
}

impl Properties {
    /// The flags win over the file.
    pub(super) fn load(file: Option<&Path>, flags: &[Pair]) -> Result<Self> {
        let mut properties = match file {
            Some(path) => Self::parse(&text_file::read(path)?, &path.display().to_string())?,
            None => Self::default(),
        };
        for (name, value) in flags {
            properties.entries.insert(name.clone(), Entry { value: value.clone(), origin: String::new() });
        }
        Ok(properties)
    }

    fn parse(text: &str, file: &str) -> Result<Self> {
        let mut properties = Self::default();
        let mut lines = text.lines().map(str::trim_start).zip(1..);
        while let Some((first, number)) = lines.next() {
            if first.is_empty() || first.starts_with(['#', '!']) {
                continue;
            }
            let mut line = first.to_owned();
            while line.bytes().rev().take_while(|byte| *byte == b'\\').count() % 2 == 1 {
                line.pop();
                line.push_str(lines.next().map_or("", |(next, _)| next));
            }
            let place = format!("{file}, line {number}");
            let Some(end) = line.find(['=', ':', ' ', '\t']).filter(|end| *end > 0) else {
                return fail(format!("{place}: expected NAME=VALUE"));
            };
            let rest = line[end..].trim_start();
            let value =
                unescape(rest.strip_prefix(['=', ':']).unwrap_or(rest).trim_start()).context(&place)?;
            properties.entries.insert(line[..end].to_owned(), Entry { value, origin: place + ": " });
        }
        Ok(properties)
    }

    /// Takes a property out and reads it. `read` says what it expected if it cannot.
    pub(super) fn take<T, E: Display>(
        &mut self,
        name: &'static str,
        read: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        self.asked_for.push(name);
        let Some(Entry { value, origin }) = self.entries.remove(name) else { return Ok(None) };
        if value.contains("${") && self.entries.contains_key("config.providers") {
            return fail(format!("{origin}config.providers is not supported; write out the value of {name}"));
        }
        read(&value).map(Some).context(format_args!("{origin}invalid value '{value}' for {name}"))
    }

    pub(super) fn text(&mut self, name: &'static str) -> Result<Option<String>> {
        self.take(name, String::from_str)
    }

    /// As [`text`](Self::text), without the spaces around it.
    pub(super) fn word(&mut self, name: &'static str) -> Result<Option<String>> {
        self.take(name, |value| String::from_str(value.trim()))
    }

    pub(super) fn switch(&mut self, name: &'static str) -> Result<Option<bool>> {
        self.take(name, |value| value.trim().to_lowercase().parse().or(Err("expected true or false")))
    }

    pub(super) fn number<T: FromStr>(&mut self, name: &'static str) -> Result<Option<T>> {
        self.take(name, |value| value.trim().parse().or(Err("expected a whole number of 0 or more")))
    }

    pub(super) fn millis(&mut self, name: &'static str) -> Result<Option<Duration>> {
        Ok(self.number(name)?.map(Duration::from_millis))
    }

    /// It takes Java's name and librdkafka's.
    pub(super) fn bootstrap_servers(&mut self) -> Result<Option<String>> {
        Ok(self.word("bootstrap.servers")?.or(self.word("metadata.broker.list")?))
    }

    /// Refuses a property that is left and has a value, if `objection` has something against its name and value.
    pub(super) fn refuse(&self, objection: impl Fn(&str, &str) -> Option<&'static str>) -> Result<()> {
        for (name, Entry { value, origin }) in &self.entries {
            if let Some(why) = objection(name, value.trim()).filter(|_| !value.trim().is_empty()) {
                return fail(format!("{origin}the property '{name}' is not supported: {why}"));
            }
        }
        Ok(())
    }

    /// Passes over the properties that are left, since one file serves many tools.
    pub(super) fn pass_over_rest(self) {
        self.notices().into_iter().for_each(note);
    }

    /// Names the properties left that seem to be meant for this command: those from flags, and likely misspellings.
    fn notices(&self) -> Vec<String> {
        let notice = |(name, Entry { origin, .. }): (&String, &Entry)| {
            let is_close = |known: &&&str| strsim::osa_distance(known, &name.to_lowercase()) <= 1;
            match self.asked_for.iter().find(is_close) {
                Some(known) => Some(format!("{origin}'{name}' has no effect; did you mean {known}?")),
                None if origin.is_empty() => Some(format!("'{name}' has no effect on this command")),
                None => None,
            }
        };
        self.entries.iter().filter_map(notice).collect()
    }

    /// Refuses any property that is left.
    pub(super) fn finish(mut self) -> Result<()> {
        self.asked_for.sort_unstable();
        self.asked_for.dedup();
        match self.entries.pop_first() {
            None => Ok(()),
            Some((name, Entry { origin, .. })) => fail(format!(
                "{origin}the property '{name}' is not supported here; these are: {}",
                self.asked_for.join(", ")
            )),
        }
    }

    pub(super) fn into_pairs(self) -> Vec<Pair> {
        self.entries.into_iter().map(|(name, entry)| (name, entry.value.trim().to_owned())).collect()
    }
}

fn unescape(text: &str) -> Result<String, &'static str> {
    let mut units = Vec::new();
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        let c = match (c == '\\').then(|| chars.next()).flatten() {
            None => c,
            Some('t') => '\t',
            Some('n') => '\n',
            Some('r') => '\r',
            Some('f') => '\x0c',
            Some('u') => {
                let digits: String = chars.by_ref().take(4).collect();
                let unit = u16::from_str_radix(&digits, 16).ok().filter(|_| digits.len() == 4);
                units.push(unit.ok_or("\\u must be followed by four hex digits")?);
                continue;
            }
            Some(other) => other,
        };
        units.extend_from_slice(c.encode_utf16(&mut [0; 2]));
    }
    Ok(String::from_utf16_lossy(&units))
}

#[cfg(test)]
pub(super) fn from_flags(flags: &[&str]) -> Properties {
    let pairs: Vec<_> = flags.iter().map(|flag| pair(flag).expect("a pair")).collect();
    Properties::load(None, &pairs).expect("there is no file to fail")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::failure::message_of;

    #[test]
    fn a_file_is_read_as_java_reads_it() {
        let text = "# note\n\n a = 1\nb:x=y\nc \\t\\u00e9\nd=one,\\\n   two\n! note\ne=\n";
        let mut properties = Properties::parse(text, "f").unwrap();
        let values = ["a", "b", "c", "d", "e"].map(|name| properties.text(name).unwrap().unwrap());
        assert_eq!(values, ["1", "x=y", "\té", "one,two", ""]);
        properties.finish().unwrap();
    }

    #[test]
    fn errors_give_the_line() {
        assert_eq!(message_of(Properties::parse("a=1\nlonely", "f")), "f, line 2: expected NAME=VALUE");
        assert!(message_of(Properties::parse("a=\\u12", "f")).starts_with("f, line 1: \\u must"));
        let mut properties = Properties::parse("a=yes\n\nb=2", "f").unwrap();
        assert_eq!(
            message_of(properties.switch("a")),
            "f, line 1: invalid value 'yes' for a: expected true or false"
        );
        assert_eq!(
            message_of(properties.finish()),
            "f, line 3: the property 'b' is not supported here; these are: a"
        );
    }

    #[test]
    fn a_flag_keeps_its_value_exactly() {
        assert_eq!(pair("key.separator= = ").unwrap().1, " = ");
        assert!(pair("print.key").is_err() && pair("=1").is_err());
    }

    #[test]
    fn of_what_is_passed_over_only_flags_and_misspellings_are_named() {
        let mut properties = Properties::parse("acks=all\nclient.di=a", "f").unwrap();
        properties.word("client.id").unwrap();
        assert_eq!(properties.notices(), ["f, line 2: 'client.di' has no effect; did you mean client.id?"]);
        assert_eq!(from_flags(&["acks=all"]).notices(), ["'acks' has no effect on this command"]);
    }

    #[test]
    fn a_value_for_a_config_provider_is_not_taken_literally() {
        let mut properties = from_flags(&["config.providers=env", "sasl.password=${env:SECRET}"]);
        assert!(
            message_of(properties.text("sasl.password")).contains("write out the value of sasl.password")
        );
        assert_eq!(from_flags(&["a=${b}"]).text("a").unwrap().unwrap(), "${b}");
    }
}
