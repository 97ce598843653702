//! Every schema, subject and setting, as the entries so far give them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use anabranch_schema::limits::MAX_REFERENCES;
use anabranch_schema::{Format, Referenced, Schema};
use imbl::{OrdMap, OrdSet};
use uuid::Uuid;

use crate::{Code, Config, Definition, Entry, Mode, Reference, Refusal, State, subjects};

/// What an entry is taken to cost in memory, besides its text.
const ENTRY_BYTES: usize = 256;
/// Of a version that was deleted permanently, with its schema.
const ERASED_BYTES: usize = 48;

#[derive(Debug, PartialEq, Eq)]
pub struct StoredSchema {
    pub id: i32,
    pub guid: Uuid,
    pub fingerprint: Uuid,
    pub definition: Definition,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version {
    pub number: i32,
    pub id: i32,
    /// Soft-deleted.
    pub is_deleted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VersionSpec {
    Latest,
    Number(i32),
}

impl FromStr for VersionSpec {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        match text.parse() {
            Ok(number @ 1..) => Ok(Self::Number(number)),
            Ok(-1) => Ok(Self::Latest),
            _ if text.eq_ignore_ascii_case("latest") => Ok(Self::Latest),
            _ => {
                Err(Code::InvalidVersion.because("A version is a number from 1 to 2147483647, or `latest`."))
            }
        }
    }
}

impl fmt::Display for VersionSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Latest => f.write_str("latest"),
            Self::Number(number) => number.fmt(f),
        }
    }
}

/// A subject has settings of its own even before it has a version.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Subject {
    versions: OrdMap<i32, Version>,
    /// The schema that each permanently deleted version had.
    erased: OrdMap<i32, i32>,
    pub config: Config,
    pub mode: Option<Mode>,
}

impl Subject {
    /// Oldest first.
    pub fn versions(&self, with_deleted: bool) -> impl DoubleEndedIterator<Item = Version> {
        self.versions.values().copied().filter(move |version| with_deleted || !version.is_deleted)
    }

    pub fn has_versions(&self, with_deleted: bool) -> bool {
        self.versions(with_deleted).next_back().is_some()
    }

    pub fn version(&self, spec: VersionSpec, with_deleted: bool) -> Option<Version> {
        match spec {
            VersionSpec::Latest => self.versions(with_deleted).next_back(),
            VersionSpec::Number(number) => {
                self.versions.get(&number).copied().filter(|version| with_deleted || !version.is_deleted)
            }
        }
    }

    pub(crate) fn version_count(&self) -> usize {
        self.versions.len()
    }

    /// The highest that it has ever had, or 0.
    pub(crate) fn last_number(&self) -> i32 {
        let kept = self.versions.get_max().map_or(0, |(number, _)| *number);
        kept.max(self.erased.get_max().map_or(0, |(number, _)| *number))
    }

    /// The schema that a version has, or ever had.
    pub(crate) fn id_ever_at(&self, number: i32) -> Option<i32> {
        self.versions.get(&number).map(|version| version.id).or_else(|| self.erased.get(&number).copied())
    }
}

/// A schema that another refers to, directly or not.
#[derive(Clone, Debug)]
pub struct Resolved {
    pub reference: Reference,
    pub schema: Arc<StoredSchema>,
}

/// Clones are cheap, and share their memory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Catalog {
    schemas: OrdMap<i32, Arc<StoredSchema>>,
    /// The fingerprint of each schema that was erased.
    erased: OrdMap<i32, Uuid>,
    last_reserved_id: i32,
    subjects: OrdMap<Arc<str>, Subject>,
    /// The whole registry's.
    config: Config,
    mode: Option<Mode>,
    // An import can bring one schema under several ids.
    ids_by_fingerprint: OrdSet<(Uuid, i32)>,
    ids_by_guid: OrdSet<(Uuid, i32)>,
    /// Each id, with a subject and version that has it.
    uses: OrdSet<(i32, Arc<str>, i32)>,
    /// Each subject and version, with the id of a schema that refers to it.
    referrers: OrdSet<(Arc<str>, i32, i32)>,
    bytes: usize,
}

