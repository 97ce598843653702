//! Prints a file as .proto text. Stored schemas are found by this text, so its form must never change.
//!
//! Oneofs follow the other fields, as in the text that Java's serializer makes from a descriptor. A map or a group
//! declares a nested message where it stands, and message indexes count those, so each keeps its place among the
//! nested messages.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use prost_reflect::{
    DynamicMessage, EnumDescriptor, ExtensionDescriptor, FieldDescriptor, FileDescriptor, Kind,
    MessageDescriptor, OneofDescriptor, ServiceDescriptor, Syntax, Value,
};
use prost_types::FieldDescriptorProto;
use prost_types::field_descriptor_proto::Label;

use super::options::{self, quote};
use crate::limits::MAX_SCHEMA_BYTES;

const MAX_FIELD_NUMBER: i32 = (1 << 29) - 1;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Order {
    Declared,
    /// Sorts all but messages, whose order gives their indexes.
    Sorted,
}

pub(super) fn print(file: &FileDescriptor, order: Order) -> Result<String, String> {
    let mut printer = Printer { file, order, text: String::new(), depth: 0, wants_gap: false };
    printer.file()?;
    Ok(printer.text)
}

/// A field or an extension, for which the library has no common type.
struct Field {
    proto: FieldDescriptorProto,
    kind: Kind,
    is_group: bool,
    default: Option<Value>,
    options: DynamicMessage,
}

impl Field {
    fn of_message(field: &FieldDescriptor) -> Self {
        let proto = field.field_descriptor_proto().clone();
        let default = proto.default_value.is_some().then(|| field.default_value());
        Self { proto, kind: field.kind(), is_group: field.is_group(), default, options: field.options() }
    }

    fn of_extension(field: &ExtensionDescriptor) -> Self {
        let proto = field.field_descriptor_proto().clone();
        let default = proto.default_value.is_some().then(|| field.default_value());
        Self { proto, kind: field.kind(), is_group: field.is_group(), default, options: field.options() }
    }

    /// The message that a map or a group declares.
    fn declared(&self) -> Option<&MessageDescriptor> {
        self.kind.as_message().filter(|message| self.is_group || message.is_map_entry())
    }
}

/// A statement that has fields.
enum Member {
    Field(Box<Field>),
    Oneof(OneofDescriptor, Vec<Field>),
    Extend(String, Box<Field>),
}

impl Member {
    fn declared(&self) -> impl Iterator<Item = &MessageDescriptor> {
        let fields = match self {
            Self::Field(field) | Self::Extend(_, field) => std::slice::from_ref(&**field),
            Self::Oneof(_, fields) => fields,
        };
        fields.iter().filter_map(Field::declared)
    }

    /// The index of the first message that it declares.
    fn index(&self) -> Option<i32> {
        self.declared().next().map(index_of)
    }
}

fn index_of(message: &MessageDescriptor) -> i32 {
    message.path().last().copied().unwrap_or_default()
}

struct Printer<'a> {
    file: &'a FileDescriptor,
    order: Order,
    text: String,
    depth: usize,
    wants_gap: bool,
}

type Printed = Result<(), String>;

