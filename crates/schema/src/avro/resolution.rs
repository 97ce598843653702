//! Whether a reader can read all that a writer can write, by the specification's "Schema Resolution".
//!
//! A reader picks a union's branch by its name or type alone, so nothing is ever tried and undone. Each pair of
//! types is compared once, from a queue, and that also ends recursion.

use std::collections::{HashMap, HashSet};
use std::mem::discriminant;

use super::AvroSchema;
use super::types::{Branches, Fields, Kind, Logical, Type, TypeId, list};
use crate::Incompatibility;
use crate::limits::MAX_INCOMPATIBILITIES;

/// Pairs of types, fields and symbols. Two schemas whose types pair off one to one stay well within it.
const MAX_STEPS: usize = 4_000_000;

pub(super) fn incompatibilities(reader: &AvroSchema, writer: &AvroSchema) -> Vec<Incompatibility> {
    let top =
        Pair { reader: reader.root, writer: writer.root, parent: None, step: Step::Name(reader.name()) };
    let mut resolution = Resolution {
        reader: &reader.types,
        writer: &writer.types,
        pairs: vec![top],
        seen: HashSet::from([(reader.root, writer.root)]),
        current: 0,
        steps: 0,
        found: Vec::new(),
    };
    while resolution.current < resolution.pairs.len() && resolution.found.len() < MAX_INCOMPATIBILITIES {
        if resolution.steps > MAX_STEPS {
            resolution.refuse(
                "TOO_COMPLEX",
                None,
                "The reader and the writer take too long to compare.".to_owned(),
            );
            break;
        }
        resolution.compare();
        resolution.current += 1;
    }
    resolution.found
}

#[derive(Clone, Copy)]
struct Pair<'a> {
    reader: TypeId,
    writer: TypeId,
    /// The pair that first led to this one.
    parent: Option<usize>,
    step: Step<'a>,
}

#[derive(Clone, Copy)]
enum Step<'a> {
    Name(&'a str),
    Items,
    Values,
    Branch,
}

struct Resolution<'a> {
    reader: &'a [Type],
    writer: &'a [Type],
    pairs: Vec<Pair<'a>>,
    seen: HashSet<(TypeId, TypeId)>,
    /// The pairs before this one have been compared.
    current: usize,
    steps: usize,
    found: Vec<Incompatibility>,
}

impl<'a> Resolution<'a> {
    fn compare(&mut self) {
        let pair = self.pairs[self.current];
        let reader = &self.reader[pair.reader];
        let writer = &self.writer[pair.writer];
        match (&reader.kind, &writer.kind) {
            (_, Kind::Union(branches)) => {
                for branch in branches.values() {
                    self.enqueue(pair.reader, branch.type_id, Step::Branch);
                }
            }
            (Kind::Union(branches), _) => match self.branch_for(branches, writer) {
                Some(branch) => self.enqueue(branch, pair.writer, Step::Branch),
                None => {
                    let description =
                        format!("The reader's union {reader} has no branch for the writer's {writer}.");
                    self.refuse("MISSING_UNION_BRANCH", None, description);
                }
            },
            _ if same_kind(reader, writer) || promotes(reader, writer) => self.compare_alike(reader, writer),
            _ => {
                let description = format!("The reader's {reader} cannot read the writer's {writer}.");
                self.refuse("TYPE_MISMATCH", None, description);
            }
        }
    }

    fn compare_alike(&mut self, reader: &'a Type, writer: &'a Type) {
        if reader.is_named() && !answers_to(reader, writer) {
            let description = format!("The reader's {reader} has no alias for the writer's {writer}.");
            self.refuse("NAME_MISMATCH", None, description);
        }
        if !keeps_meaning(reader.logical, writer.logical) {
            let description = format!("The reader's {reader} would misread the writer's {writer}.");
            self.refuse("LOGICAL_TYPE_MISMATCH", None, description);
        }
        match (&reader.kind, &writer.kind) {
            (Kind::Record(read), Kind::Record(written)) => self.compare_fields(read, written),
            (Kind::Array(read), Kind::Array(written)) => self.enqueue(*read, *written, Step::Items),
            (Kind::Map(read), Kind::Map(written)) => self.enqueue(*read, *written, Step::Values),
            (Kind::Fixed(read), Kind::Fixed(written)) if read != written => {
                let description =
                    format!("The reader's {reader} has {read} bytes, and the writer's has {written}.");
                self.refuse("FIXED_SIZE_MISMATCH", None, description);
            }
            (Kind::Enum { symbols: read, has_default: false }, Kind::Enum { symbols: written, .. }) => {
                self.steps += written.len();
                let missing = list(written.difference(read));
                if !missing.is_empty() {
                    let description =
                        format!("The reader's {reader} has no default, and lacks the writer's {missing}.");
                    self.refuse("MISSING_ENUM_SYMBOLS", None, description);
                }
            }
            _ => {}
        }
    }

