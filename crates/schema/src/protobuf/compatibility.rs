//! Whether a reader can decode all that a writer encodes. Messages pair up by name, and fields by number.

use std::collections::{BTreeMap, HashSet};

use prost_reflect::Kind;

use super::model::{Field, Message, Model, kind_name};
use super::wire::WireType;
use crate::Incompatibility;
use crate::limits::MAX_INCOMPATIBILITIES;

pub(super) fn compare(reader: &Model, writer: &Model) -> Vec<Incompatibility> {
    if reader.package != writer.package {
        return vec![Incompatibility {
            rule: "PACKAGE_CHANGED",
            path: "package".to_owned(),
            description: format!(
                "The reader's package is {:?}, and the writer's is {:?}.",
                reader.package, writer.package
            ),
        }];
    }
    let mut comparison =
        Comparison { reader, writer, pairs: Vec::new(), paired: HashSet::new(), found: Vec::new() };
    for written in writer.messages.iter().filter(|message| message.is_declared) {
        match reader.find(written.descriptor.full_name()).filter(|message| message.is_declared) {
            Some(read) => comparison.pair(read, written, None, written.name()),
            None => {
                let description =
                    format!("The writer has the message {}, and the reader lacks it.", written.name());
                comparison.report("MESSAGE_REMOVED", None, written.name(), description);
            }
        }
    }
    // A queue, since a chain of message types may be far longer than the stack is deep.
    let mut next = 0;
    while next < comparison.pairs.len() && comparison.found.len() < MAX_INCOMPATIBILITIES {
        comparison.messages(next);
        next += 1;
    }
    comparison.found
}

#[derive(Clone, Copy)]
struct Pair<'a> {
    read: &'a Message,
    written: &'a Message,
    /// The pair whose field led here.
    parent: Option<usize>,
    /// Of that field, or else of the message.
    name: &'a str,
}

struct Comparison<'a> {
    reader: &'a Model,
    writer: &'a Model,
    pairs: Vec<Pair<'a>>,
    paired: HashSet<(&'a str, &'a str)>,
    found: Vec<Incompatibility>,
}

impl<'a> Comparison<'a> {
    fn pair(&mut self, read: &'a Message, written: &'a Message, parent: Option<usize>, name: &'a str) {
        if self.paired.insert((read.descriptor.full_name(), written.descriptor.full_name())) {
            self.pairs.push(Pair { read, written, parent, name });
        }
    }

    fn messages(&mut self, pair: usize) {
        let Pair { read, written, .. } = self.pairs[pair];
        for field in &read.fields {
            let counterpart = written.field(field.number);
            if field.is_required() && !counterpart.is_some_and(Field::is_required) {
                let description =
                    format!("The reader requires field {}, and the writer may omit it.", field.number);
                self.report("REQUIRED_FIELD_ADDED", Some(pair), &field.name, description);
            }
            if let Some(counterpart) = counterpart {
                self.fields(pair, field, counterpart);
            }
        }
        self.removed_fields(pair);
        self.merged_oneofs(pair);
    }

    fn removed_fields(&mut self, pair: usize) {
        let Pair { read, written, .. } = self.pairs[pair];
        // A oneof may go as a whole.
        let surviving = written.fields.iter().filter(|field| read.field(field.number).is_some());
        let kept_oneofs: HashSet<_> =
            surviving.chain(&read.fields).filter_map(|field| field.oneof.as_ref()).collect();
        for field in written.fields.iter().filter(|field| read.field(field.number).is_none()) {
            let number = field.number;
            if field.is_required() {
                let description = format!("The writer requires field {number}, and the reader lacks it.");
                self.report("REQUIRED_FIELD_REMOVED", Some(pair), &field.name, description);
            } else if let Some(oneof) = field.oneof.as_ref().filter(|oneof| kept_oneofs.contains(oneof)) {
                let description =
                    format!("The writer's oneof {oneof} has field {number}, and the reader lacks it.");
                self.report("ONEOF_FIELD_REMOVED", Some(pair), &field.name, description);
            }
        }
    }

