//! Finding a schema in a subject, and giving a new one its id and version.

use std::collections::BTreeSet;
use std::sync::Arc;

use anabranch_schema::Schema;
use anabranch_schema::limits::{MAX_REFERENCES, MAX_SCHEMA_BYTES};
use uuid::Uuid;

use super::compatibility::{incompatibilities, versions_to_check};
use super::{Decision, MAX_VERSIONS, Outcome, check_room, check_writable};
use crate::subjects::{self, MAX_SUBJECT_BYTES};
use crate::{
    Catalog, Code, Definition, Entry, Mode, Reference, Refusal, State, StoredSchema, Version, VersionSpec,
};

/// A schema as a client sent it.
#[derive(Clone, Debug)]
pub struct Proposal {
    pub subject: String,
    pub definition: Definition,
    /// The subject's config can ask for it too.
    pub normalize: bool,
}

/// What another registry gave a schema.
#[derive(Clone, Copy, Debug)]
pub struct Import {
    pub id: i32,
    pub guid: Option<Uuid>,
    pub version: Option<i32>,
    /// It is part of copying a whole registry: the subject may be in any mode, and what was deleted here stays so.
    pub force: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Registered {
    pub version: Version,
    pub schema: Arc<StoredSchema>,
}

pub(super) struct Candidate {
    pub(super) schema: Schema,
    /// As it would be stored.
    definition: Definition,
    /// Its own first. With `normalize`, it is also found if it was stored without.
    fingerprints: Vec<Uuid>,
}

impl Proposal {
    pub(super) fn prepare(&self, catalog: &Catalog) -> Result<Candidate, Refusal> {
        let Definition { format, text, references } = &self.definition;
        check_size(text, "The schema")?;
        let references = pinned(catalog, references)?;
        let schema = catalog.parse(*format, text, &references)?;
        let mut definition = Definition { format: *format, text: schema.text().to_owned(), references };
        let mut fingerprints = vec![definition.fingerprint()];
        if self.normalize || catalog.config(Some(&self.subject)).normalize == Some(true) {
            definition.text = schema.normalized();
            definition.references.sort();
            fingerprints.insert(0, definition.fingerprint());
        }
        check_size(&definition.text, "As it would be stored, the schema")?;
        Ok(Candidate { schema, definition, fingerprints })
    }
}

fn check_size(text: &str, what: &str) -> Result<(), Refusal> {
    if text.len() <= MAX_SCHEMA_BYTES {
        return Ok(());
    }
    Err(Code::SchemaTooLarge
        .because(format!("{what} has {} bytes, and the limit is {MAX_SCHEMA_BYTES}.", text.len())))
}

/// The same references, with a number in place of each `latest`.
fn pinned(catalog: &Catalog, references: &[Reference]) -> Result<Vec<Reference>, Refusal> {
    let invalid = |message| Code::InvalidSchema.because(message);
    if references.len() > MAX_REFERENCES {
        return Err(invalid(format!("A schema may have at most {MAX_REFERENCES} references.")));
    }
    let mut distinct = BTreeSet::new();
    let mut pinned = Vec::<Reference>::new();
    for Reference { name, subject, version } in references {
        if !(1..=MAX_SUBJECT_BYTES).contains(&name.len()) {
            return Err(invalid(format!("A reference's name has from 1 to {MAX_SUBJECT_BYTES} bytes.")));
        }
        let subject = subjects::parse(subject)?.to_owned();
        let version = match version {
            -1 => {
                catalog
                    .require_version(&subject, VersionSpec::Latest, false)
                    .map_err(|error| invalid(error.message))?
                    .number
            }
            _ => *version,
        };
        let reference = Reference { name: name.clone(), subject, version };
        if distinct.insert(name) {
            pinned.push(reference);
        } else if !pinned.contains(&reference) {
            return Err(invalid(format!("Two different references have the name {name:?}.")));
        }
    }
    Ok(pinned)
}

impl Candidate {
    /// Only an import takes a schema that has a flaw.
    pub(super) fn check_flawless(&self) -> Result<(), Refusal> {
        let invalid =
            |flaw| Code::InvalidSchema.because(format!("Invalid {} schema: {flaw}", self.definition.format));
        self.schema.flaw().map_or(Ok(()), |flaw| Err(invalid(flaw)))
    }

