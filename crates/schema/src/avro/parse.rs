//! Reads a schema into its types, and rewrites it in the form that is stored.
//!
//! That form is the one Java's `Schema.toString` gives, but with custom properties sorted.

use std::collections::HashMap;

use indexmap::IndexSet;

use super::MAX_JSON_DEPTH;
use super::decimal::Decimal;
use super::encode::{Budget, Source, encode};
use super::types::{Branch, Branches, Field, Fields, Kind, Logical, Shape, Type, TypeId, Types, split_name};
use crate::limits::{MAX_RESOLVED_BYTES, MAX_SCHEMA_DEPTH};
use crate::tree::{Object, Tree, shorten};

/// Every type within a namespace has a copy of it.
const MAX_NAME_BYTES: usize = 1000;

const RECORD_KEYS: &[&str] = &["type", "name", "namespace", "doc", "fields"];
const ENUM_KEYS: &[&str] = &["type", "name", "namespace", "doc", "symbols", "default"];
const FIXED_KEYS: &[&str] = &["type", "name", "namespace", "doc", "size"];
const FIELD_KEYS: &[&str] = &["name", "type", "doc", "default", "order", "aliases"];
const UNNAMED_KEYS: &[&str] = &["type", "items", "values"];

pub(super) struct Parser {
    types: Types,
    /// The primitives, and the named types so far by their full names.
    by_name: HashMap<String, TypeId>,
    /// The top type and the fields that lead to what is being parsed. After an error, it says where that was.
    path: Vec<String>,
    /// Defaults wait for the end of the document, since one may be of a record that is not complete yet.
    defaults: Vec<PendingDefault>,
    /// Why the last document's first invalid default is that. Its field counts as having none.
    pub(super) invalid_default: Option<String>,
    budget: Budget,
}

struct PendingDefault {
    record: TypeId,
    field: usize,
    value: Tree,
}

/// What encloses a type.
#[derive(Clone, Copy)]
struct Scope<'a> {
    namespace: &'a str,
    depth: usize,
}

impl<'a> Scope<'a> {
    fn enter(self, namespace: &'a str) -> Result<Self, String> {
        if self.depth == MAX_SCHEMA_DEPTH {
            return Err(format!("types nest more than {MAX_SCHEMA_DEPTH} deep"));
        }
        Ok(Self { namespace, depth: self.depth + 1 })
    }
}

impl Parser {
    pub(super) fn new() -> Self {
        let names = ["null", "boolean", "int", "long", "float", "double", "bytes", "string"];
        let types: Types = names.into_iter().filter_map(primitive).collect();
        let by_name = types.iter().enumerate().map(|(id, primitive)| (primitive.name.clone(), id)).collect();
        let budget = Budget::for_json(MAX_RESOLVED_BYTES / 32);
        Self { types, by_name, path: Vec::new(), defaults: Vec::new(), invalid_default: None, budget }
    }

    pub(super) fn into_types(self) -> Types {
        self.types
    }

    /// Gives the top type and the stored form. Later documents may use the names that this one defines.
    pub(super) fn document(&mut self, text: &str) -> Result<(TypeId, Tree), String> {
        let mut tree = Tree::parse(text, MAX_JSON_DEPTH)?;
        tree.sort_keys();
        self.path.clear();
        let root = self.schema(&mut tree, Scope { namespace: "", depth: 0 }).map_err(|error| {
            if self.path.is_empty() { error } else { format!("{}: {error}", self.path.join(".")) }
        })?;
        self.invalid_default = None;
        for default in std::mem::take(&mut self.defaults) {
            match self.encode_default(&default) {
                Err(fault) if !self.budget.is_spent => drop(self.invalid_default.get_or_insert(fault)),
                outcome => outcome?,
            }
        }
        Ok((root, tree))
    }

    fn schema(&mut self, tree: &mut Tree, scope: Scope<'_>) -> Result<TypeId, String> {
        match tree {
            Tree::String(name) => self.reference(name, scope),
            Tree::Array(branches) => self.union(branches, scope),
            Tree::Object(object) => {
                let id = self.object(object, scope)?;
                if object.len() == 1 {
                    *tree = object[0].clone();
                }
                Ok(id)
            }
            other => Err(format!("a type is a name, an object or an array, and this is {}", other.brief())),
        }
    }