    /// Finds each oneof of the reader with members that the writer may set together.
    fn merged_oneofs(&mut self, pair: usize) {
        let Pair { read, written, .. } = self.pairs[pair];
        let mut oneofs: BTreeMap<&str, Vec<&Field>> = BTreeMap::new();
        for field in &read.fields {
            if let (Some(oneof), Some(counterpart)) = (&field.oneof, written.field(field.number)) {
                oneofs.entry(oneof).or_default().push(counterpart);
            }
        }
        for (oneof, members) in oneofs {
            let first = members[0];
            let is_independent = |other: &&&Field| other.oneof.is_none() || other.oneof != first.oneof;
            let Some(second) = members[1..].iter().find(is_independent) else { continue };
            let moved = members.iter().filter(|member| member.oneof.is_none()).count();
            let rule =
                if moved > 1 { "MULTIPLE_FIELDS_MOVED_TO_ONEOF" } else { "FIELD_MOVED_TO_EXISTING_ONEOF" };
            let description = format!(
                "The writer may set both {} and {}, and the reader's oneof {oneof} keeps only one.",
                first.name, second.name
            );
            self.report(rule, Some(pair), oneof, description);
        }
    }

    fn fields(&mut self, pair: usize, read: &'a Field, written: &'a Field) {
        if let Some(rule) = broken_type_rule(read, written) {
            let description = format!(
                "Field {} is {} for the reader, and {} for the writer.",
                read.number,
                describe_type(read),
                describe_type(written)
            );
            return self.report(rule, Some(pair), &read.name, description);
        }
        // A reader of one number cannot take a packed list. A reader of a list can take one number.
        if read.is_numeric() && written.is_repeated() && !read.is_repeated() {
            let description =
                format!("Field {} is repeated for the writer, and not for the reader.", read.number);
            self.report("FIELD_NUMERIC_LABEL_CHANGED", Some(pair), &read.name, description);
        }
        if read.is_required() && read.is_closed_enum() && !names_every_value(read, written) {
            let description = format!(
                "The writer may give field {} a value that the reader's enum lacks, and the reader requires one.",
                read.number
            );
            self.report("ENUM_CONST_REMOVED", Some(pair), &read.name, description);
        }
        if let (Some(read_type), Some(written_type)) =
            (self.reader.type_of(read), self.writer.type_of(written))
        {
            self.pair(read_type, written_type, Some(pair), &read.name);
        }
    }

    fn report(&mut self, rule: &'static str, mut parent: Option<usize>, name: &str, description: String) {
        if self.found.len() == MAX_INCOMPATIBILITIES {
            return;
        }
        let mut names = vec![name];
        while let Some(pair) = parent {
            names.push(self.pairs[pair].name);
            parent = self.pairs[pair].parent;
        }
        names.reverse();
        self.found.push(Incompatibility { rule, path: names.join("."), description });
    }
}

fn broken_type_rule(read: &Field, written: &Field) -> Option<&'static str> {
    match (&read.kind, &written.kind) {
        _ if read.is_map != written.is_map => Some("FIELD_KIND_CHANGED"),
        // An entry type is named after its field, which may be renamed.
        _ if read.is_map => None,
        (Kind::Message(_), Kind::Message(_)) if read.wire_type != written.wire_type => {
            Some("FIELD_KIND_CHANGED")
        }
        (Kind::Message(read), Kind::Message(written)) => {
            (read.full_name() != written.full_name()).then_some("FIELD_NAMED_TYPE_CHANGED")
        }
        (Kind::Message(_), _) | (_, Kind::Message(_)) => Some("FIELD_KIND_CHANGED"),
        // Not the reverse, since bytes need not be UTF-8.
        (Kind::Bytes, Kind::String) => None,
        (read, written) => {
            (scalar_group(read) != scalar_group(written)).then_some("FIELD_SCALAR_KIND_CHANGED")
        }
    }
}

/// One type for all those that share an encoding.
fn scalar_group(kind: &Kind) -> &Kind {
    match kind {
        Kind::Int32 | Kind::Uint32 | Kind::Uint64 | Kind::Bool | Kind::Enum(_) => &Kind::Int64,
        Kind::Sint32 => &Kind::Sint64,
        Kind::Sfixed32 => &Kind::Fixed32,
        Kind::Sfixed64 => &Kind::Fixed64,
        other => other,
    }
}

fn names_every_value(read: &Field, written: &Field) -> bool {
    match (&read.kind, &written.kind) {
        (Kind::Enum(known), Kind::Enum(sent)) if written.is_closed_enum() => {
            sent.values().all(|value| known.get_value(value.number()).is_some())
        }
        _ => false,
    }
}

fn describe_type(field: &Field) -> String {
    match field.wire_type {
        _ if field.is_map => "a map".to_owned(),
        WireType::StartGroup => format!("the group {}", kind_name(&field.kind)),
        _ => kind_name(&field.kind).to_owned(),
    }
}
