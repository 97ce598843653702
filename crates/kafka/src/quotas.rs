//! Client quotas. Where Kafka has a null name for the default, we have an empty one.

use anabranch_api::v1::{AlterQuotaRequest, Quota, QuotaEntity};
use anabranch_cluster::security::Operation;
use futures_util::{StreamExt, stream};
use kafka_protocol::messages::describe_client_quotas_response::{EntityData, EntryData, ValueData};
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterClientQuotasResponse, DescribeClientQuotasRequest,
    DescribeClientQuotasResponse, alter_client_quotas_request as asked,
    alter_client_quotas_response as altered,
};

use crate::apis::{Api, api};
use crate::call::{Call, text};
use crate::errors::Refusal;
use crate::shape::Shape::{self, FewRows, Rows, Text};
use crate::shape::{BOOL, I8, I64};
use crate::topics::{AT_ONCE, invalid};

const DESCRIBE: &[Shape] = &[Rows(&[Text, I8, Text]), BOOL];
const ALTER: &[Shape] = &[FewRows(&[Rows(&[Text, Text]), Rows(&[Text, I64, BOOL])]), BOOL];

pub(crate) const APIS: &[Api] = &[
    api!(DescribeClientQuotas, DescribeClientQuotasRequest, 0..=1, DESCRIBE, describe_quotas),
    api!(AlterClientQuotas, AlterClientQuotasRequest, 0..=1, ALTER, alter_quotas),
];

const USER: &str = "user";
const CLIENT_ID: &str = "client-id";
/// There are no quotas of this type, so to ask for them finds none.
const ADDRESS: &str = "ip";

const EXACT: i8 = 0;
const DEFAULT: i8 = 1;
const ANY: i8 = 2;

fn parts(entity: &QuotaEntity) -> impl Iterator<Item = (&'static str, &str)> {
    let parts = [(USER, &entity.user), (CLIENT_ID, &entity.client_id)];
    parts.into_iter().filter_map(|(kind, name)| Some((kind, name.as_deref()?)))
}

async fn describe_quotas(call: &Call, request: DescribeClientQuotasRequest) -> DescribeClientQuotasResponse {
    let found = find(call, &request);
    let (code, message) = Refusal::of(&found);
    DescribeClientQuotasResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_entries(found.ok())
}

fn find(call: &Call, request: &DescribeClientQuotasRequest) -> Result<Vec<EntryData>, Refusal> {
    let quotas = call.gateway.list_quotas(&call.caller)?;
    let mut filters = Vec::<(&str, Option<&str>)>::new();
    for component in &request.components {
        let kind = component.entity_type.as_str();
        if ![USER, CLIENT_ID, ADDRESS].contains(&kind) || filters.iter().any(|(seen, _)| *seen == kind) {
            return Err(invalid(
                "a filter names each of user, client-id and ip at most once, and nothing else",
            ));
        }
        filters.push(match (component.match_type, component._match.as_deref()) {
            (EXACT, Some(name)) => (kind, Some(name)),
            (DEFAULT, None) => (kind, Some("")),
            (ANY, None) => (kind, None),
            _ => return Err(invalid("a filter has a name if it is exact, and otherwise none")),
        });
    }
    let entries = quotas.into_iter().filter_map(|Quota { entity, values }| {
        let entity = entity?;
        let has = |(kind, name): &(&str, Option<&str>)| {
            parts(&entity).any(|part| part.0 == *kind && name.is_none_or(|name| name == part.1))
        };
        let matches = filters.iter().all(has) && (!request.strict || parts(&entity).count() == filters.len());
        let entity = parts(&entity).map(|(kind, name)| {
            EntityData::default()
                .with_entity_type(kind.into())
                .with_entity_name((!name.is_empty()).then(|| text(name)))
        });
        let values = values
            .into_iter()
            .map(|(key, value)| ValueData::default().with_key(key.into()).with_value(value));
        matches.then(|| EntryData::default().with_entity(entity.collect()).with_values(values.collect()))
    });
    Ok(entries.collect())
}

async fn alter_quotas(call: &Call, request: AlterClientQuotasRequest) -> AlterClientQuotasResponse {
    let validate_only = request.validate_only;
    let entries = stream::iter(request.entries).map(|entry| async move {
        let (code, message) = Refusal::of(&alter_quota(call, &entry, validate_only).await);
        let entity = entry.entity.into_iter().map(|part| {
            altered::EntityData::default()
                .with_entity_type(part.entity_type)
                .with_entity_name(part.entity_name)
        });
        altered::EntryData::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_entity(entity.collect())
    });
    AlterClientQuotasResponse::default().with_entries(entries.buffered(AT_ONCE).collect().await)
}

async fn alter_quota(call: &Call, entry: &asked::EntryData, validate_only: bool) -> Result<(), Refusal> {
    call.check_cluster(Operation::AlterConfigs)?;
    let mut entity = QuotaEntity::default();
    for part in &entry.entity {
        let name = match part.entity_type.as_str() {
            USER => &mut entity.user,
            CLIENT_ID => &mut entity.client_id,
            _ => return Err(invalid("only users and client ids have quotas")),
        };
        if part.entity_name.as_deref() == Some("") || name.is_some() {
            return Err(invalid("an entity has each type at most once, and no empty name"));
        }
        *name = Some(part.entity_name.as_deref().unwrap_or_default().to_owned());
    }
    let (unset, set): (Vec<_>, Vec<_>) = entry.ops.iter().partition(|op| op.remove);
    let change = AlterQuotaRequest {
        entity: Some(entity),
        set: set.iter().map(|op| (op.key.to_string(), op.value)).collect(),
        unset: unset.iter().map(|op| op.key.to_string()).collect(),
        validate_only,
    };
    Ok(call.gateway.alter_quota(&call.caller, change).await?)
}