    /// Finds a type, and rewrites its name as the shortest that finds it.
    fn reference(&self, name: &mut String, scope: Scope<'_>) -> Result<TypeId, String> {
        let Some(id) = self.find(name, scope) else {
            return Err(format!(
                "the type `{}` is not defined before this, nor by a reference",
                shorten(name)
            ));
        };
        let found = &self.types[id];
        let is_keyword = |name| matches!(name, "record" | "error" | "enum" | "fixed" | "array" | "map");
        let mut spellings = [found.short_name(), &found.name].into_iter();
        if let Some(shortest) =
            spellings.find(|&name| !is_keyword(name) && self.find(name, scope) == Some(id))
        {
            *name = shortest.to_owned();
        }
        Ok(id)
    }

    /// As in Java, a bare name that the namespace lacks may be that of a type with no namespace.
    fn find(&self, name: &str, scope: Scope<'_>) -> Option<TypeId> {
        self.by_name.get(&qualify(name, scope.namespace)).or_else(|| self.by_name.get(name)).copied()
    }

    fn object(&mut self, object: &mut Object, scope: Scope<'_>) -> Result<TypeId, String> {
        let mut keyword = string(object, "type")?.to_owned();
        let (id, leading_keys) = match keyword.as_str() {
            "record" | "error" => (self.record(object, scope)?, RECORD_KEYS),
            "enum" => {
                let kind = enumeration(object)?;
                (self.define(object, kind, scope)?, ENUM_KEYS)
            }
            "fixed" => {
                let size = required(object, "size")?.as_usize().filter(|&size| i32::try_from(size).is_ok());
                let size = size.ok_or("`size` must be a number of bytes")?;
                (self.define(object, Kind::Fixed(size), scope)?, FIXED_KEYS)
            }
            "array" => {
                let items = self.schema(required(object, "items")?, scope.enter(scope.namespace)?)?;
                (self.add(Type::new("array", Kind::Array(items))), UNNAMED_KEYS)
            }
            "map" => {
                let values = self.schema(required(object, "values")?, scope.enter(scope.namespace)?)?;
                (self.add(Type::new("map", Kind::Map(values))), UNNAMED_KEYS)
            }
            name => match primitive(name) {
                Some(primitive) => (self.add(primitive), UNNAMED_KEYS),
                None => {
                    let id = self.reference(&mut keyword, scope)?;
                    object["type"] = Tree::String(keyword);
                    arrange(object, UNNAMED_KEYS);
                    return Ok(id);
                }
            },
        };
        self.types[id].logical = logical(object, &self.types[id].kind);
        arrange(object, leading_keys);
        Ok(id)
    }

    fn add(&mut self, new: Type) -> TypeId {
        self.types.push(new);
        self.types.len() - 1
    }

    /// Adds a named type. Its namespace is then written only where it is not the enclosing one.
    fn define(&mut self, object: &mut Object, kind: Kind, scope: Scope<'_>) -> Result<TypeId, String> {
        let namespace = match object.get("namespace") {
            None | Some(Tree::Null) => scope.namespace,
            Some(_) => string(object, "namespace")?,
        };
        let full_name = qualify(string(object, "name")?, namespace);
        let (namespace, name) = split_name(&full_name);
        check_name(name)?;
        check_namespace(namespace)?;
        if primitive(name).is_some() {
            return Err(format!("`{name}` is a primitive type, and cannot name another"));
        }
        if self.by_name.contains_key(&full_name) {
            return Err(format!("the type `{full_name}` is defined twice"));
        }
        object["name"] = name.into();
        object.shift_remove("namespace");
        if namespace != scope.namespace {
            object.insert("namespace".to_owned(), namespace.into());
        }

        let aliases: IndexSet<_> =
            strings(object, "aliases")?.iter().map(|alias| qualify(alias, namespace)).collect();
        if !aliases.is_empty() {
            object["aliases"] = Tree::Array(aliases.iter().map(|alias| relative(alias, namespace)).collect());
        }
        if self.path.is_empty() {
            self.path.push(name.to_owned());
        }
        let id = self.add(Type { aliases, ..Type::new(&full_name, kind) });
        self.by_name.insert(full_name, id);
        Ok(id)
    }

