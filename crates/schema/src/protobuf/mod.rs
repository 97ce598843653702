//! Protobuf. A schema arrives as text or as a descriptor, and is printed as one text, from which all else is built.

mod builtin;
mod check;
mod compatibility;
mod compile;
mod decode;
mod encode;
mod model;
mod options;
mod print;
mod source;
mod validate;
mod wire;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use prost_reflect::{FileDescriptor, MessageDescriptor};

use self::compile::Imports;
use self::model::{Message, Model};
use self::print::Order;
use crate::{Incompatibility, InvalidSchema, InvalidValue, Payload, Referenced};

#[derive(Debug)]
pub(crate) struct ProtobufSchema {
    text: String,
    file: FileDescriptor,
    model: Model,
}

impl ProtobufSchema {
    pub(crate) fn parse(sent: &str, references: &[Referenced<'_>]) -> Result<Self, InvalidSchema> {
        let imports = Imports::new(references).map_err(InvalidSchema)?;
        let mut file = imports.compile(sent).map_err(InvalidSchema)?;
        let text = print::print(&file, Order::Declared).map_err(InvalidSchema)?;
        if text != sent {
            file = compile_printed(&imports, &text, &file)
                .map_err(|cause| InvalidSchema(format!("it cannot be kept as .proto text: {cause}")))?;
        }
        let model = Model::new(&file);
        Ok(Self { text, file, model })
    }

    pub(crate) fn text(&self) -> &str {
        &self.text
    }

    pub(crate) fn normalized(&self) -> String {
        print::print(&self.file, Order::Sorted).unwrap_or_else(|_| self.text.clone())
    }

    pub(crate) fn serialized(&self) -> String {
        BASE64_STANDARD.encode(self.file.encode_to_vec())
    }

    pub(crate) fn incompatibilities(&self, writer: &Self) -> Vec<Incompatibility> {
        compatibility::compare(&self.model, &writer.model)
    }

    pub(crate) fn check(&self, payload: Payload<'_>) -> Result<(), InvalidValue> {
        self.checked_message(payload).map(drop)
    }

    pub(crate) fn decode(&self, payload: Payload<'_>) -> Result<String, InvalidValue> {
        let message = self.checked_message(payload)?;
        decode::decode(&self.model, message, payload.bytes).map_err(|fault| fault.within_message(message))
    }

    pub(crate) fn encode(&self, json: &str, indexes: &[i32]) -> Result<Vec<u8>, InvalidValue> {
        let message = self.message_at(indexes)?;
        // It refuses a repeated key, where `serde_json` would keep the last.
        crate::tree::Tree::parse(json, 2 * crate::limits::MAX_VALUE_DEPTH).map_err(InvalidValue)?;
        let value =
            serde_json::from_str(json).map_err(|error| InvalidValue(format!("it is not JSON: {error}")))?;
        let encoded = encode::encode(&self.model, message, &value);
        let checked = encoded.and_then(|bytes| check::check(&self.model, message, &bytes, 1).map(|()| bytes));
        checked.map_err(|fault| fault.within_message(message))
    }

    pub(crate) fn find_message(&self, name: &str) -> Result<Vec<i32>, InvalidValue> {
        let full_name = name.strip_prefix('.').unwrap_or(name);
        let candidates = [full_name.to_owned(), format!("{}.{name}", self.file.package_name())];
        let found =
            candidates.iter().filter_map(|name| self.model.find(name)).find(|found| found.is_declared);
        let Some(message) = found else {
            return Err(InvalidValue(format!("the schema has no message named {name}")));
        };
        // A descriptor's path has the number of a list and a position in it, for each level.
        Ok(message.descriptor.path().iter().skip(1).step_by(2).copied().collect())
    }

    /// The payload's type. After a map, the two ways to count nested messages can each lead to one, and then the
    /// second is taken if the payload fits only that.
    fn checked_message(&self, payload: Payload<'_>) -> Result<&Message, InvalidValue> {
        let check = |message: &Message| check::check(&self.model, message, payload.bytes, 1);
        let message = self.message_at(payload.message)?;
        let Err(fault) = check(message) else { return Ok(message) };
        let other = self.model.message_at_without_map_entries(payload.message);
        other
            .filter(|other| !std::ptr::eq(*other, message) && check(other).is_ok())
            .ok_or_else(|| fault.within_message(message))
    }

    fn message_at(&self, indexes: &[i32]) -> Result<&Message, InvalidValue> {
        self.model.message_at(indexes).ok_or_else(|| {
            let shown = &indexes[..indexes.len().min(crate::limits::MAX_SCHEMA_DEPTH)];
            InvalidValue(format!("the schema has no message at the indexes {shown:?}"))
        })
    }
}

/// Compiles the text that will be stored, so that a descriptor which no text could give is refused now.
fn compile_printed(imports: &Imports, text: &str, sent: &FileDescriptor) -> Result<FileDescriptor, String> {
    let file = imports.compile(text)?;
    if outline(file.messages()) != outline(sent.messages()) {
        return Err("its messages would change their order".to_owned());
    }
    if print::print(&file, Order::Declared)? != text {
        return Err("the text would mean something else".to_owned());
    }
    Ok(file)
}

/// Where each message is. A map's entry type has a place, and no name that matters.
fn outline(messages: impl Iterator<Item = MessageDescriptor>) -> Vec<(Vec<i32>, String)> {
    let mut pending: Vec<_> = messages.collect();
    let mut places = Vec::new();
    while let Some(message) = pending.pop() {
        pending.extend(message.child_messages());
        if !message.is_map_entry() {
            places.push((message.path().to_vec(), message.name().to_owned()));
        }
    }
    places
}
