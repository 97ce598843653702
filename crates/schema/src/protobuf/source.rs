//! Reads one file in either form that clients send, without resolving its names.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use prost::Message;
use prost_types::FileDescriptorProto;

use super::validate;
use crate::limits::{MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH};

/// Leaves room for a oneof and the value of an option within the deepest message.
const MAX_OPEN_BRACKETS: usize = MAX_SCHEMA_DEPTH + 16;
const EDITIONS: &str = "Protobuf editions are not supported: use the syntax proto2 or proto3";

pub(super) struct Source {
    pub(super) file: FileDescriptorProto,
    /// The descriptor as it was sent. Only this has its custom options.
    pub(super) encoded: Option<Vec<u8>>,
}

pub(super) fn read(name: &str, sent: &str) -> Result<Source, String> {
    if sent.len() > MAX_SCHEMA_BYTES {
        return Err(format!("it has {} bytes, and the limit is {MAX_SCHEMA_BYTES}", sent.len()));
    }
    let sent = sent.strip_prefix('\u{feff}').unwrap_or(sent);
    if sent.trim().is_empty() {
        return Err("it is empty".to_owned());
    }
    // Any declaration in text has a semicolon or a brace.
    let is_base64 =
        sent.trim().bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=\r\n".contains(&byte));
    let mut source = if is_base64 { read_descriptor(name, sent.trim())? } else { read_text(name, sent)? };
    validate::prepare(&mut source.file, !is_base64)?;
    Ok(source)
}

fn read_descriptor(name: &str, base64: &str) -> Result<Source, String> {
    let neither = |cause: String| format!("it is neither .proto text nor a descriptor in base64: {cause}");
    let digits = base64.replace(['\r', '\n'], "");
    let decoded = BASE64_STANDARD_NO_PAD.decode(digits.trim_end_matches('='));
    let decoded = decoded.map_err(|error| neither(error.to_string()))?;
    let mut encoded = without_source_info(&decoded).map_err(|cause| neither(cause.to_owned()))?;
    // The last value of a field wins, so this renames the file.
    encoded.extend(FileDescriptorProto { name: Some(name.to_owned()), ..Default::default() }.encode_to_vec());
    let file = FileDescriptorProto::decode(encoded.as_slice()).map_err(|error| {
        let cause = error.to_string();
        if cause.contains("recursion limit") { validate::too_deep() } else { neither(cause) }
    })?;
    match file.syntax() {
        "" | "proto2" | "proto3" => Ok(Source { file, encoded: Some(encoded) }),
        "editions" => Err(EDITIONS.to_owned()),
        other => Err(format!("the syntax {other:?} is unknown")),
    }
}

fn without_source_info(descriptor: &[u8]) -> Result<Vec<u8>, &'static str> {
    const SOURCE_CODE_INFO: u32 = 9;
    let mut kept = Vec::with_capacity(descriptor.len());
    let mut reader = super::wire::Reader(descriptor);
    while !reader.0.is_empty() {
        let start = reader.0;
        let (number, wire_type) = reader.tag()?;
        reader.value(number, wire_type, 1)?;
        if number != SOURCE_CODE_INFO {
            kept.extend(&start[..start.len() - reader.0.len()]);
        }
    }
    Ok(kept)
}

fn read_text(name: &str, text: &str) -> Result<Source, String> {
    let text = scan(text)?;
    if text.trim_start().starts_with("edition") {
        return Err(EDITIONS.to_owned());
    }
    match protox::file::File::from_source(name, &text) {
        Ok(file) => Ok(Source { file: file.into(), encoded: None }),
        Err(error) if error.to_string().contains("recursion limit") => Err(validate::too_deep()),
        Err(error) => {
            // Only the debug form has the position, as `name:line:column: cause`.
            let located = format!("{error:?}");
            let position = located.strip_prefix(name).and_then(|rest| rest.split(':').nth(1));
            match position.and_then(|line| line.parse::<usize>().ok()) {
                Some(line) => Err(format!("line {line}: {error}")),
                None => Err(error.to_string()),
            }
        }
    }
}

/// Drops comments and keeps lines. Refuses nesting that would overflow the stack of the recursive parser.
fn scan(text: &str) -> Result<String, String> {
    let mut kept = String::with_capacity(text.len());
    let mut characters = text.chars().peekable();
    let mut open = Vec::new();
    let mut line = 1;
    while let Some(character) = characters.next() {
        match character {
            '/' if characters.peek() == Some(&'/') => {
                while characters.next_if(|&next| next != '\n').is_some() {}
                continue;
            }
            '/' if characters.next_if_eq(&'*').is_some() => {
                let first_line = line;
                loop {
                    match characters.next() {
                        None => return Err(format!("line {first_line}: the comment has no end")),
                        Some('*') if characters.next_if_eq(&'/').is_some() => break,
                        Some('\n') => {
                            line += 1;
                            kept.push('\n');
                        }
                        Some(_) => {}
                    }
                }
                kept.push(' ');
                continue;
            }
            '"' | '\'' => {
                kept.push(character);
                let mut is_escaped = false;
                loop {
                    match characters.next() {
                        None | Some('\n') => return Err(format!("line {line}: the string has no end")),
                        Some('\0') => return Err(format!("line {line}: a string has a NUL character")),
                        Some(next) if next == character && !is_escaped => break,
                        // In a debug build, the lexer takes a stack frame for each such character.
                        Some(next) if !next.is_ascii() => {
                            if is_escaped {
                                return Err(format!("line {line}: \\{next} is not an escape"));
                            }
                            kept.extend(next.to_string().bytes().map(|byte| format!("\\{byte:03o}")));
                        }
                        Some(next) => {
                            is_escaped = next == '\\' && !is_escaped;
                            kept.push(next);
                        }
                    }
                }
            }
            '#' => return Err(format!("line {line}: a comment starts with //, not with #")),
            '\n' => line += 1,
            '{' => open.push('}'),
            '[' => open.push(']'),
            '<' => open.push('>'),
            '}' | ']' | '>' if open.pop() != Some(character) => {
                return Err(format!("line {line}: '{character}' closes nothing that is open"));
            }
            _ => {}
        }
        if open.len() > MAX_OPEN_BRACKETS {
            return Err(format!("line {line}: {}", validate::too_deep()));
        }
        kept.push(if character == '\r' { ' ' } else { character });
    }
    match open.pop() {
        Some(missing) => Err(format!("line {line}: the text ends before a '{missing}'")),
        None => Ok(kept),
    }
}