impl Printer<'_> {
    fn file(&mut self) -> Printed {
        let file = self.file;
        self.line(if file.syntax() == Syntax::Proto3 {
            "syntax = \"proto3\";"
        } else {
            "syntax = \"proto2\";"
        })?;
        if !file.package_name().is_empty() {
            self.line(&format!("package {};", file.package_name()))?;
        }
        self.wants_gap = true;
        self.imports()?;
        self.wants_gap = true;
        self.option_statements(&file.options())?;
        self.wants_gap = true;
        let extensions = self.extensions(file.extensions());
        self.members(extensions, file.messages().collect())?;
        self.enums(file.enums().collect())?;
        let mut services: Vec<_> = file.services().collect();
        self.sort(&mut services, |service| service.name().to_owned());
        services.iter().try_for_each(|service| self.service(service))
    }

    fn imports(&mut self) -> Printed {
        let proto = self.file.file_descriptor_proto();
        let mut imports = Vec::new();
        for (index, path) in (0..).zip(&proto.dependency) {
            let modifier = if proto.public_dependency.contains(&index) {
                "public "
            } else if proto.weak_dependency.contains(&index) {
                "weak "
            } else {
                ""
            };
            imports.push((modifier, path));
        }
        self.sort(&mut imports, |&(_, path)| path);
        imports.sort_by_key(|&(modifier, _)| modifier);
        imports
            .iter()
            .try_for_each(|(modifier, path)| self.line(&format!("import {modifier}{};", quote(path))))
    }

    fn message_body(&mut self, message: &MessageDescriptor) -> Printed {
        let proto = message.descriptor_proto();
        self.option_statements(&message.options())?;
        let reserved = proto.reserved_range.iter().map(|range| range.start()..=range.end() - 1);
        self.reserved(reserved.collect(), &proto.reserved_name, MAX_FIELD_NUMBER)?;
        self.extension_ranges(message)?;

        let mut fields: Vec<_> = message.fields().filter(|field| real_oneof(field).is_none()).collect();
        self.sort_fields(&mut fields);
        let mut members: Vec<_> =
            fields.iter().map(|field| Member::Field(Field::of_message(field).into())).collect();
        let is_real = |oneof: &OneofDescriptor| oneof.fields().any(|field| real_oneof(&field).is_some());
        let mut oneofs: Vec<_> = message.oneofs().filter(is_real).collect();
        self.sort(&mut oneofs, |oneof| oneof.fields().map(|field| field.number()).min());
        for oneof in oneofs {
            let mut fields: Vec<_> = oneof.fields().collect();
            if !fields.iter().any(FieldDescriptor::is_group) {
                self.sort_fields(&mut fields);
            }
            members.push(Member::Oneof(oneof, fields.iter().map(Field::of_message).collect()));
        }
        members.extend(self.extensions(message.child_extensions()));
        self.members(members, message.child_messages().collect())?;
        self.enums(message.child_enums().collect())
    }

    fn extension_ranges(&mut self, message: &MessageDescriptor) -> Printed {
        let mut ranges: Vec<_> = message.descriptor_proto().extension_range.iter().collect();
        self.sort(&mut ranges, |range| range.start());
        for range in ranges {
            if range.options.is_some() {
                return Err(format!(
                    "{} has options on an extension range, which are not supported",
                    message.name()
                ));
            }
            self.line(&format!(
                "extensions {};",
                span(&(range.start()..=range.end() - 1), MAX_FIELD_NUMBER)
            ))?;
        }
        Ok(())
    }

    fn extensions(&self, extensions: impl Iterator<Item = ExtensionDescriptor>) -> Vec<Member> {
        let mut extensions: Vec<_> = extensions.collect();
        let extendee =
            |extension: &ExtensionDescriptor| extension.containing_message().full_name().to_owned();
        self.sort(&mut extensions, |extension| (extendee(extension), extension.number()));
        extensions
            .iter()
            .map(|field| Member::Extend(extendee(field), Field::of_extension(field).into()))
            .collect()
    }

    /// Prints the members of a scope and its messages, so that every message keeps its index.
    fn members(&mut self, members: Vec<Member>, messages: Vec<MessageDescriptor>) -> Printed {
        let mut implicit = HashSet::new();
        for declared in members.iter().flat_map(Member::declared) {
            let is_here = messages.get(index_of(declared) as usize) == Some(declared);
            if !is_here || !implicit.insert(index_of(declared)) {
                let name = declared.full_name();
                return Err(format!("the map entry or group {name} must belong to one field, beside it"));
            }
        }
        let mut explicit =
            messages.iter().filter(|message| !implicit.contains(&index_of(message))).peekable();

        // The members that declare messages trade places, where their order is not that of their messages.
        let mut declaring: Vec<_> = members.iter().filter(|member| member.index().is_some()).collect();
        declaring.sort_by_key(|member| member.index());
        let mut declaring = declaring.into_iter();
        for mut member in &members {
            if member.index().is_some() {
                member = declaring.next().unwrap_or(member);
            }
            while let Some(message) = explicit.next_if(|message| Some(index_of(message)) < member.index()) {
                self.message(message)?;
            }
            self.member(member)?;
        }
        explicit.try_for_each(|message| self.message(message))
    }

    fn message(&mut self, message: &MessageDescriptor) -> Printed {
        if message.is_map_entry() {
            return Err(format!("the map entry {} belongs to no field", message.full_name()));
        }
        self.open(&format!("message {}", message.name()))?;
        self.message_body(message)?;
        self.close()
    }

    fn member(&mut self, member: &Member) -> Printed {
        match member {
            Member::Field(field) => return self.field(field, self.label(field)),
            Member::Oneof(oneof, fields) => {
                self.open(&format!("oneof {}", oneof.name()))?;
                self.option_statements(&oneof.options())?;
                for field in fields {
                    if field.proto.label() != Label::Optional {
                        return Err(format!(
                            "a member of the oneof {} is required or repeated",
                            oneof.full_name()
                        ));
                    }
                    self.field(field, "")?;
                }
            }
            Member::Extend(extendee, field) => {
                self.open(&format!("extend .{extendee}"))?;
                self.field(field, self.label(field))?;
            }
        }
        self.close()
    }

    fn label(&self, field: &Field) -> &'static str {
        match field.proto.label() {
            Label::Repeated => "repeated ",
            Label::Required => "required ",
            Label::Optional if field.proto.proto3_optional() || self.file.syntax() == Syntax::Proto2 => {
                "optional "
            }
            Label::Optional => "",
        }
    }

    fn field(&mut self, field: &Field, label: &str) -> Printed {
        let name = field.proto.name();
        let tail = format!("= {}{}", field.proto.number(), bracket(&self.field_options(field)?));
        match field.declared() {
            None => self.line(&format!("{label}{} {name} {tail};", type_name(&field.kind))),
            Some(group) if field.is_group && group.name().to_lowercase() == name => {
                self.open(&format!("{label}group {} {tail}", group.name()))?;
                self.message_body(group)?;
                self.close()
            }
            Some(entry) if !field.is_group && field.proto.label() == Label::Repeated => {
                let key = type_name(&entry.map_entry_key_field().kind());
                let value = type_name(&entry.map_entry_value_field().kind());
                self.line(&format!("map<{key}, {value}> {name} {tail};"))
            }
            Some(other) => {
                Err(format!("the field {name} does not fit the map entry or group {}", other.name()))
            }
        }
    }

    fn field_options(&self, field: &Field) -> Result<Vec<String>, String> {
        let mut printed = Vec::new();
        match (&field.default, &field.kind) {
            (None, _) => {}
            // By its name, since several may have the number.
            (Some(_), Kind::Enum(_)) => printed.push(format!("default = {}", field.proto.default_value())),
            (Some(value), kind) => printed.push(format!("default = {}", options::literal(value, kind)?)),
        }
        if let Some(json_name) = &field.proto.json_name
            && *json_name != default_json_name(field.proto.name())
        {
            printed.push(format!("json_name = {}", quote(json_name)));
        }
        printed.extend(options::print(&field.options, self.file.package_name())?);
        Ok(printed)
    }

    fn enums(&mut self, mut enums: Vec<EnumDescriptor>) -> Printed {
        self.sort(&mut enums, |enumeration| enumeration.name().to_owned());
        for enumeration in enums {
            self.open(&format!("enum {}", enumeration.name()))?;
            self.option_statements(&enumeration.options())?;
            let names = &enumeration.enum_descriptor_proto().reserved_name;
            self.reserved(enumeration.reserved_ranges().collect(), names, i32::MAX)?;
            let mut values: Vec<_> = enumeration.values().collect();
            values.sort_by_key(|value| value.path().last().copied());
            // The first value is the default.
            self.sort(&mut values[1..], |value| value.number());
            for value in values {
                let options = options::print(&value.options(), self.file.package_name())?;
                self.line(&format!("{} = {}{};", value.name(), value.number(), bracket(&options)))?;
            }
            self.close()?;
        }
        Ok(())
    }

    fn reserved(&mut self, mut ranges: Vec<RangeInclusive<i32>>, names: &[String], max: i32) -> Printed {
        self.sort(&mut ranges, |range| *range.start());
        if !ranges.is_empty() {
            let spans: Vec<_> = ranges.iter().map(|range| span(range, max)).collect();
            self.line(&format!("reserved {};", spans.join(", ")))?;
        }
        let mut names: Vec<_> = names.iter().map(|name| quote(name)).collect();
        self.sort(&mut names, String::clone);
        if !names.is_empty() {
            self.line(&format!("reserved {};", names.join(", ")))?;
        }
        Ok(())
    }

    fn service(&mut self, service: &ServiceDescriptor) -> Printed {
        self.open(&format!("service {}", service.name()))?;
        self.option_statements(&service.options())?;
        let mut methods: Vec<_> = service.methods().collect();
        self.sort(&mut methods, |method| method.name().to_owned());
        for method in methods {
            let stream = |is_stream| if is_stream { "stream " } else { "" };
            let input = format!("{}.{}", stream(method.is_client_streaming()), method.input().full_name());
            let output = format!("{}.{}", stream(method.is_server_streaming()), method.output().full_name());
            let head = format!("rpc {}({input}) returns ({output})", method.name());
            if options::print(&method.options(), self.file.package_name())?.is_empty() {
                self.line(&format!("{head};"))?;
            } else {
                self.open(&head)?;
                self.option_statements(&method.options())?;
                self.close()?;
            }
        }
        self.close()
    }

    fn option_statements(&mut self, options: &DynamicMessage) -> Printed {
        let options = options::print(options, self.file.package_name())?;
        options.iter().try_for_each(|option| self.line(&format!("option {option};")))
    }

    fn sort<T, K: Ord>(&self, items: &mut [T], key: impl FnMut(&T) -> K) {
        if self.order == Order::Sorted {
            items.sort_by_cached_key(key);
        }
    }

    /// The library lists fields by number, whatever their declared order.
    fn sort_fields(&self, fields: &mut [FieldDescriptor]) {
        fields.sort_by_key(|field| field.path().last().copied());
        self.sort(fields, FieldDescriptor::number);
    }

    fn open(&mut self, head: &str) -> Printed {
        self.wants_gap = !self.text.ends_with("{\n");
        self.line(&format!("{head} {{"))?;
        self.depth += 1;
        Ok(())
    }

    fn close(&mut self) -> Printed {
        self.depth -= 1;
        self.wants_gap = false;
        self.line("}")?;
        self.wants_gap = true;
        Ok(())
    }

    fn line(&mut self, line: &str) -> Printed {
        if std::mem::take(&mut self.wants_gap) {
            self.text.push('\n');
        }
        self.text.extend(std::iter::repeat_n("  ", self.depth));
        self.text.push_str(line);
        self.text.push('\n');
        if self.text.len() > MAX_SCHEMA_BYTES {
            return Err(format!(
                "in the form that is stored, it has more than the limit of {MAX_SCHEMA_BYTES} bytes"
            ));
        }
        Ok(())
    }
}

