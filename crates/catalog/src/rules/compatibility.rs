//! Which earlier versions a new schema is checked against, and in which direction.

use anabranch_schema::limits::MAX_INCOMPATIBILITIES;
use anabranch_schema::{Incompatibility, Schema};

use super::Proposal;
use crate::{Catalog, Refusal, Version, VersionSpec};

/// Why a schema may not be the subject's next version, or follow the one version named. It is empty if it may.
pub fn check_compatibility(
    catalog: &Catalog,
    proposal: &Proposal,
    against: Option<VersionSpec>,
) -> Result<Vec<String>, Refusal> {
    let subject = catalog.subject(&proposal.subject);
    let versions = match against {
        None => versions_to_check(catalog, &proposal.subject),
        // A subject's first schema is compatible.
        Some(VersionSpec::Latest) => {
            Vec::from_iter(subject.and_then(|subject| subject.version(VersionSpec::Latest, false)))
        }
        Some(spec) => vec![catalog.require_version(&proposal.subject, spec, false)?],
    };
    let candidate = proposal.prepare(catalog)?;
    if candidate.find(catalog, &proposal.subject, false).is_none() {
        candidate.check_flawless()?;
    }
    Ok(incompatibilities(catalog, &proposal.subject, &candidate.schema, &versions))
}

/// Newest first.
pub(super) fn versions_to_check(catalog: &Catalog, subject: &str) -> Vec<Version> {
    let level = catalog.config(Some(subject)).compatibility.unwrap_or_default();
    let versions = catalog.subject(subject).into_iter().flat_map(|subject| subject.versions(false).rev());
    versions.take(if level.is_transitive() { usize::MAX } else { 1 }).collect()
}

/// Those with the first of `versions` that has any.
pub(super) fn incompatibilities(
    catalog: &Catalog,
    subject: &str,
    new: &Schema,
    versions: &[Version],
) -> Vec<String> {
    let level = catalog.config(Some(subject)).compatibility.unwrap_or_default();
    if !level.new_reads_old() && !level.old_reads_new() {
        return Vec::new();
    }
    for Version { number, id, .. } in versions {
        let old = match catalog.parse_stored(*id) {
            Ok(old) => old,
            Err(refusal) => return vec![format!("Version {number} cannot be checked. {refusal}")],
        };
        let old_name = format!("version {number}");
        let mut found = Vec::new();
        let mut explain = |reader: &str, writer: &str, reasons: Vec<Incompatibility>| {
            found.extend(reasons.into_iter().map(|Incompatibility { rule, path, description }| {
                let level = level.name();
                format!("{rule} at {path}: {description} ({level}: the reader is {reader}, and the writer is {writer}.)")
            }));
        };
        if level.new_reads_old() {
            explain("the new schema", &old_name, new.incompatibilities(&old));
        }
        if level.old_reads_new() {
            explain(&old_name, "the new schema", old.incompatibilities(new));
        }
        if !found.is_empty() {
            found.truncate(MAX_INCOMPATIBILITIES);
            return found;
        }
    }
    Vec::new()
}
