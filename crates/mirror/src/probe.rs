//! Tries a source before a mirror is given it, so that a wrong address, password or right is an error at once.

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::image::Mirror;
use anabranch_cluster::{Image, names};
use anabranch_record::Offset;
use futures_util::future::try_join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;

use crate::copy::session::{add_partition, empty_fetch};
use crate::source::catalog::{Catalog, SourcePartition, by_leader};
use crate::source::{FETCH_BY_ID, Source, at, check, failed};
use crate::topics::{Survey, survey};

/// Returns the source's cluster id.
pub(crate) async fn probe(image: &Image, mirror: &Mirror) -> Result<String> {
    let source = Source::of(mirror);
    source.check_settings()?;
    let catalog = source.catalog(None).await?;
    if catalog.cluster_id == image.cluster_id() {
        return Err(Error::new(ErrorCode::InvalidRequest, "the source is this cluster itself"));
    }
    check_named_topics(&source, mirror).await?;
    let survey = survey(&source, &catalog, image, mirror).await?;
    if let Some(error) = survey.problems.values().next() {
        return Err(error.clone());
    }
    if survey.topics.is_empty() && !image.mirrors.contains_key(mirror.name()) {
        let pattern = mirror.settings().topics();
        return Err(failed(format!(
            "the source has no topic to copy that matches {pattern:?}, or the mirror's user lacks Describe on it"
        )));
    }
    check_reading(&source, &catalog, &survey).await?;
    check_groups(&source, &catalog, mirror).await?;
    if mirror.settings().acls() {
        crate::acls::list(&source).await?;
    }
    Ok(catalog.cluster_id)
}

/// The alternatives of a pattern that are plain names, and the start of those that end in `.*`.
fn stems(pattern: &str) -> impl Iterator<Item = (&str, bool)> {
    let stems =
        pattern.split('|').map(|one| one.strip_suffix(".*").map_or((one, true), |stem| (stem, false)));
    stems.filter(|(stem, _)| stem.is_empty() || names::check_topic(stem).is_ok())
}

/// A source leaves out of its lists whatever the user may not describe, and refuses only what is asked for by name.
async fn check_named_topics(source: &Source, mirror: &Mirror) -> Result<()> {
    let named =
        stems(mirror.settings().topics()).filter(|(name, is_whole)| *is_whole && mirror.takes_topic(name));
    let catalog =
        source.catalog(Some(named.map(|(name, _)| name).filter(|name| !name.is_empty()).collect())).await?;
    let denied =
        catalog.refused.iter().find(|(_, code)| **code == ResponseError::TopicAuthorizationFailed.code());
    denied.map_or(Ok(()), |(name, code)| check(*code, "Describe", format_args!("topic {name:?}")))
}

/// Fetches from beyond the end of every partition, which also tries each leader's advertised address.
async fn check_reading(source: &Source, catalog: &Catalog, survey: &Survey) -> Result<()> {
    let partitions = survey.topics.iter().flat_map(|topic| {
        (0..topic.partitions).filter_map(|index| catalog.partition(&catalog.topics[&topic.name], index).ok())
    });
    let partitions: Vec<_> = partitions.collect();
    let by_leader = by_leader(&partitions);
    try_join_all(by_leader.iter().map(|(leader, led)| check_reading_at(source, leader, led))).await.map(drop)
}

async fn check_reading_at(source: &Source, leader: &str, partitions: &[&SourcePartition]) -> Result<()> {
    let advertised =
        |error: Error| failed(format!("{error}; that is the address which one of its brokers advertises"));
    let mut connection = source.connect(leader).await.map_err(advertised)?;
    let mut request = empty_fetch().with_max_wait_ms(0).with_max_bytes(1);
    partitions.iter().for_each(|partition| add_partition(&mut request, partition, Offset::MAX));
    let call = async {
        connection.version::<kafka_protocol::messages::ListGroupsRequest>()?;
        let version = connection.version::<FetchRequest>()?.min(FETCH_BY_ID - 1);
        connection.call_at(version, &request).await
    };
    for topic in call.await.map_err(|error| at(leader, &error))?.responses {
        let denied = ResponseError::TopicAuthorizationFailed.code();
        if topic.partitions.iter().any(|partition| partition.error_code == denied) {
            return check(denied, "Read", format_args!("topic {:?}", topic.topic.as_str()));
        }
    }
    Ok(())
}

/// A group that the user may not describe would lose its offsets in silence.
async fn check_groups(source: &Source, catalog: &Catalog, mirror: &Mirror) -> Result<()> {
    let pattern = mirror.settings().groups();
    let mut listed = Vec::new();
    for address in catalog.brokers.values().filter(|_| !pattern.is_empty()) {
        listed.extend(source.list_groups(address).await.unwrap_or_default());
    }
    for (stem, is_whole) in stems(pattern).filter(|_| !pattern.is_empty()) {
        let is_seen =
            !is_whole && !stem.is_empty() && listed.iter().any(|group| group.name.starts_with(stem));
        let group = if stem.is_empty() { names::MIRROR_CLIENT_ID } else { stem };
        if !is_seen
            && source.try_find_coordinator(group).await?.0 == ResponseError::GroupAuthorizationFailed.code()
        {
            let groups = if is_whole {
                format!("group {stem:?}")
            } else {
                format!("the groups that match \"{stem}.*\"")
            };
            return Err(failed(format!(
                "the mirror's user lacks Describe on {groups} at the source; see --groups"
            )));
        }
    }
    Ok(())
}
