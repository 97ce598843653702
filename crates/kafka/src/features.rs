//! Feature levels (KIP-584), which tell clients and tools what they may use. Each follows from the release and
//! the cluster version.

use anabranch_cluster::Image;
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

/// KIP-932, with the dead-letter topics of KIP-1191.
const SHARE_LEVEL: (&str, i16) = ("share.version", 2);

fn levels(image: &Image) -> impl Iterator<Item = (&'static str, i16)> + use<> {
    LEVELS.into_iter().chain(image.require_share_groups().is_ok().then_some(SHARE_LEVEL))
}

/// Versions before 3 leave them out.
pub(crate) fn with_features(image: &Image, response: ApiVersionsResponse) -> ApiVersionsResponse {
    let supported = levels(image).map(|(name, level)| {
        SupportedFeatureKey::default().with_name(name.into()).with_min_version(level).with_max_version(level)
    });
    let finalized = levels(image).map(|(name, level)| {
        let feature = FinalizedFeatureKey::default().with_name(name.into());
        feature.with_min_version_level(level).with_max_version_level(level)
    });
    response
        .with_supported_features(supported.collect())
        .with_finalized_features(finalized.collect())
        .with_finalized_features_epoch(0)
}

/// As in Kafka, the updates succeed or fail together. They succeed if they change nothing.
async fn update_features(call: &Call, request: UpdateFeaturesRequest) -> UpdateFeaturesResponse {
    let updates = request.feature_updates;
    let image = call.image();
    let check_all = |()| updates.iter().try_for_each(|update| check_unchanged(&image, update));
    let outcome = call.check_cluster(Operation::Alter).and_then(check_all);
    let (code, message) = Refusal::of(&outcome);
    let results = updates.into_iter().filter(|_| outcome.is_ok() && call.version < 2).map(|update| {
        UpdatableFeatureResult::default().with_feature(update.feature).with_error_message(None)
    });
    UpdateFeaturesResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_results(results.collect())
}

fn check_unchanged(image: &Image, update: &FeatureUpdateKey) -> Result<(), Refusal> {
    let name = update.feature.as_str();
    let level = levels(image).find(|(known, _)| *known == name).map_or(0, |(_, level)| level);
    if update.max_version_level == level {
        return Ok(());
    }
    let message = format!("{name:.255} is at level {level}, which is fixed in this release of Anabranch");
    Err(Refusal::new(ResponseError::InvalidUpdateVersion, &message))
}
