//! `/subjects/SUBJECT/versions/VERSION`: one version of a subject.

use std::sync::Arc;

use anabranch_catalog::{Refusal, Snapshot, Version, VersionSpec, rules};
use anabranch_client::AclOperation;

use super::exchange::{Answer, Call, reply, reply_text};
use crate::messages::SchemaMessage;

async fn find(call: &Call, with_deleted: bool) -> Result<(Arc<Snapshot>, Version), Refusal> {
    let subject = call.subject()?;
    let spec = call.version()?;
    call.caller.require(AclOperation::Describe, Some(subject)).await?;
    let snapshot = call.snapshot().await?;
    let version = snapshot.catalog.require_version(subject, spec, with_deleted)?;
    Ok((snapshot, version))
}

async fn present(call: &Call) -> Result<SchemaMessage, Refusal> {
    let (snapshot, version) = find(call, call.flag("deleted")).await?;
    let message = call.present(&snapshot, snapshot.catalog.require_schema(version.id)?).await?;
    Ok(message.in_subject(call.subject()?, version))
}

pub(super) async fn show(call: Call) -> Answer {
    Ok(reply(&present(&call).await?))
}

pub(super) async fn text(call: Call) -> Answer {
    Ok(reply_text(present(&call).await?.schema.unwrap_or_default()))
}

pub(super) async fn referrers(call: Call) -> Answer {
    let (snapshot, version) = find(&call, call.version()? != VersionSpec::Latest).await?;
    let catalog = &snapshot.catalog;
    let is_live = |id: &i32| catalog.uses(*id).any(|(_, version)| !version.is_deleted);
    Ok(reply(&call.page(catalog.referrers(call.subject()?, version.number).filter(is_live))?))
}

pub(super) async fn delete(call: Call) -> Answer {
    let subject = call.subject()?.to_owned();
    let spec = call.version()?;
    call.caller.require(AclOperation::Delete, Some(&subject)).await?;
    let is_permanent = call.flag("permanent");
    let force = call.is_forced().await?;
    let decide = move |catalog: &_| rules::delete_version(catalog, &subject, spec, is_permanent, force);
    Ok(reply(&call.registry.store.change(&call.caller.principal, decide).await?))
}
