//! `/config` and `/mode`, for a subject or for the whole registry.

use std::collections::BTreeMap;

use anabranch_catalog::{Code, Config, Mode, Refusal, rules};
use anabranch_client::AclOperation;
use axum::body::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};

use super::exchange::{Answer, Call, parse_body, reply};
use crate::messages::{ReservedIds, is_blank};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ConfigRequest {
    compatibility: Option<String>,
    /// Some clients send back the field that they were given.
    compatibility_level: Option<String>,
    normalize: Option<bool>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
struct ModeRequest {
    mode: Option<String>,
}

/// Any user may read the whole registry's settings.
async fn subject_to_read(call: &Call) -> Result<Option<&str>, Refusal> {
    let subject = call.optional_subject()?;
    if subject.is_some() {
        call.caller.require(AclOperation::Describe, subject).await?;
    }
    Ok(subject)
}

async fn subject_to_change(call: &Call) -> Result<Option<String>, Refusal> {
    let subject = call.optional_subject()?;
    call.caller.require(AclOperation::AlterConfigs, subject).await?;
    Ok(subject.map(str::to_owned))
}

fn describe(config: Config) -> Value {
    let mut described = json!({ "compatibilityLevel": config.compatibility.unwrap_or_default() });
    if let Some(normalize) = config.normalize {
        described["normalize"] = normalize.into();
    }
    described
}

pub(super) async fn config(call: Call) -> Answer {
    let subject = subject_to_read(&call).await?;
    let catalog = &call.snapshot().await?.catalog;
    match subject {
        Some(name) if catalog.own_config(subject) == Config::default() && !call.flag("defaultToGlobal") => {
            let message = format!("Subject '{name}' does not have subject-level compatibility configured.");
            Err(Code::SubjectHasNoConfig.because(message).into())
        }
        _ => Ok(reply(&describe(catalog.config(subject)))),
    }
}

pub(super) async fn set_config(call: Call, body: Bytes) -> Answer {
    let subject = subject_to_change(&call).await?;
    let request: ConfigRequest = parse_body(&body)?;
    if let Some((name, _)) = request.others.iter().find(|(_, value)| !is_blank(value) && **value != false) {
        let message =
            format!("The setting {name:?} is not supported. A config has `compatibility` and `normalize`.");
        return Err(Code::NotPermitted.because(message).into());
    }
    let compatibility =
        request.compatibility.or(request.compatibility_level).map(|level| level.parse()).transpose()?;
    let change = Config { compatibility, normalize: request.normalize };
    let force = call.is_forced().await?;
    let decide = move |catalog: &_| rules::set_config(catalog, subject.as_deref(), change, force);
    call.registry.store.change(&call.caller.principal, decide).await?;
    let mut changed = serde_json::Map::new();
    changed.extend(compatibility.map(|level| ("compatibility".to_owned(), level.name().into())));
    changed.extend(request.normalize.map(|normalize| ("normalize".to_owned(), normalize.into())));
    Ok(reply(&changed))
}

pub(super) async fn unset_config(call: Call) -> Answer {
    let subject = subject_to_change(&call).await?;
    let decide = move |catalog: &_| rules::unset_config(catalog, subject.as_deref());
    Ok(reply(&describe(call.registry.store.change(&call.caller.principal, decide).await?)))
}

pub(super) async fn mode(call: Call) -> Answer {
    let subject = subject_to_read(&call).await?;
    let catalog = &call.snapshot().await?.catalog;
    match subject {
        Some(name) if catalog.own_mode(subject).is_none() && !call.flag("defaultToGlobal") => {
            let message = format!("Subject '{name}' does not have subject-level mode configured.");
            Err(Code::SubjectHasNoMode.because(message).into())
        }
        _ => Ok(reply(&json!({ "mode": catalog.mode(subject) }))),
    }
}

pub(super) async fn set_mode(call: Call, body: Bytes) -> Answer {
    let subject = subject_to_change(&call).await?;
    let mode: Mode = parse_body::<ModeRequest>(&body)?.mode.unwrap_or_default().parse()?;
    let force = call.flag("force");
    let decide = move |catalog: &_| rules::set_mode(catalog, subject.as_deref(), mode, force);
    call.registry.store.change(&call.caller.principal, decide).await?;
    Ok(reply(&json!({ "mode": mode })))
}

pub(super) async fn unset_mode(call: Call) -> Answer {
    let subject = subject_to_change(&call).await?;
    let decide = move |catalog: &_| rules::unset_mode(catalog, subject.as_deref());
    Ok(reply(&json!({ "mode": call.registry.store.change(&call.caller.principal, decide).await? })))
}

pub(super) async fn reserve_ids(call: Call, body: Bytes) -> Answer {
    call.caller.require(AclOperation::AlterConfigs, None).await?;
    let ReservedIds { through } = parse_body(&body)?;
    call.registry
        .store
        .change(&call.caller.principal, move |catalog| rules::reserve_ids(catalog, through))
        .await?;
    Ok(reply(&ReservedIds { through }))
}
