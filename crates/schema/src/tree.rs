//! JSON as it was written. `serde_json::Value` sorts keys and rounds numbers, and the features that stop it
//! would change every crate of the workspace.

use std::fmt::{self, Write};

use indexmap::IndexMap;
use indexmap::map::Entry;

pub(crate) type Object = IndexMap<String, Tree>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Tree {
    Null,
    Bool(bool),
    /// Its digits, untouched.
    Number(String),
    String(String),
    Array(Vec<Tree>),
    Object(Box<Object>),
}

impl Tree {
    /// Skips a byte order mark. Refuses a repeated key, since parsers disagree on which value counts.
    pub(crate) fn parse(text: &str, max_depth: usize) -> Result<Self, String> {
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let mut parser = Parser { text, at: 0, max_depth };
        let tree = parser.value(0)?;
        match parser.peek() {
            None => Ok(tree),
            Some(_) => Err(parser.expected("the end")),
        }
    }

    pub(crate) fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(text) => Some(text),
            _ => None,
        }
    }

    pub(crate) fn as_array(&self) -> Option<&[Self]> {
        match self {
            Self::Array(items) => Some(items),
            _ => None,
        }
    }

    pub(crate) fn as_object(&self) -> Option<&Object> {
        match self {
            Self::Object(object) => Some(object),
            _ => None,
        }
    }

    pub(crate) fn get(&self, key: &str) -> Option<&Self> {
        self.as_object()?.get(key)
    }

    /// Its text with no spaces, which escapes can make longer than what was parsed.
    pub(crate) fn to_text(&self, max_bytes: usize) -> Result<String, String> {
        let text = self.to_string();
        if text.len() > max_bytes {
            return Err(format!("written out it has {} bytes, and the limit is {max_bytes}", text.len()));
        }
        Ok(text)
    }

    pub(crate) fn as_usize(&self) -> Option<usize> {
        match self {
            Self::Number(digits) => digits.parse().ok(),
            _ => None,
        }
    }

    /// Sorts the keys of every object in it.
    pub(crate) fn sort_keys(&mut self) {
        match self {
            Self::Array(items) => items.iter_mut().for_each(Self::sort_keys),
            Self::Object(object) => {
                object.sort_unstable_keys();
                object.values_mut().for_each(Self::sort_keys);
            }
            _ => {}
        }
    }

    /// For an error message.
    pub(crate) fn brief(&self) -> String {
        match self {
            Self::Array(_) => "an array".to_owned(),
            Self::Object(_) => "an object".to_owned(),
            Self::String(text) => Self::String(shorten(text)).to_string(),
            Self::Number(digits) => shorten(digits),
            word => word.to_string(),
        }
    }
}

impl From<&str> for Tree {
    fn from(text: &str) -> Self {
        Self::String(text.to_owned())
    }
}

impl From<Object> for Tree {
    fn from(object: Object) -> Self {
        Self::Object(Box::new(object))
    }
}

/// With no spaces.
impl fmt::Display for Tree {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => out.write_str("null"),
            Self::Bool(value) => value.fmt(out),
            Self::Number(digits) => out.write_str(digits),
            Self::String(text) => write_quoted(out, text.chars()),
            Self::Array(items) => {
                out.write_char('[')?;
                for (index, item) in items.iter().enumerate() {
                    out.write_str(if index == 0 { "" } else { "," })?;
                    item.fmt(out)?;
                }
                out.write_char(']')
            }
            Self::Object(object) => {
                out.write_char('{')?;
                for (index, (key, value)) in object.iter().enumerate() {
                    out.write_str(if index == 0 { "" } else { "," })?;
                    write_quoted(out, key.chars())?;
                    out.write_char(':')?;
                    value.fmt(out)?;
                }
                out.write_char('}')
            }
        }
    }
}

