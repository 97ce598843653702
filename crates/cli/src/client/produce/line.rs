//! Splits a line into headers, key and value, as Kafka's `LineMessageReader` does.

use memchr::memmem::Finder;

use crate::client::failure::{Result, fail};
use crate::client::properties::Properties;

type Header<'a> = (&'a str, Option<&'a [u8]>);
type Halves<'a> = (&'a [u8], &'a [u8]);

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Fields<'a> {
    pub(super) headers: Vec<Header<'a>>,
    pub(super) key: Option<&'a [u8]>,
    pub(super) value: Option<&'a [u8]>,
}

#[derive(Debug)]
struct Separator {
    property: &'static str,
    finder: Finder<'static>,
}

impl Separator {
    fn new(properties: &mut Properties, property: &'static str, default: &str) -> Result<Self> {
        match properties.text(property)?.as_deref().unwrap_or(default) {
            "" => fail(format!("{property} cannot be empty")),
            text => Ok(Self { property, finder: Finder::new(text).into_owned() }),
        }
    }

    fn split<'a>(&self, text: &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
        self.finder.find(text).map(|at| (&text[..at], &text[at + self.finder.needle().len()..]))
    }
}

#[derive(Debug)]
pub(super) struct LineFormat {
    parse_key: bool,
    parse_headers: bool,
    ignore_error: bool,
    null_marker: Option<String>,
    after_key: Separator,
    after_headers: Separator,
    between_headers: Separator,
    after_header_name: Separator,
}

impl LineFormat {
    pub(super) fn new(mut properties: Properties) -> Result<Self> {
        let format = Self {
            parse_key: properties.switch("parse.key")?.unwrap_or(false),
            parse_headers: properties.switch("parse.headers")?.unwrap_or(false),
            ignore_error: properties.switch("ignore.error")?.unwrap_or(false),
            null_marker: properties.text("null.marker")?,
            after_key: Separator::new(&mut properties, "key.separator", "\t")?,
            after_headers: Separator::new(&mut properties, "headers.delimiter", "\t")?,
            between_headers: Separator::new(&mut properties, "headers.separator", ",")?,
            after_header_name: Separator::new(&mut properties, "headers.key.separator", ":")?,
        };
        properties.finish()?;

        let Self { after_key, after_headers, between_headers, after_header_name, .. } = &format;
        for (one, other) in [
            (after_headers, between_headers),
            (after_headers, after_header_name),
            (between_headers, after_header_name),
        ] {
            if one.finder.needle() == other.finder.needle() {
                return fail(format!("{} and {} must differ", one.property, other.property));
            }
        }
        for separator in [after_key, after_headers, between_headers, after_header_name] {
            if format.unless_null(separator.finder.needle()).is_none() {
                return fail(format!("null.marker and {} must differ", separator.property));
            }
        }
        Ok(format)
    }

    pub(super) fn has_keys(&self) -> bool {
        self.parse_key
    }

    pub(super) fn has_null_marker(&self) -> bool {
        self.null_marker.is_some()
    }

    /// Whether a line that does not parse is only a gap in a file, and so may be skipped.
    pub(super) fn is_gap(&self, line: &[u8]) -> bool {
        line.trim_ascii().is_empty() && self.parse(line).is_err()
    }

    pub(super) fn parse<'a>(&self, mut line: &'a [u8]) -> Result<Fields<'a>, String> {
        let mut fields = Fields::default();
        if self.parse_headers
            && let Some((headers, rest)) = self.split(&self.after_headers, line)?
        {
            line = rest;
            if self.unless_null(headers).is_some_and(|headers| !headers.is_empty()) {
                fields.headers = self.headers(headers)?;
            }
        }
        if self.parse_key
            && let Some((key, rest)) = self.split(&self.after_key, line)?
        {
            fields.key = self.unless_null(key);
            line = rest;
        }
        fields.value = self.unless_null(line);
        Ok(fields)
    }

    fn headers<'a>(&self, mut text: &'a [u8]) -> Result<Vec<Header<'a>>, String> {
        const MAX_HEADERS: usize = 100_000;
        let mut headers = Vec::new();
        while !text.is_empty() {
            if headers.len() == MAX_HEADERS {
                return Err(format!("it has more than {MAX_HEADERS} headers"));
            }
            let header;
            (header, text) = self.between_headers.split(text).unwrap_or((text, &[]));
            let (name, value) = match self.split(&self.after_header_name, header)? {
                Some((name, value)) => (name, self.unless_null(value)),
                None => (header, None),
            };
            let name = self.unless_null(name).ok_or("a header's name cannot be the null marker")?;
            headers.push((str::from_utf8(name).or(Err("a header's name is not UTF-8"))?, value));
        }
        Ok(headers)
    }

    /// `None` if the separator is missing and that is allowed.
    fn split<'a>(&self, separator: &Separator, text: &'a [u8]) -> Result<Option<Halves<'a>>, String> {
        match separator.split(text) {
            None if !self.ignore_error => Err(format!(
                "no {} {:?} found (ignore.error=true accepts that)",
                separator.property,
                String::from_utf8_lossy(separator.finder.needle()),
            )),
            halves => Ok(halves),
        }
    }

    fn unless_null<'a>(&self, text: &'a [u8]) -> Option<&'a [u8]> {
        self.null_marker.as_ref().is_none_or(|marker| marker.as_bytes() != text).then_some(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::failure::message_of;
    use crate::client::properties::from_flags;

    fn format(flags: &[&str]) -> LineFormat {
        LineFormat::new(from_flags(flags)).unwrap()
    }

    #[test]
    fn only_the_first_separator_ends_the_key() {
        let fields = format(&["parse.key=true", "key.separator=::"]).parse(b"1::a::b").unwrap();
        assert_eq!((fields.key.unwrap(), fields.value.unwrap()), (&b"1"[..], &b"a::b"[..]));
    }

    #[test]
    fn headers_come_first_and_anything_may_be_null() {
        let format = format(&["parse.key=true", "parse.headers=true", "null.marker=~"]);
        let headers = vec![("a", Some(&b"1:2"[..])), ("a", None)];
        assert_eq!(
            format.parse(b"a:1:2,a:~\tk\t~").unwrap(),
            Fields { headers, key: Some(b"k"), value: None }
        );
        assert_eq!(format.parse(b"~\t~\t").unwrap(), Fields { value: Some(b""), ..Fields::default() });
        assert!(format.parse(b"~:1\tk\tv").unwrap_err().contains("null marker"));
        assert!(format.parse(b"a\tk\tv").unwrap_err().starts_with("no headers.key.separator \":\" found"));
    }

    #[test]
    fn a_missing_separator_is_an_error_unless_ignored() {
        assert!(
            format(&["parse.key=true"])
                .parse(b"v")
                .unwrap_err()
                .starts_with("no key.separator \"\\t\" found")
        );
        let lenient = format(&["parse.key=true", "parse.headers=true", "ignore.error=true"]);
        assert_eq!(lenient.parse(b"v").unwrap(), Fields { value: Some(b"v"), ..Fields::default() });
    }

    #[test]
    fn separators_that_cannot_work_are_refused() {
        let refusal = |flag| message_of(LineFormat::new(from_flags(&[flag])));
        assert_eq!(refusal("key.separator="), "key.separator cannot be empty");
        assert_eq!(refusal("headers.separator=:"), "headers.separator and headers.key.separator must differ");
        assert_eq!(refusal("null.marker=,"), "null.marker and headers.separator must differ");
    }
}
