//! What `prost-reflect` takes on trust in a file, and would panic on or be slow with.

use std::collections::HashSet;

use prost_reflect::DescriptorPool;
use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::{
    DescriptorProto, EnumDescriptorProto, FieldDescriptorProto, FileDescriptorProto, UninterpretedOption,
};

use super::builtin;
use crate::limits::MAX_SCHEMA_DEPTH;

/// Neither `protoc` nor `protox` reads text that nests deeper.
const MAX_MESSAGE_DEPTH: usize = MAX_SCHEMA_DEPTH - 1;
/// Of a name with its package and the messages around it. Each definition holds a copy of those.
const MAX_NAME_BYTES: usize = 512;
/// Of one message or enum. Each field is compared with each range.
const MAX_RANGES: usize = 1_000;
const MAX_ENUM_VALUES: usize = 10_000;
/// As in `(a).b.c`, where each part nests the value once more.
const MAX_OPTION_NAME_PARTS: usize = 16;

pub(super) fn too_deep() -> String {
    format!("it nests deeper than the limit of {MAX_MESSAGE_DEPTH} levels")
}

/// Validates a file. In text, it also mends what only Confluent's lenient parser accepts.
pub(super) fn prepare(file: &mut FileDescriptorProto, is_text: bool) -> Result<(), String> {
    let mut walk = Walk { is_text, is_proto3: file.syntax() == "proto3", uses_meta: false };
    let mut package = String::new();
    if !file.package().is_empty() {
        for part in file.package().split('.') {
            package = qualify(&package, part)?;
        }
    }
    walk.options(file.options.as_mut().map(|options| &mut options.uninterpreted_option))?;
    for message in &mut file.message_type {
        walk.message(message, &package, 1)?;
    }
    for enumeration in &mut file.enum_type {
        walk.enumeration(enumeration, &package)?;
    }
    for extension in &mut file.extension {
        walk.field(extension, &package)?;
    }
    for service in &mut file.service {
        let name = qualify(&package, service.name())?;
        walk.options(service.options.as_mut().map(|options| &mut options.uninterpreted_option))?;
        for method in &mut service.method {
            qualify(&name, method.name())?;
            walk.options(method.options.as_mut().map(|options| &mut options.uninterpreted_option))?;
        }
    }
    let imports_meta = file.dependency.iter().any(|path| path.ends_with("meta.proto"));
    if walk.uses_meta && !imports_meta && package != "confluent" {
        file.dependency.push(builtin::META_PATH.to_owned());
    }
    if file.public_dependency.len().max(file.weak_dependency.len()) > file.dependency.len() {
        return Err("it has more public or weak imports than imports".to_owned());
    }
    Ok(())
}

fn qualify(scope: &str, name: &str) -> Result<String, String> {
    if scope.len() + name.len() >= MAX_NAME_BYTES {
        return Err(format!("a full name is longer than the limit of {MAX_NAME_BYTES} bytes"));
    }
    let starts_well = name.starts_with(|first: char| !first.is_ascii_digit());
    if !starts_well || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
        return Err(format!("{name:?} is not a valid name"));
    }
    Ok(if scope.is_empty() { name.to_owned() } else { format!("{scope}.{name}") })
}

struct Walk {
    is_text: bool,
    is_proto3: bool,
    uses_meta: bool,
}

impl Walk {
    fn message(&mut self, message: &mut DescriptorProto, scope: &str, depth: usize) -> Result<(), String> {
        let name = qualify(scope, message.name())?;
        self.options(message.options.as_mut().map(|options| &mut options.uninterpreted_option))?;
        if interpret_map_entry(message) {
            check_map_entry(message, &name)?;
        } else if depth > MAX_MESSAGE_DEPTH {
            return Err(too_deep());
        }
        check_ranges(&name, message.reserved_range.len() + message.extension_range.len())?;
        check_redefined_options(message, &name)?;
        let reserved: HashSet<_> = message.reserved_name.iter().map(String::as_str).collect();
        for field in &mut message.field {
            if reserved.contains(field.name()) {
                return Err(format!("the field {name}.{} has a reserved name", field.name()));
            }
            self.field(field, &name)?;
        }
        for extension in &mut message.extension {
            self.field(extension, &name)?;
        }
        for oneof in &mut message.oneof_decl {
            qualify(&name, oneof.name())?;
            self.options(oneof.options.as_mut().map(|options| &mut options.uninterpreted_option))?;
        }
        for range in &mut message.extension_range {
            self.options(range.options.as_mut().map(|options| &mut options.uninterpreted_option))?;
        }
        let reserved = message.reserved_range.iter().map(|range| (range.start(), range.end()));
        let extended = message.extension_range.iter().map(|range| (range.start(), range.end()));
        if reserved.chain(extended).any(|(start, end)| start < 1 || end <= start) {
            return Err(format!("{name} has a range of field numbers that is empty or starts below 1"));
        }
        for enumeration in &mut message.enum_type {
            self.enumeration(enumeration, &name)?;
        }
        message.nested_type.iter_mut().try_for_each(|nested| self.message(nested, &name, depth + 1))
    }