impl Catalog {
    /// The outcome is the same whichever entries compaction has removed.
    pub fn apply(&mut self, entry: Entry) {
        match entry {
            Entry::Schema { id, guid, definition } => {
                self.remove_schema(id);
                self.add_schema(StoredSchema { id, guid, fingerprint: definition.fingerprint(), definition });
            }
            Entry::ErasedSchema { id, fingerprint } => {
                self.remove_schema(id);
                self.erased.insert(id, fingerprint);
            }
            Entry::ReservedIds { through } => self.last_reserved_id = through,
            Entry::Version { subject, version, id, state } => self.set_version(&subject, version, id, state),
            Entry::Config { subject: None, config } => self.config = config,
            Entry::Config { subject: Some(name), config } => self.subject_mut(&name).config = config,
            Entry::Mode { subject: None, mode } => self.mode = mode,
            Entry::Mode { subject: Some(name), mode } => self.subject_mut(&name).mode = mode,
        }
    }

    fn add_schema(&mut self, schema: StoredSchema) {
        let id = schema.id;
        self.bytes += schema.definition.bytes();
        self.ids_by_fingerprint.insert((schema.fingerprint, id));
        self.ids_by_guid.insert((schema.guid, id));
        for reference in &schema.definition.references {
            self.referrers.insert((reference.subject.as_str().into(), reference.version, id));
        }
        self.schemas.insert(id, Arc::new(schema));
    }

    fn remove_schema(&mut self, id: i32) {
        self.erased.remove(&id);
        let Some(schema) = self.schemas.remove(&id) else { return };
        self.bytes -= schema.definition.bytes();
        self.ids_by_fingerprint.remove(&(schema.fingerprint, id));
        self.ids_by_guid.remove(&(schema.guid, id));
        for reference in &schema.definition.references {
            self.referrers.remove(&(reference.subject.as_str().into(), reference.version, id));
        }
    }

    fn set_version(&mut self, name: &str, number: i32, id: i32, state: State) {
        let subject = self.subject_mut(name);
        let before = subject.versions.remove(&number);
        let was_erased = subject.erased.remove(&number).is_some();
        if state == State::Erased {
            subject.erased.insert(number, id);
        } else {
            subject.versions.insert(number, Version { number, id, is_deleted: state == State::Deleted });
        }
        let kept_bytes = 2 * ENTRY_BYTES + name.len();
        self.bytes += if state == State::Erased { ERASED_BYTES } else { kept_bytes };
        self.bytes -= before.map_or(0, |_| kept_bytes) + if was_erased { ERASED_BYTES } else { 0 };
        if let Some(before) = before {
            self.uses.remove(&(before.id, name.into(), number));
        }
        if state != State::Erased {
            self.uses.insert((id, name.into(), number));
        }
    }

    fn subject_mut(&mut self, name: &str) -> &mut Subject {
        if !self.subjects.contains_key(name) {
            self.bytes += ENTRY_BYTES + name.len();
        }
        self.subjects.entry(name.into()).or_default()
    }

    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn schema(&self, id: i32) -> Option<&Arc<StoredSchema>> {
        self.schemas.get(&id)
    }

    pub fn require_schema(&self, id: i32) -> Result<&Arc<StoredSchema>, Refusal> {
        self.schema(id).ok_or_else(|| Code::SchemaNotFound.because(format!("Schema {id} not found.")))
    }

    pub fn ids_with_guid(&self, guid: Uuid) -> impl Iterator<Item = i32> {
        self.ids_by_guid.range((guid, i32::MIN)..=(guid, i32::MAX)).map(|(_, id)| *id)
    }

    pub(crate) fn ids_with_fingerprint(&self, fingerprint: Uuid) -> impl Iterator<Item = i32> {
        self.ids_by_fingerprint.range((fingerprint, i32::MIN)..=(fingerprint, i32::MAX)).map(|(_, id)| *id)
    }