    /// Libraries differ on whether a field's name or an alias comes first, so both must work.
    fn compare_fields(&mut self, read: &'a Fields, written: &'a Fields) {
        let mut renamed_to = HashMap::new();
        for (name, field) in read {
            self.steps += 1 + field.aliases.len();
            renamed_to.extend(field.aliases.iter().map(|alias| (alias, name)));
        }
        for (name, field) in read {
            let mut has_value = field.default.is_some();
            for source_name in field.aliases.iter().chain([name]) {
                if let Some(source) = written.get(source_name) {
                    has_value |= renamed_to.get(source_name).is_none_or(|&target| target == name);
                    self.enqueue(field.type_id, source.type_id, Step::Name(name));
                }
            }
            if !has_value {
                let why = match renamed_to.get(name).filter(|_| written.contains_key(name)) {
                    Some(target) => format!("an alias gives the writer's field to `{target}`"),
                    None => "the writer lacks it".to_owned(),
                };
                let description = format!("The reader's field `{name}` has no default, and {why}.");
                self.refuse("READER_FIELD_MISSING_DEFAULT_VALUE", Some(name), description);
            }
        }
    }

    /// The branch with the writer's name, or else the first that answers to it, or that it is promoted to.
    fn branch_for(&mut self, branches: &Branches, writer: &Type) -> Option<TypeId> {
        let same_name = branches.get(&writer.name).map(|branch| branch.type_id);
        same_name.filter(|&id| same_kind(&self.reader[id], writer)).or_else(|| {
            self.steps += branches.len();
            branches.values().map(|branch| branch.type_id).find(|&id| {
                let reader = &self.reader[id];
                promotes(reader, writer) || (same_kind(reader, writer) && answers_to(reader, writer))
            })
        })
    }

    fn enqueue(&mut self, reader: TypeId, writer: TypeId, step: Step<'a>) {
        self.steps += 1;
        if self.seen.insert((reader, writer)) {
            self.pairs.push(Pair { reader, writer, parent: Some(self.current), step });
        }
    }

    fn refuse(&mut self, rule: &'static str, field: Option<&str>, description: String) {
        if self.found.len() == MAX_INCOMPATIBILITIES {
            return;
        }
        let mut steps = Vec::from_iter(field.map(Step::Name));
        let mut next = Some(self.current);
        while let Some(index) = next {
            steps.push(self.pairs[index].step);
            next = self.pairs[index].parent;
        }
        let mut path = String::new();
        for step in steps.into_iter().rev() {
            match step {
                Step::Name(name) if path.is_empty() => path.push_str(name),
                Step::Name(name) => path.extend([".", name]),
                Step::Items => path.push_str("[]"),
                Step::Values => path.push_str(".*"),
                Step::Branch => {}
            }
        }
        self.found.push(Incompatibility { rule, path, description });
    }
}

fn same_kind(reader: &Type, writer: &Type) -> bool {
    discriminant(&reader.kind) == discriminant(&writer.kind)
}

fn answers_to(reader: &Type, writer: &Type) -> bool {
    reader.short_name() == writer.short_name() || reader.aliases.contains(&writer.name)
}

fn promotes(reader: &Type, writer: &Type) -> bool {
    matches!(
        (&writer.kind, &reader.kind),
        (Kind::Int, Kind::Long | Kind::Float | Kind::Double)
            | (Kind::Long, Kind::Float | Kind::Double)
            | (Kind::Float, Kind::Double)
            | (Kind::String, Kind::Bytes)
            | (Kind::Bytes, Kind::String)
    )
}

/// No library converts between logical types: it takes the writer's number for one in the reader's unit or scale.
fn keeps_meaning(reader: Option<Logical>, writer: Option<Logical>) -> bool {
    match (reader, writer) {
        (Some(Logical::Decimal(read)), Some(Logical::Decimal(written))) => {
            read.scale == written.scale && read.precision >= written.precision
        }
        (Some(Logical::Decimal(_)), _) | (_, Some(Logical::Decimal(_))) => false,
        (Some(read), Some(written)) => read == written,
        // Saying what a long has always meant, or no longer saying it, changes no value.
        (None, _) | (_, None) => true,
    }
}