    fn field(&mut self, field: &mut FieldDescriptorProto, scope: &str) -> Result<(), String> {
        qualify(scope, field.name())?;
        // Within a package such as `io.confluent.shop`, the name would be looked for under `io`.
        if let Some(name) = &mut field.type_name
            && matches!(name.as_str(), "confluent.type.Decimal" | "confluent.type.Variant")
        {
            name.insert(0, '.');
        }
        self.options(field.options.as_mut().map(|options| &mut options.uninterpreted_option))
    }

    fn enumeration(&mut self, enumeration: &mut EnumDescriptorProto, scope: &str) -> Result<(), String> {
        let name = qualify(scope, enumeration.name())?;
        check_ranges(&name, enumeration.reserved_range.len())?;
        match enumeration.value.first() {
            None => return Err(format!("the enum {name} has no values")),
            Some(first) if self.is_proto3 && first.number() != 0 => {
                return Err(format!("the first value of the enum {name} must be 0 in proto3"));
            }
            Some(_) => {}
        }
        if enumeration.value.len() > MAX_ENUM_VALUES {
            return Err(format!("the enum {name} has more values than the limit of {MAX_ENUM_VALUES}"));
        }
        for value in &mut enumeration.value {
            qualify(scope, value.name())?;
            self.options(value.options.as_mut().map(|options| &mut options.uninterpreted_option))?;
        }
        self.options(enumeration.options.as_mut().map(|options| &mut options.uninterpreted_option))
    }

    fn options(&mut self, options: Option<&mut Vec<UninterpretedOption>>) -> Result<(), String> {
        for option in options.into_iter().flatten() {
            if !self.is_text {
                return Err("the descriptor has options that its compiler left uninterpreted".to_owned());
            }
            if option.name.len() > MAX_OPTION_NAME_PARTS {
                return Err(format!(
                    "an option's name has more parts than the limit of {MAX_OPTION_NAME_PARTS}"
                ));
            }
            if let Some(first) = option.name.first_mut()
                && builtin::is_meta_option(&first.name_part)
            {
                first.name_part.insert(0, '.');
                self.uses_meta = true;
            }
        }
        Ok(())
    }
}

fn check_ranges(name: &str, count: usize) -> Result<(), String> {
    if count > MAX_RANGES {
        return Err(format!("{name} has more reserved and extension ranges than the limit of {MAX_RANGES}"));
    }
    Ok(())
}

/// Java's serializer spells a map as a message with `option map_entry = true`. Returns whether this is an entry.
fn interpret_map_entry(message: &mut DescriptorProto) -> bool {
    let Some(options) = &mut message.options else { return false };
    let position = options.uninterpreted_option.iter().position(|option| {
        let is_named =
            matches!(&option.name[..], [only] if only.name_part == "map_entry" && !only.is_extension);
        is_named && option.identifier_value() == "true"
    });
    if let Some(position) = position {
        options.uninterpreted_option.remove(position);
        options.map_entry = Some(true);
    }
    options.map_entry()
}

fn check_map_entry(entry: &DescriptorProto, name: &str) -> Result<(), String> {
    let is_plain = |field: &FieldDescriptorProto| {
        field.label() == Label::Optional && field.r#type != Some(Type::Group.into())
    };
    let is_key = |field: &FieldDescriptorProto| {
        field.type_name().is_empty() && !matches!(field.r#type(), Type::Double | Type::Float | Type::Bytes)
    };
    let has_fields = match &entry.field[..] {
        [key, value] => {
            (key.number(), value.number()) == (1, 2) && is_key(key) && is_plain(key) && is_plain(value)
        }
        _ => false,
    };
    if has_fields && entry.nested_type.is_empty() && entry.enum_type.is_empty() && entry.extension.is_empty()
    {
        return Ok(());
    }
    Err(format!(
        "the map entry {name} must have only a key = 1, of an integer, bool or string type, and a value = 2"
    ))
}

/// A client may register `descriptor.proto` itself. The library reads options by both that and its own copy.
fn check_redefined_options(message: &DescriptorProto, name: &str) -> Result<(), String> {
    if !(name.starts_with("google.protobuf.") && name.ends_with("Options")) {
        return Ok(());
    }
    let Some(standard) = DescriptorPool::global().get_message_by_name(name) else { return Ok(()) };
    for known in &standard.descriptor_proto().field {
        let number = known.number();
        let differs = |field: &FieldDescriptorProto| {
            let simple_name =
                |field: &FieldDescriptorProto| field.type_name().rsplit('.').next().map(str::to_owned);
            let has_type = field.r#type.is_none() || field.r#type == known.r#type;
            !has_type || field.label() != known.label() || simple_name(field) != simple_name(known)
        };
        let is_changed = message.field.iter().any(|field| field.number() == number && differs(field));
        let is_opened =
            message.extension_range.iter().any(|range| (range.start()..range.end()).contains(&number));
        if is_changed || is_opened {
            return Err(format!("{name} changes the standard option {}", known.name()));
        }
    }
    Ok(())
}
