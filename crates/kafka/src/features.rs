//! Feature levels (KIP-584), which tell clients and tools what they may use. Each is fixed in a release.

use anabranch_cluster::security::Operation;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::{FinalizedFeatureKey, SupportedFeatureKey};
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::update_features_response::UpdatableFeatureResult;
use kafka_protocol::messages::{ApiVersionsResponse, UpdateFeaturesRequest, UpdateFeaturesResponse};

use crate::apis::{Api, api};
use crate::call::Call;
use crate::errors::Refusal;
use crate::shape::Shape::{self, FewRows, Since, Text, Until};
use crate::shape::{BOOL, I8, I16, I32};

const UPDATE: &[Shape] = &[I32, FewRows(&[Text, I16, Until(0, &BOOL), Since(1, &I8)]), Since(1, &BOOL)];

pub(crate) const APIS: &[Api] =
    &[api!(UpdateFeatures, UpdateFeaturesRequest, 0..=2, UPDATE, update_features)];

/// Any other feature is at level 0, which is off.
const LEVELS: [(&str, i16); 4] = [
    // KIP-966.
    ("eligible.leader.replicas.version", 1),
    // KIP-848.
    ("group.version", 1),
    // 4.1-IV1. Tools take it for the release of Kafka, and our requests and responses are those of 4.1.
    ("metadata.version", 27),
    // KIP-890.
    ("transaction.version", 2),
];

/// Versions before 3 leave them out.
pub(crate) fn with_features(response: ApiVersionsResponse) -> ApiVersionsResponse {
    let supported = LEVELS.map(|(name, level)| {
        SupportedFeatureKey::default().with_name(name.into()).with_min_version(level).with_max_version(level)
    });
    let finalized = LEVELS.map(|(name, level)| {
        let feature = FinalizedFeatureKey::default().with_name(name.into());
        feature.with_min_version_level(level).with_max_version_level(level)
    });
    response
        .with_supported_features(supported.into())
        .with_finalized_features(finalized.into())
        .with_finalized_features_epoch(0)
}

/// As in Kafka, the updates succeed or fail together. They succeed if they change nothing.
async fn update_features(call: &Call, request: UpdateFeaturesRequest) -> UpdateFeaturesResponse {
    let updates = request.feature_updates;
    let outcome =
        call.check_cluster(Operation::Alter).and_then(|()| updates.iter().try_for_each(check_unchanged));
    let (code, message) = Refusal::of(&outcome);
    let results = updates.into_iter().filter(|_| outcome.is_ok() && call.version < 2).map(|update| {
        UpdatableFeatureResult::default().with_feature(update.feature).with_error_message(None)
    });
    UpdateFeaturesResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_results(results.collect())
}

fn check_unchanged(update: &FeatureUpdateKey) -> Result<(), Refusal> {
    let name = update.feature.as_str();
    let level = LEVELS.iter().find(|(known, _)| *known == name).map_or(0, |(_, level)| *level);
    if update.max_version_level == level {
        return Ok(());
    }
    let message = format!("{name:.255} is at level {level}, which is fixed in this release of Anabranch");
    Err(Refusal::new(ResponseError::InvalidUpdateVersion, &message))
}