    /// Of the schema that has this id, or ever had it.
    pub(crate) fn fingerprint_ever_at(&self, id: i32) -> Option<Uuid> {
        self.schema(id).map(|schema| schema.fingerprint).or_else(|| self.erased.get(&id).copied())
    }

    /// The highest that was ever given or reserved, or 0.
    pub fn last_id(&self) -> i32 {
        let kept = self.schemas.get_max().map_or(0, |(id, _)| *id);
        kept.max(self.erased.get_max().map_or(0, |(id, _)| *id)).max(self.last_reserved_id)
    }

    /// The subjects and versions that have a schema, soft-deleted ones included, in order.
    pub fn uses(&self, id: i32) -> impl Iterator<Item = (&str, Version)> {
        let uses = self.uses.range((id, Arc::from(""), i32::MIN)..).take_while(move |(one, ..)| *one == id);
        uses.filter_map(|(_, name, number)| Some((&**name, *self.subjects.get(name)?.versions.get(number)?)))
    }

    /// The versions of one subject that have a schema, oldest first.
    pub fn uses_in(&self, id: i32, subject: &str) -> impl Iterator<Item = Version> {
        let name = Arc::<str>::from(subject);
        let uses = self.uses.range((id, name.clone(), i32::MIN)..=(id, name, i32::MAX));
        uses.filter_map(|(_, name, number)| self.subjects.get(name)?.versions.get(number).copied())
    }

    /// The ids of the schemas that refer to a version.
    pub fn referrers(&self, subject: &str, version: i32) -> impl Iterator<Item = i32> {
        let name = Arc::<str>::from(subject);
        self.referrers
            .range((name.clone(), version, i32::MIN)..=(name, version, i32::MAX))
            .map(|(.., id)| *id)
    }

    /// In order of name. Some have only settings.
    pub fn subjects(&self) -> impl Iterator<Item = (&str, &Subject)> {
        self.subjects.iter().map(|(name, subject)| (&**name, subject))
    }

    pub fn subject(&self, name: &str) -> Option<&Subject> {
        self.subjects.get(name)
    }

    /// It has at least one version.
    pub fn require_subject(&self, name: &str, with_deleted: bool) -> Result<&Subject, Refusal> {
        let subject = self.subject(name).filter(|subject| subject.has_versions(with_deleted));
        subject.ok_or_else(|| Code::SubjectNotFound.because(format!("Subject '{name}' not found.")))
    }

    pub fn require_version(
        &self,
        name: &str,
        spec: VersionSpec,
        with_deleted: bool,
    ) -> Result<Version, Refusal> {
        let version = self.require_subject(name, with_deleted)?.version(spec, with_deleted);
        version.ok_or_else(|| {
            Code::VersionNotFound.because(format!("Version {spec} of subject '{name}' not found."))
        })
    }

    /// What is set on a subject itself, or on the whole registry.
    pub fn own_config(&self, subject: Option<&str>) -> Config {
        subject
            .map_or(self.config, |name| self.subject(name).map(|subject| subject.config).unwrap_or_default())
    }

    pub fn own_mode(&self, subject: Option<&str>) -> Option<Mode> {
        subject.map_or(self.mode, |name| self.subject(name)?.mode)
    }

    /// What is in force.
    pub fn config(&self, subject: Option<&str>) -> Config {
        self.own_config(subject).or(self.config)
    }

    pub fn mode(&self, subject: Option<&str>) -> Mode {
        match self.mode {
            Some(Mode::ReadOnlyOverride) => Mode::ReadOnlyOverride,
            _ => self.own_mode(subject).or(self.mode).unwrap_or_default(),
        }
    }