/// Writes a JSON string. It escapes every control character, so that none reaches a terminal.
pub(crate) fn write_quoted(out: &mut impl Write, text: impl Iterator<Item = char>) -> fmt::Result {
    out.write_char('"')?;
    for character in text {
        match character {
            '"' => out.write_str("\\\"")?,
            '\\' => out.write_str("\\\\")?,
            '\n' => out.write_str("\\n")?,
            '\r' => out.write_str("\\r")?,
            '\t' => out.write_str("\\t")?,
            control if control.is_control() => write!(out, "\\u{:04x}", u32::from(control))?,
            other => out.write_char(other)?,
        }
    }
    out.write_char('"')
}

/// Cuts input that an error message quotes.
pub(crate) fn shorten(text: &str) -> String {
    match text.char_indices().nth(120) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
    max_depth: usize,
}

impl<'a> Parser<'a> {
    fn value(&mut self, depth: usize) -> Result<Tree, String> {
        match self.peek() {
            Some(b'[' | b'{') if depth == self.max_depth => {
                Err(format!("the JSON nests more than {} deep", self.max_depth))
            }
            Some(b'[') => self.array(depth + 1),
            Some(b'{') => self.object(depth + 1),
            Some(b'"') => self.string().map(Tree::String),
            _ => self.word(),
        }
    }

    fn array(&mut self, depth: usize) -> Result<Tree, String> {
        self.at += 1;
        let mut items = Vec::new();
        while !self.take(b']') {
            if !items.is_empty() && !self.take(b',') {
                return Err(self.expected("`,` or `]`"));
            }
            items.push(self.value(depth)?);
        }
        Ok(Tree::Array(items))
    }

    fn object(&mut self, depth: usize) -> Result<Tree, String> {
        self.at += 1;
        let mut object = Object::new();
        while !self.take(b'}') {
            if !object.is_empty() && !self.take(b',') {
                return Err(self.expected("`,` or `}`"));
            }
            let entry = match object.entry(self.string()?) {
                Entry::Vacant(entry) => entry,
                Entry::Occupied(entry) => {
                    let key = shorten(entry.key());
                    return Err(format!("the key `{}` is repeated {}", key.escape_debug(), self.position()));
                }
            };
            if !self.take(b':') {
                return Err(self.expected("`:`"));
            }
            entry.insert(self.value(depth)?);
        }
        Ok(object.into())
    }

    fn string(&mut self) -> Result<String, String> {
        self.peek();
        if let Some(plain) = self.plain_string() {
            self.at += plain.len() + 2;
            return Ok(plain.to_owned());
        }
        let mut strings = serde_json::Deserializer::from_str(&self.text[self.at..]).into_iter::<String>();
        let Some(Ok(text)) = strings.next() else {
            return Err(self.expected("a valid string"));
        };
        self.at += strings.byte_offset();
        Ok(text)
    }

    /// The next string, if it has no escape. Most have none, and starting `serde_json` for each is slow.
    fn plain_string(&self) -> Option<&'a str> {
        let rest = self.text[self.at..].strip_prefix('"')?;
        let end = rest.bytes().position(|byte| matches!(byte, b'"' | b'\\' | ..b' '))?;
        (rest.as_bytes()[end] == b'"').then(|| &rest[..end])
    }

    fn word(&mut self) -> Result<Tree, String> {
        let rest = &self.text[self.at..];
        let length =
            rest.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte)).count();
        let tree = match &rest[..length] {
            "null" => Tree::Null,
            "true" => Tree::Bool(true),
            "false" => Tree::Bool(false),
            digits if serde_json::from_str::<serde::de::IgnoredAny>(digits).is_ok() => {
                Tree::Number(digits.to_owned())
            }
            _ => return Err(self.expected("a value")),
        };
        self.at += length;
        Ok(tree)
    }

    /// The next byte that is not a space.
    fn peek(&mut self) -> Option<u8> {
        loop {
            match self.text.as_bytes().get(self.at) {
                Some(b' ' | b'\t' | b'\r' | b'\n') => self.at += 1,
                other => return other.copied(),
            }
        }
    }

    fn take(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    fn expected(&self, what: &str) -> String {
        format!("it is not JSON: expected {what} {}", self.position())
    }

    fn position(&self) -> String {
        let before = &self.text[..self.at];
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|&character| character != '\n').count() + 1;
        format!("at line {line}, column {column}")
    }
}