    fn record(&mut self, object: &mut Object, scope: Scope<'_>) -> Result<TypeId, String> {
        let record = self.define(object, Kind::Record(Fields::new()), scope)?;
        let namespace = split_name(&self.types[record].name).0.to_owned();
        let scope = scope.enter(&namespace)?;
        let Tree::Array(declared) = required(object, "fields")? else {
            return Err("`fields` must be an array".to_owned());
        };
        let mut fields = Fields::new();
        for (index, declaration) in declared.iter_mut().enumerate() {
            let Tree::Object(declaration) = declaration else {
                return Err(format!("a field must be an object, and this is {}", declaration.brief()));
            };
            let name = string(declaration, "name")?.to_owned();
            check_name(&name)?;
            if fields.contains_key(&name) {
                return Err(format!("the field `{name}` is defined twice"));
            }
            self.path.push(name.clone());
            fields.insert(name, self.field(declaration, scope)?);
            self.path.pop();
            if let Some(value) = declaration.get("default") {
                self.defaults.push(PendingDefault { record, field: index, value: value.clone() });
            }
        }
        self.types[record].kind = Kind::Record(fields);
        Ok(record)
    }

    fn field(&mut self, declaration: &mut Object, scope: Scope<'_>) -> Result<Field, String> {
        let type_id = self.schema(required(declaration, "type")?, scope)?;
        if declaration.contains_key("order") {
            let order = string(declaration, "order")?.to_ascii_lowercase();
            if !matches!(order.as_str(), "ascending" | "descending" | "ignore") {
                return Err("`order` must be ascending, descending or ignore".to_owned());
            }
        }
        arrange(declaration, FIELD_KEYS);
        Ok(Field { type_id, aliases: strings(declaration, "aliases")?, default: None })
    }

    fn union(&mut self, declared: &mut [Tree], scope: Scope<'_>) -> Result<TypeId, String> {
        let mut branches = Branches::new();
        let mut with_shape = [0; Shape::Object as usize + 1];
        for declaration in declared {
            if matches!(declaration, Tree::Array(_)) {
                return Err("a union cannot be a branch of a union".to_owned());
            }
            let type_id = self.schema(declaration, scope)?;
            let branch = &self.types[type_id];
            if branches.insert(branch.name.clone(), Branch { type_id, ambiguous: false }).is_some() {
                return Err(format!("the union has `{}` twice", branch.name));
            }
            with_shape[branch.shape() as usize] += 1;
        }
        for branch in branches.values_mut() {
            branch.ambiguous = with_shape[self.types[branch.type_id].shape() as usize] > 1;
        }
        Ok(self.add(Type::new("union", Kind::Union(branches))))
    }

    fn encode_default(&mut self, default: &PendingDefault) -> Result<(), String> {
        let record = &self.types[default.record];
        let Kind::Record(fields) = &record.kind else { unreachable!("only a record has fields") };
        let (name, field) = fields.get_index(default.field).expect("the record is complete");
        let bytes = encode(&self.types, field.type_id, &default.value, Source::Default, &mut self.budget)
            .map_err(|fault| {
                format!("the default of {}", fault.in_field(name).within(record.short_name()))
            })?;
        if let Kind::Record(fields) = &mut self.types[default.record].kind {
            fields[default.field].default = Some(bytes);
        }
        Ok(())
    }
}

fn primitive(name: &str) -> Option<Type> {
    let kind = match name {
        "null" => Kind::Null,
        "boolean" => Kind::Boolean,
        "int" => Kind::Int,
        "long" => Kind::Long,
        "float" => Kind::Float,
        "double" => Kind::Double,
        "bytes" => Kind::Bytes,
        "string" => Kind::String,
        _ => return None,
    };
    Some(Type::new(name, kind))
}

fn enumeration(object: &mut Object) -> Result<Kind, String> {
    required(object, "symbols")?;
    let mut symbols = IndexSet::new();
    for symbol in strings(object, "symbols")? {
        check_name(&symbol)?;
        if let Some(repeated) = symbols.replace(symbol) {
            return Err(format!("the symbol `{repeated}` is defined twice"));
        }
    }
    let has_default = match object.get("default") {
        None | Some(Tree::Null) => false,
        Some(Tree::String(symbol)) if symbols.contains(symbol) => true,
        Some(other) => return Err(format!("the enum's default {} is not one of its symbols", other.brief())),
    };
    Ok(Kind::Enum { symbols, has_default })
}

