//! The messages of a schema as plain tables, since the library's descriptors count references at every step.

use std::collections::HashMap;

use prost_reflect::{Cardinality, DescriptorPool, FileDescriptor, Kind, MessageDescriptor, Syntax};

use super::print::real_oneof;
use super::wire::WireType;
use crate::InvalidValue;

#[derive(Debug)]
pub(super) struct Model {
    pub(super) package: String,
    /// Those of the schema and of all its imports.
    pub(super) messages: Vec<Message>,
    by_name: HashMap<String, usize>,
    top_level: Siblings,
}

#[derive(Debug)]
pub(super) struct Message {
    pub(super) descriptor: MessageDescriptor,
    /// Whether a payload may be one: it is in the schema's own file, and is no map entry.
    pub(super) is_declared: bool,
    /// With its extensions, by number.
    pub(super) fields: Vec<Field>,
    /// The numbers of the required fields, in order.
    pub(super) required: Vec<u32>,
    /// The numbers of the fields that have a value even when they are absent.
    pub(super) implicit: Vec<u32>,
    pub(super) json_form: JsonForm,
    nested: Siblings,
}

#[derive(Debug)]
pub(super) struct Field {
    /// An extension's is its full name in square brackets.
    pub(super) name: String,
    pub(super) number: u32,
    pub(super) kind: Kind,
    /// Of one element.
    pub(super) wire_type: WireType,
    /// Where [`Model::messages`] has its type.
    pub(super) message: Option<usize>,
    pub(super) cardinality: Cardinality,
    pub(super) is_map: bool,
    pub(super) is_packed: bool,
    pub(super) has_presence: bool,
    pub(super) oneof: Option<String>,
}

/// How Protobuf's JSON mapping writes a message.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum JsonForm {
    Object,
    /// A timestamp, a duration or a field mask.
    Text,
    /// A wrapper, a `Struct` or a `ListValue`.
    OnlyField,
    Value,
    Any,
}

/// The messages of one scope, in their order.
#[derive(Debug)]
struct Siblings {
    all: Vec<usize>,
    without_map_entries: Vec<usize>,
}

impl Siblings {
    fn new(messages: impl Iterator<Item = MessageDescriptor>, by_name: &HashMap<String, usize>) -> Self {
        let mut siblings = Self { all: Vec::new(), without_map_entries: Vec::new() };
        for message in messages {
            let position = by_name[message.full_name()];
            siblings.all.push(position);
            if !message.is_map_entry() {
                siblings.without_map_entries.push(position);
            }
        }
        siblings
    }
}

impl Model {
    pub(super) fn new(file: &FileDescriptor) -> Self {
        let pool = file.parent_pool();
        let by_name: HashMap<_, _> =
            pool.all_messages().map(|message| message.full_name().to_owned()).zip(0..).collect();
        let messages = pool.all_messages().map(|message| Message::new(message, file, &by_name)).collect();
        let top_level = Siblings::new(file.messages(), &by_name);
        Self { package: file.package_name().to_owned(), messages, by_name, top_level }
    }

    pub(super) fn find(&self, full_name: &str) -> Option<&Message> {
        self.by_name.get(full_name).map(|&position| &self.messages[position])
    }

    pub(super) fn type_of(&self, field: &Field) -> Option<&Message> {
        field.message.map(|position| &self.messages[position])
    }

    /// Serializers that start from a descriptor count the entry types of maps among nested messages. Those that
    /// start from text do not, and their count is taken where the first leads to no message.
    pub(super) fn message_at(&self, indexes: &[i32]) -> Option<&Message> {
        let indexes = if indexes.is_empty() { &[0] } else { indexes };
        self.follow(indexes, |siblings| &siblings.all)
            .or_else(|| self.message_at_without_map_entries(indexes))
    }

    pub(super) fn message_at_without_map_entries(&self, indexes: &[i32]) -> Option<&Message> {
        self.follow(indexes, |siblings| &siblings.without_map_entries)
    }

    fn follow(&self, indexes: &[i32], counted: fn(&Siblings) -> &[usize]) -> Option<&Message> {
        let mut found: Option<&Message> = None;
        for &index in indexes {
            let siblings = found.map_or(&self.top_level, |parent| &parent.nested);
            let position = counted(siblings).get(usize::try_from(index).ok()?)?;
            found = Some(&self.messages[*position]);
        }
        found.filter(|message| message.is_declared)
    }
}

