//! Soft and permanent deletes. A version must be soft-deleted before it can be deleted permanently.

use std::collections::BTreeSet;

use super::{Decision, Outcome, check_writable};
use crate::{Catalog, Code, Config, Entry, Refusal, State, Version, VersionSpec};

/// The answer is the versions that it deletes. The subject's own config and mode go with them.
pub fn delete_subject(catalog: &Catalog, name: &str, is_permanent: bool) -> Outcome<Vec<i32>> {
    let subject = catalog.require_subject(name, true)?;
    check_writable(catalog, Some(name))?;
    match (subject.has_versions(false), is_permanent) {
        (true, true) => {
            let message = format!("Subject '{name}' was not deleted first before being permanently deleted.");
            return Err(Code::SubjectNotSoftDeleted.because(message));
        }
        (false, false) => {
            let message =
                format!("Subject '{name}' was soft deleted. Set permanent=true to delete it permanently.");
            return Err(Code::SubjectSoftDeleted.because(message));
        }
        _ => {}
    }
    let versions = Vec::from_iter(subject.versions(is_permanent));
    let mut entries = delete(catalog, name, &versions, is_permanent)?;
    if subject.config != Config::default() {
        entries.push(Entry::Config { subject: Some(name.to_owned()), config: Config::default() });
    }
    if subject.mode.is_some() {
        entries.push(Entry::Mode { subject: Some(name.to_owned()), mode: None });
    }
    Ok(Decision { entries, answer: versions.iter().map(|version| version.number).collect() })
}

/// With `force`, as for an import, the subject may be in read-only mode.
pub fn delete_version(
    catalog: &Catalog,
    name: &str,
    spec: VersionSpec,
    is_permanent: bool,
    force: bool,
) -> Outcome<i32> {
    let version = catalog.require_version(name, spec, is_permanent || spec != VersionSpec::Latest)?;
    if !force {
        check_writable(catalog, Some(name))?;
    }
    let number = version.number;
    match (version.is_deleted, is_permanent) {
        (false, true) => Err(Code::VersionNotSoftDeleted.because(format!(
            "Version {number} of subject '{name}' was not deleted first before being permanently deleted."
        ))),
        (true, false) => Err(Code::VersionSoftDeleted.because(format!(
            "Version {number} of subject '{name}' was soft deleted. Set permanent=true to delete it permanently."
        ))),
        _ => Ok(Decision { entries: delete(catalog, name, &[version], is_permanent)?, answer: number }),
    }
}

fn delete(
    catalog: &Catalog,
    subject: &str,
    versions: &[Version],
    is_permanent: bool,
) -> Result<Vec<Entry>, Refusal> {
    let numbers = BTreeSet::from_iter(versions.iter().map(|version| version.number));
    // A soft-deleted schema can still be read, so what it refers to must not go for good.
    let outlives = |id| {
        catalog.uses(id).any(|(name, version)| {
            (is_permanent || !version.is_deleted) && !(name == subject && numbers.contains(&version.number))
        })
    };
    let state = if is_permanent { State::Erased } else { State::Deleted };
    let mut entries = Vec::new();
    for &Version { number, id, .. } in versions {
        if let Some(referrer) = catalog.referrers(subject, number).find(|referrer| outlives(*referrer)) {
            let message = format!("Schema {referrer} refers to version {number} of subject '{subject}'.");
            return Err(Code::ReferenceExists.because(message));
        }
        entries.push(Entry::Version { subject: subject.to_owned(), version: number, id, state });
    }
    if is_permanent {
        let ids = BTreeSet::from_iter(versions.iter().map(|version| version.id));
        let unused = ids.into_iter().filter(|id| !outlives(*id)).filter_map(|id| catalog.schema(id));
        entries.extend(
            unused.map(|schema| Entry::ErasedSchema { id: schema.id, fingerprint: schema.fingerprint }),
        );
    }
    Ok(entries)
}