    /// The subject's newest version that has this schema. A live one comes before a deleted one.
    pub(super) fn find(&self, catalog: &Catalog, subject: &str, with_deleted: bool) -> Option<Version> {
        let ids = self.fingerprints.iter().flat_map(|fingerprint| catalog.ids_with_fingerprint(*fingerprint));
        let versions =
            ids.flat_map(|id| catalog.uses_in(id, subject)).filter(|one| with_deleted || !one.is_deleted);
        versions.max_by_key(|version| (!version.is_deleted, version.number))
    }

    /// The schema that has the id already, or else this one.
    fn stored_as(self, catalog: &Catalog, id: i32, guid: Option<Uuid>) -> Arc<StoredSchema> {
        let fingerprint = self.fingerprints[0];
        let new = || StoredSchema {
            id,
            guid: guid.unwrap_or(fingerprint),
            fingerprint,
            definition: self.definition,
        };
        catalog.schema(id).cloned().unwrap_or_else(|| Arc::new(new()))
    }

    /// The entries that make it a version, under an id that it has already or that is free.
    fn add(
        self,
        catalog: &Catalog,
        subject: &str,
        version: i32,
        id: i32,
        guid: Option<Uuid>,
    ) -> Outcome<Registered> {
        check_room(catalog)?;
        if catalog.subject(subject).is_some_and(|subject| subject.version_count() >= MAX_VERSIONS) {
            return Err(Code::NotPermitted.because(format!(
                "Subject '{subject}' has {MAX_VERSIONS} versions, which is the limit. Delete old ones permanently."
            )));
        }
        let schema = self.stored_as(catalog, id, guid);
        let mut entries = Vec::new();
        if catalog.schema(id).is_none() {
            entries.push(Entry::Schema { id, guid: schema.guid, definition: schema.definition.clone() });
        }
        entries.push(Entry::Version { subject: subject.to_owned(), version, id, state: State::Live });
        Ok(Decision {
            entries,
            answer: Registered { version: Version { number: version, id, is_deleted: false }, schema },
        })
    }
}

fn registered(catalog: &Catalog, version: Version) -> Result<Registered, Refusal> {
    Ok(Registered { version, schema: catalog.require_schema(version.id)?.clone() })
}

pub fn look_up(catalog: &Catalog, proposal: &Proposal, with_deleted: bool) -> Result<Registered, Refusal> {
    let subject = &proposal.subject;
    catalog.require_subject(subject, with_deleted)?;
    let found = proposal.prepare(catalog)?.find(catalog, subject, with_deleted);
    let missing = || Code::SchemaNotFound.because(format!("Schema not found in subject '{subject}'."));
    registered(catalog, found.ok_or_else(missing)?)
}

/// A schema that the subject has already is found, in any mode. `expected_version` must be the one that it would get.
pub fn register(
    catalog: &Catalog,
    proposal: &Proposal,
    expected_version: Option<i32>,
) -> Outcome<Registered> {
    let subject = proposal.subject.as_str();
    let candidate = proposal.prepare(catalog)?;
    if let Some(version) = candidate.find(catalog, subject, false) {
        return registered(catalog, version).map(Decision::unchanged);
    }
    check_writable(catalog, Some(subject))?;
    if catalog.mode(Some(subject)) == Mode::Import {
        return Err(Code::NotPermitted
            .because(format!("Subject '{subject}' is in import mode, so a schema needs an id.")));
    }
    candidate.check_flawless()?;
    for Reference { subject, version, .. } in &candidate.definition.references {
        let deleted = |_| {
            format!("The reference to version {version} of subject '{subject}' leads to a deleted version.")
        };
        let live = catalog.require_version(subject, VersionSpec::Number(*version), false);
        live.map_err(|error| Code::InvalidSchema.because(deleted(error)))?;
    }
    let reasons =
        incompatibilities(catalog, subject, &candidate.schema, &versions_to_check(catalog, subject));
    if !reasons.is_empty() {
        // Clients look for these first words.
        return Err(Code::Incompatible.because(format!(
            "Schema being registered is incompatible with an earlier schema for subject \"{subject}\": {}",
            reasons.join(" ")
        )));
    }
    let version = next_version(catalog, subject)?;
    if let Some(expected) = expected_version.filter(|expected| *expected != version) {
        let message = format!("The next version of subject '{subject}' is {version}, not {expected}.");
        return Err(Code::InvalidSchema.because(message));
    }
    let known = catalog.ids_with_fingerprint(candidate.fingerprints[0]).next();
    let id = known
        .or(catalog.last_id().checked_add(1))
        .ok_or_else(|| Code::NotPermitted.because("No id is left."))?;
    candidate.add(catalog, subject, version, id, None)
}

fn next_version(catalog: &Catalog, subject: &str) -> Result<i32, Refusal> {
    let last = catalog.subject(subject).map_or(0, |subject| subject.last_number());
    last.checked_add(1)
        .ok_or_else(|| Code::NotPermitted.because(format!("Subject '{subject}' has no version left.")))
}

/// Nothing is checked for compatibility. An id, GUID or version that has ever stood for another schema is refused.
pub fn import(catalog: &Catalog, proposal: &Proposal, import: Import) -> Outcome<Registered> {
    let Import { id, guid, version, force } = import;
    let subject = proposal.subject.as_str();
    let refuse = |message: String| Err(Code::NotPermitted.because(message));
    let candidate = proposal.prepare(catalog)?;
    let is_same = |fingerprint| candidate.fingerprints.contains(&fingerprint);
    let is_wanted = |one: &Version| !one.is_deleted && version.is_none_or(|number| number == one.number);
    if catalog.fingerprint_ever_at(id).is_some_and(|fingerprint| !is_same(fingerprint)) {
        return refuse(format!("The id {id} has been given to another schema here."));
    }
    if let Some(present) = catalog.uses_in(id, subject).find(is_wanted) {
        return registered(catalog, present).map(Decision::unchanged);
    }
    if !force && catalog.mode(Some(subject)) != Mode::Import {
        return refuse(format!(
            "Subject '{subject}' is not in import mode, so a schema cannot be given an id."
        ));
    }
    if let Some(guid) = guid
        && !catalog.ids_with_guid(guid).filter_map(|id| catalog.fingerprint_ever_at(id)).all(is_same)
    {
        return refuse(format!("The GUID {guid} has been given to another schema here."));
    }
    let version = version.map_or_else(|| next_version(catalog, subject), Ok)?;
    match catalog.subject(subject).and_then(|one| one.id_ever_at(version)) {
        Some(other) if other != id => {
            refuse(format!("Version {version} of subject '{subject}' has been given to schema {other} here."))
        }
        Some(_) if force => {
            let version = Version { number: version, id, is_deleted: true };
            Ok(Decision::unchanged(Registered { version, schema: candidate.stored_as(catalog, id, guid) }))
        }
        _ => candidate.add(catalog, subject, version, id, guid),
    }
}

/// Records may name an id whose schema could not be imported, or has yet to be. No new schema must get it.
pub fn reserve_ids(catalog: &Catalog, through: i32) -> Outcome<()> {
    let entries = Vec::from_iter((through > catalog.last_id()).then_some(Entry::ReservedIds { through }));
    Ok(Decision { entries, answer: () })
}