/// The specification says to ignore a logical type that is unknown, or is on the wrong type.
fn logical(object: &Object, kind: &Kind) -> Option<Logical> {
    let name = object.get("logicalType")?.as_str()?;
    let decimal = |size| {
        let precision = object.get("precision")?.as_usize()?;
        let scale = object.get("scale").map_or(Some(0), Tree::as_usize)?;
        Decimal::new(precision, scale, size).map(Logical::Decimal)
    };
    let known: &[&'static str] = match kind {
        Kind::Bytes if name == "decimal" => return decimal(None),
        Kind::Fixed(size) if name == "decimal" => return decimal(Some(*size)),
        Kind::Bytes => &["big-decimal"],
        Kind::String | Kind::Fixed(16) => &["uuid"],
        Kind::Fixed(12) => &["duration"],
        Kind::Int => &["date", "time-millis"],
        Kind::Long => &[
            "time-micros",
            "timestamp-millis",
            "timestamp-micros",
            "timestamp-nanos",
            "local-timestamp-millis",
            "local-timestamp-micros",
            "local-timestamp-nanos",
        ],
        _ => &[],
    };
    known.iter().copied().find(|&known| known == name).map(Logical::Other)
}

/// Puts `leading_keys` first and a type's aliases last. The rest stay sorted.
fn arrange(object: &mut Object, leading_keys: &[&str]) {
    object.sort_by_cached_key(|key, _| {
        let otherwise = leading_keys.len() + usize::from(key == "aliases");
        leading_keys.iter().position(|leading| leading == key).unwrap_or(otherwise)
    });
}

fn qualify(name: &str, namespace: &str) -> String {
    match name.rsplit_once('.') {
        Some(("", bare)) => bare.to_owned(),
        None if !namespace.is_empty() => format!("{namespace}.{name}"),
        _ => name.to_owned(),
    }
}

/// The inverse of [`qualify`].
fn relative(full_name: &str, enclosing: &str) -> Tree {
    match split_name(full_name) {
        (namespace, name) if namespace == enclosing => name.into(),
        (namespace, name) => Tree::String(format!("{namespace}.{name}")),
    }
}

/// Like Java, it takes the letters of any script.
fn check_name(name: &str) -> Result<(), String> {
    if name.len() > MAX_NAME_BYTES {
        return Err(format!("the name `{}` has more than {MAX_NAME_BYTES} bytes", shorten(name)));
    }
    let starts_well = name.starts_with(|first: char| first.is_alphabetic() || first == '_');
    if !starts_well || !name.chars().all(|character| character.is_alphanumeric() || character == '_') {
        return Err(format!(
            "`{}` is not a name: use letters, digits and `_`, and no digit first",
            shorten(name)
        ));
    }
    Ok(())
}

/// Java long left namespaces unchecked, so registries hold ones made from topic names, with `-` and digits.
fn check_namespace(namespace: &str) -> Result<(), String> {
    if namespace.len() > MAX_NAME_BYTES {
        return Err(format!("the namespace `{}` has more than {MAX_NAME_BYTES} bytes", shorten(namespace)));
    }
    let is_allowed = |character: char| character.is_alphanumeric() || matches!(character, '_' | '-' | '$');
    let is_part = |part: &str| !part.is_empty() && part.chars().all(is_allowed);
    if !namespace.is_empty() && !namespace.split('.').all(is_part) {
        return Err(format!("`{}` is not a namespace: use names joined by dots", shorten(namespace)));
    }
    Ok(())
}

fn required<'a>(object: &'a mut Object, key: &str) -> Result<&'a mut Tree, String> {
    object.get_mut(key).ok_or_else(|| format!("`{key}` is missing"))
}

fn string<'a>(object: &'a Object, key: &str) -> Result<&'a str, String> {
    let value = object.get(key).ok_or_else(|| format!("`{key}` is missing"))?;
    value.as_str().ok_or_else(|| format!("`{key}` must be a string, and is {}", value.brief()))
}

fn strings(object: &Object, key: &str) -> Result<Vec<String>, String> {
    let found = match object.get(key) {
        None => Some(Vec::new()),
        Some(Tree::Array(items)) => items.iter().map(|item| item.as_str().map(str::to_owned)).collect(),
        Some(_) => None,
    };
    found.ok_or_else(|| format!("`{key}` must be an array of strings"))
}
