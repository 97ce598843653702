//! `/subjects` and `/compatibility`: what is done to a subject as a whole.

use anabranch_catalog::rules::{self, Import, Proposal, Registered};
use anabranch_catalog::{Code, Definition, Refusal};
use anabranch_client::AclOperation;
use anabranch_schema::limits::MAX_REFERENCES;
use axum::body::Bytes;

use super::exchange::{Answer, Call, parse_body, reply};
use crate::messages::{SchemaMessage, Verdict, is_blank};

pub(super) async fn list(call: Call) -> Answer {
    let snapshot = call.snapshot().await?;
    let with_deleted = call.flag("deleted");
    let only_deleted = call.flag("deletedOnly");
    let subjects = snapshot.catalog.subjects().filter(|(name, subject)| {
        let is_listed =
            if subject.has_versions(false) { !only_deleted } else { with_deleted || only_deleted };
        is_listed && subject.has_versions(true) && name.starts_with(call.subject_prefix())
    });
    let names = call.caller.visible(subjects.map(|(name, _)| name).collect(), |name| name).await?;
    Ok(reply(&call.page(names)?))
}

pub(super) async fn versions(call: Call) -> Answer {
    let name = call.subject()?;
    call.caller.require(AclOperation::Describe, Some(name)).await?;
    let only_deleted = call.flag("deletedOnly");
    let with_deleted = only_deleted || call.flag("deleted");
    let snapshot = call.snapshot().await?;
    let versions = snapshot.catalog.require_subject(name, with_deleted)?.versions(with_deleted);
    let numbers =
        versions.filter(|version| version.is_deleted || !only_deleted).map(|version| version.number);
    Ok(reply(&call.page(numbers)?))
}

/// The request's schema, once the caller is known to have `operation` on its subject.
async fn proposal(
    call: &Call,
    operation: AclOperation,
    message: &mut SchemaMessage,
) -> Result<Proposal, Refusal> {
    let subject = call.subject()?.to_owned();
    call.caller.require(operation, Some(&subject)).await?;
    if !is_blank(&message.metadata) || !is_blank(&message.rule_set) {
        let why = "Data contracts are not supported: a schema may have no metadata and no ruleSet.";
        return Err(Code::NotPermitted.because(why));
    }
    let invalid = |fault: String| Code::InvalidSchema.because(format!("Invalid schema: {fault}."));
    let definition = Definition {
        format: message.format().map_err(invalid)?,
        text: message
            .schema
            .take()
            .filter(|text| !text.is_empty())
            .ok_or_else(|| invalid("the request has no `schema`".to_owned()))?,
        references: message.references.take().unwrap_or_default(),
    };
    // A refusal can quote what is referred to.
    if !definition.references.is_empty() {
        let snapshot = call.snapshot().await?;
        // The rules refuse more references than these.
        let behind = snapshot.catalog.subjects_behind(definition.references.iter().take(MAX_REFERENCES));
        if let Some(hidden) = call.caller.first_hidden(behind).await? {
            call.caller.require(AclOperation::Describe, Some(hidden)).await?;
        }
    }
    Ok(Proposal { subject, definition, normalize: call.flag("normalize") })
}

/// Why a schema is incompatible can quote what the subject's versions refer to. This is said in its place, if the
/// caller may not know all of that.
async fn withheld_reason(call: &Call) -> Result<Option<String>, Refusal> {
    let catalog = &call.snapshot().await?.catalog;
    let versions = catalog.subject(call.subject()?).into_iter().flat_map(|subject| subject.versions(false));
    let references = versions
        .filter_map(|version| catalog.schema(version.id))
        .flat_map(|schema| &schema.definition.references);
    let hidden = call.caller.first_hidden(catalog.subjects_behind(references)).await?;
    Ok(hidden.map(|hidden| format!("The schema is incompatible with an earlier one. To be told why, you need Describe for the subject '{hidden}'.")))
}

pub(super) async fn register(call: Call, body: Bytes) -> Answer {
    let mut message = parse_body(&body)?;
    let proposal = proposal(&call, AclOperation::Write, &mut message).await?;
    // Clients send 0 or -1 for none.
    let version = message.version.filter(|version| *version > 0);
    let import = message.id.filter(|id| *id > 0).map(|id| Import {
        id,
        guid: message.guid,
        version,
        force: call.flag("force"),
    });
    if import.is_some() {
        // All subjects share the ids.
        call.caller.require(AclOperation::AlterConfigs, None).await?;
    }
    let decide = move |catalog: &_| match import {
        Some(import) => rules::import(catalog, &proposal, import),
        None => rules::register(catalog, &proposal, version),
    };
    let Registered { version, schema } =
        match call.registry.store.change(&call.caller.principal, decide).await {
            Err(Refusal { code: code @ Code::Incompatible, message }) => {
                return Err(code.because(withheld_reason(&call).await?.unwrap_or(message)).into());
            }
            registered => registered?,
        };
    // Without a schema in the answer, serializers keep their own, in the form that they sent it in.
    let answer = SchemaMessage { id: Some(schema.id), guid: Some(schema.guid), ..SchemaMessage::default() };
    Ok(reply(&answer.in_subject(call.subject()?, version)))
}

pub(super) async fn look_up(call: Call, body: Bytes) -> Answer {
    let proposal = proposal(&call, AclOperation::Describe, &mut parse_body(&body)?).await?;
    let with_deleted = call.flag("deleted");
    let snapshot = call.snapshot().await?;
    let found = call
        .registry
        .store
        .compute(&snapshot, move |catalog| rules::look_up(catalog, &proposal, with_deleted));
    let Registered { version, schema } = found.await?;
    Ok(reply(&call.present(&snapshot, &schema).await?.in_subject(call.subject()?, version)))
}

pub(super) async fn check(call: Call, body: Bytes) -> Answer {
    let against = call.segment("version").map(|_| call.version()).transpose()?;
    let proposal = proposal(&call, AclOperation::Describe, &mut parse_body(&body)?).await?;
    let is_verbose = call.flag("verbose");
    let snapshot = call.snapshot().await?;
    let checked = call
        .registry
        .store
        .compute(&snapshot, move |catalog| rules::check_compatibility(catalog, &proposal, against));
    let reasons = match checked.await {
        Err(refusal) if refusal.code == Code::InvalidSchema && is_verbose => vec![refusal.message],
        Ok(reasons) if is_verbose && !reasons.is_empty() => {
            withheld_reason(&call).await?.map_or(reasons, |one| vec![one])
        }
        reasons => reasons?,
    };
    Ok(reply(&Verdict { is_compatible: reasons.is_empty(), messages: is_verbose.then_some(reasons) }))
}

pub(super) async fn delete(call: Call) -> Answer {
    let name = call.subject()?.to_owned();
    call.caller.require(AclOperation::Delete, Some(&name)).await?;
    let is_permanent = call.flag("permanent");
    let decide = move |catalog: &_| rules::delete_subject(catalog, &name, is_permanent);
    Ok(reply(&call.registry.store.change(&call.caller.principal, decide).await?))
}