/// The field's oneof, unless that only stands for proto3's `optional`.
pub(super) fn real_oneof(field: &FieldDescriptor) -> Option<OneofDescriptor> {
    field.containing_oneof().filter(|_| !field.field_descriptor_proto().proto3_optional())
}

fn type_name(kind: &Kind) -> String {
    match kind {
        Kind::Message(message) => format!(".{}", message.full_name()),
        Kind::Enum(enumeration) => format!(".{}", enumeration.full_name()),
        scalar => super::model::kind_name(scalar).to_owned(),
    }
}

fn default_json_name(name: &str) -> String {
    let mut words = name.split('_');
    let mut json_name = words.next().unwrap_or_default().to_owned();
    for word in words {
        let mut letters = word.chars();
        json_name.extend(letters.next().map(|first| first.to_ascii_uppercase()));
        json_name.extend(letters);
    }
    json_name
}

fn bracket(options: &[String]) -> String {
    if options.is_empty() { String::new() } else { format!(" [{}]", options.join(", ")) }
}

fn span(range: &RangeInclusive<i32>, max: i32) -> String {
    match (*range.start(), *range.end()) {
        (start, end) if start == end => start.to_string(),
        (start, end) if end >= max => format!("{start} to max"),
        (start, end) => format!("{start} to {end}"),
    }
}