impl Message {
    fn new(descriptor: MessageDescriptor, file: &FileDescriptor, by_name: &HashMap<String, usize>) -> Self {
        let position = |kind: Kind| kind.as_message().map(|message| by_name[message.full_name()]);
        let own = descriptor.fields().map(|field| Field {
            name: field.name().to_owned(),
            number: field.number(),
            kind: field.kind(),
            wire_type: wire_type(&field.kind(), field.is_group()),
            message: position(field.kind()),
            cardinality: field.cardinality(),
            is_map: field.is_map() && !field.is_group(),
            is_packed: field.is_packed(),
            has_presence: field.supports_presence(),
            oneof: real_oneof(&field).map(|oneof| oneof.name().to_owned()),
        });
        let extensions = descriptor.extensions().map(|field| Field {
            name: field.json_name().to_owned(),
            number: field.number(),
            kind: field.kind(),
            wire_type: wire_type(&field.kind(), field.is_group()),
            message: position(field.kind()),
            cardinality: field.cardinality(),
            is_map: false,
            is_packed: field.is_packed(),
            has_presence: true,
            oneof: None,
        });
        let mut fields: Vec<_> = own.chain(extensions).collect();
        fields.sort_by_key(|field| field.number);
        fields.dedup_by_key(|field| field.number);
        let numbers =
            |wanted: fn(&&Field) -> bool| fields.iter().filter(wanted).map(|field| field.number).collect();
        Self {
            is_declared: descriptor.parent_file() == *file && !descriptor.is_map_entry(),
            required: numbers(|field| field.is_required()),
            implicit: numbers(|field| !field.has_presence),
            json_form: json_form(&descriptor),
            nested: Siblings::new(descriptor.child_messages(), by_name),
            fields,
            descriptor,
        }
    }

    pub(super) fn field(&self, number: u32) -> Option<&Field> {
        // Most messages number their fields from 1 without a gap.
        if let Some(field) = self.fields.get((number as usize).wrapping_sub(1))
            && field.number == number
        {
            return Some(field);
        }
        let position = self.fields.binary_search_by_key(&number, |field| field.number).ok()?;
        Some(&self.fields[position])
    }

    /// Without its package.
    pub(super) fn name(&self) -> &str {
        self.descriptor.full_name()[self.descriptor.package_name().len()..].trim_start_matches('.')
    }
}

impl Field {
    pub(super) fn is_repeated(&self) -> bool {
        self.cardinality == Cardinality::Repeated
    }

    pub(super) fn is_required(&self) -> bool {
        self.cardinality == Cardinality::Required
    }

    pub(super) fn is_numeric(&self) -> bool {
        matches!(self.wire_type, WireType::Varint | WireType::ThirtyTwoBit | WireType::SixtyFourBit)
    }

    /// Whether its type is a proto2 enum, for which a number without a name counts as no value.
    pub(super) fn is_closed_enum(&self) -> bool {
        self.kind.as_enum().is_some_and(|kind| kind.parent_file().syntax() == Syntax::Proto2)
    }

    pub(super) fn is_null_value(&self) -> bool {
        self.kind.as_enum().is_some_and(|kind| kind.full_name() == "google.protobuf.NullValue")
    }
}

fn wire_type(kind: &Kind, is_group: bool) -> WireType {
    if is_group { WireType::StartGroup } else { kind.wire_type() }
}

fn json_form(message: &MessageDescriptor) -> JsonForm {
    // A schema may give its own message the name of a well-known type, so the file decides.
    let file = message.parent_file();
    if message.package_name() != "google.protobuf"
        || message.parent_message().is_some()
        || DescriptorPool::global().get_file_by_name(file.name()).is_none()
    {
        return JsonForm::Object;
    }
    match message.name() {
        "Timestamp" | "Duration" | "FieldMask" => JsonForm::Text,
        "Struct" | "ListValue" => JsonForm::OnlyField,
        "Value" => JsonForm::Value,
        "Any" => JsonForm::Any,
        _ if file.name() == "google/protobuf/wrappers.proto" => JsonForm::OnlyField,
        _ => JsonForm::Object,
    }
}

pub(super) fn kind_name(kind: &Kind) -> &str {
    match kind {
        Kind::Double => "double",
        Kind::Float => "float",
        Kind::Int32 => "int32",
        Kind::Int64 => "int64",
        Kind::Uint32 => "uint32",
        Kind::Uint64 => "uint64",
        Kind::Sint32 => "sint32",
        Kind::Sint64 => "sint64",
        Kind::Fixed32 => "fixed32",
        Kind::Fixed64 => "fixed64",
        Kind::Sfixed32 => "sfixed32",
        Kind::Sfixed64 => "sfixed64",
        Kind::Bool => "bool",
        Kind::String => "string",
        Kind::Bytes => "bytes",
        Kind::Message(message) => message.full_name(),
        Kind::Enum(enumeration) => enumeration.full_name(),
    }
}

/// What is wrong with a value. It gathers the names of the fields around it on its way up.
#[derive(Debug)]
pub(super) struct Fault {
    cause: String,
    path: String,
}

impl<T: Into<String>> From<T> for Fault {
    fn from(cause: T) -> Self {
        Self { cause: cause.into(), path: String::new() }
    }
}

impl Fault {
    pub(super) fn within(self, name: &str) -> Self {
        Self { cause: self.cause, path: format!(".{name}{}", self.path) }
    }

    pub(super) fn within_message(self, message: &Message) -> InvalidValue {
        InvalidValue(format!("{}{}: {}", message.name(), self.path, self.cause))
    }
}