    /// All that `references` lead to, each after those that it needs. If one name stands for several versions, the
    /// one that is nearest to the top wins.
    pub fn resolve(&self, references: &[Reference]) -> Result<Vec<Resolved>, Refusal> {
        let mut by_name = BTreeMap::new();
        let mut unvisited = std::collections::VecDeque::from_iter(references);
        while let Some(reference) = unvisited.pop_front() {
            if by_name.contains_key(reference.name.as_str()) {
                continue;
            }
            if by_name.len() == MAX_REFERENCES {
                let message =
                    format!("A schema may refer to at most {MAX_REFERENCES} others, directly or not.");
                return Err(Code::InvalidSchema.because(message));
            }
            let schema = self.referenced(reference)?;
            by_name.insert(reference.name.as_str(), (reference, schema));
            unvisited.extend(&schema.definition.references);
        }
        let ordered = dependency_order(references, |name| &by_name[name].1.definition.references);
        let resolved = |name| {
            let (reference, schema) = by_name[name];
            Resolved { reference: reference.clone(), schema: schema.clone() }
        };
        Ok(ordered.into_iter().map(resolved).collect())
    }

    fn referenced(
        &self,
        Reference { subject, version, .. }: &Reference,
    ) -> Result<&Arc<StoredSchema>, Refusal> {
        let found = self.subject(subject).and_then(|subject| subject.versions.get(version));
        found.and_then(|found| self.schema(found.id)).ok_or_else(|| {
            Code::InvalidSchema
                .because(format!("The reference to version {version} of subject '{subject}' leads nowhere."))
        })
    }

    /// The subjects that these references lead to, directly or not. One that leads nowhere counts too.
    pub fn subjects_behind<'a>(
        &'a self,
        references: impl IntoIterator<Item = &'a Reference>,
    ) -> BTreeSet<&'a str> {
        let mut visited = BTreeSet::new();
        let mut unvisited = Vec::from_iter(references);
        while let Some(Reference { subject, version, .. }) = unvisited.pop() {
            let name = subjects::parse(subject).unwrap_or(subject);
            if visited.insert((name, *version)) {
                let spec = if *version == -1 { VersionSpec::Latest } else { VersionSpec::Number(*version) };
                let found =
                    self.subject(name).and_then(|subject| subject.version(spec, spec != VersionSpec::Latest));
                let schema = found.and_then(|found| self.schema(found.id));
                unvisited.extend(schema.into_iter().flat_map(|schema| &schema.definition.references));
            }
        }
        visited.into_iter().map(|(name, _)| name).collect()
    }

    /// It takes time, and so belongs on a thread that may block.
    pub fn parse(&self, format: Format, text: &str, references: &[Reference]) -> Result<Schema, Refusal> {
        let resolved = self.resolve(references)?;
        let invalid =
            |fault: String| Code::InvalidSchema.because(format!("Invalid {format} schema: {fault}"));
        if let Some(other) = resolved.iter().find(|one| one.schema.definition.format != format) {
            let Resolved { reference, schema } = other;
            return Err(invalid(format!(
                "its reference {:?} is {}",
                reference.name, schema.definition.format
            )));
        }
        let referenced = resolved
            .iter()
            .map(|one| Referenced { name: &one.reference.name, text: &one.schema.definition.text });
        Schema::parse(format, text, &Vec::from_iter(referenced)).map_err(|error| invalid(error.0))
    }

    pub fn parse_stored(&self, id: i32) -> Result<Schema, Refusal> {
        let Definition { format, text, references } = &self.require_schema(id)?.definition;
        self.parse(*format, text, references)
    }
}

/// The names that `references` lead to, each once and after those that it needs.
pub fn dependency_order<'a>(
    references: &'a [Reference],
    references_of: impl Fn(&str) -> &'a [Reference],
) -> Vec<&'a str> {
    fn visit<'a>(
        references: &'a [Reference],
        references_of: &impl Fn(&str) -> &'a [Reference],
        begun: &mut BTreeSet<&'a str>,
        ordered: &mut Vec<&'a str>,
    ) {
        for name in references.iter().map(|reference| reference.name.as_str()) {
            if begun.insert(name) {
                visit(references_of(name), references_of, begun, ordered);
                ordered.push(name);
            }
        }
    }
    let mut ordered = Vec::new();
    visit(references, &references_of, &mut BTreeSet::new(), &mut ordered);
    ordered
}
