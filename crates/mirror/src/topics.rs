//! Follows the source's topics: new ones that match, partition counts and configs.

use std::collections::BTreeMap;

use anabranch_api::internal::FollowTopic;
use anabranch_api::internal::mirror_edit::Edit;
use anabranch_api::{Error, ErrorCode, Result, TopicId};
use anabranch_cluster::Image;
use anabranch_cluster::config::{LANES_OF, Scope, Values, follows_source};
use anabranch_cluster::image::{Mirror, Topic};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::DescribeConfigsRequest;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResourceResult;

use crate::Link;
use crate::source::catalog::Catalog;
use crate::source::{Source, check};

const TOPICS_PER_REQUEST: usize = 500;
/// In DescribeConfigs, the type of resource that a topic is, and the source of a config that is set on it.
const TOPIC_RESOURCE: i8 = 2;
const SET_ON_TOPIC: i8 = 1;

/// What the source has that a mirror is to have too.
#[derive(Debug, Default)]
pub(crate) struct Survey {
    pub(crate) topics: Vec<FollowTopic>,
    /// By topic.
    pub(crate) problems: BTreeMap<String, Error>,
    pub(crate) notes: Vec<String>,
}

pub(crate) async fn survey(
    source: &Source,
    catalog: &Catalog,
    image: &Image,
    mirror: &Mirror,
) -> Result<Survey> {
    let mut survey = Survey::default();
    let mut names = Vec::new();
    for (name, _) in catalog.topics.iter().filter(|(_, topic)| !topic.is_internal) {
        match image.topic(name) {
            Some(topic) if topic.mirror.as_ref().is_some_and(|link| link.mirror == mirror.name()) => {
                names.extend(topic.followed().map(|_| name));
            }
            _ if mirror.takes_topic(name) => names.push(name),
            _ => {}
        }
    }

    let defaults = image.describe_topic_configs(None, &Topic::new(TopicId([0; 16]), ""));
    let defaults: Values = defaults.into_iter().map(|entry| (entry.name, entry.value)).collect();
    for names in names.chunks(TOPICS_PER_REQUEST) {
        let resource = |name: &&String| {
            let topic = DescribeConfigsResource::default().with_resource_type(TOPIC_RESOURCE);
            topic.with_resource_name((*name).clone().into()).with_configuration_keys(None)
        };
        let request = DescribeConfigsRequest::default().with_resources(names.iter().map(resource).collect());
        for described in source.call_any(&request).await?.results {
            let name = described.resource_name.to_string();
            let is_gone = described.error_code == ResponseError::UnknownTopicOrPartition.code();
            let Some(topic) = catalog.topics.get(&name).filter(|_| !is_gone) else { continue };
            if described.configs.iter().any(|config| &*config.name == LANES_OF) {
                survey
                    .notes
                    .push(format!("topic {name:?} is a lane topic, and is not copied; create it here"));
                continue;
            }
            let checked = check(described.error_code, "DescribeConfigs", format_args!("topic {name:?}"));
            if let Err(error) = checked.and_then(|()| check_is_ours(image, mirror, &name)) {
                survey.problems.insert(name, error);
                continue;
            }
            let configs = followed_configs(image, &defaults, &name, &described.configs, &mut survey.notes);
            let partitions = topic.leaders.len() as i32;
            survey.topics.push(FollowTopic { name, source_topic_id: topic.id(), partitions, configs });
        }
    }
    Ok(survey)
}

fn check_is_ours(image: &Image, mirror: &Mirror, name: &str) -> Result<()> {
    let Some(topic) = image.topic(name) else { return Ok(()) };
    let clash = match topic.mirror.as_ref().map(|link| link.mirror.as_str()) {
        Some(owner) if owner == mirror.name() => return Ok(()),
        None | Some("") => "exists here too, and is not this mirror's; delete it, or".to_owned(),
        Some(owner) => format!("belongs to the mirror {owner:?};"),
    };
    Err(Error::new(
        ErrorCode::TopicExists,
        format!("topic {name:?} {clash} leave it out with --exclude-topics"),
    ))
}

/// Those that are set on the source's topic, and those in which its brokers' defaults are not ours. Without the
/// latter, a topic that the source keeps for ever would lose its records a week after its promotion.
fn followed_configs(
    image: &Image,
    defaults: &Values,
    topic: &str,
    described: &[DescribeConfigsResourceResult],
    notes: &mut Vec<String>,
) -> Values {
    let mut configs = Values::new();
    for config in described.iter().filter(|config| follows_source(&config.name)) {
        let name = config.name.as_str();
        let is_set = config.config_source == SET_ON_TOPIC;
        let differs = |value: &&str| defaults.get(name).is_some_and(|ours| ours != value);
        let Some(value) = config.value.as_deref().filter(|value| is_set || differs(value)) else { continue };
        match Scope::Topic.check_value(image, name, value) {
            Ok(()) => drop(configs.insert(name.to_owned(), value.to_owned())),
            Err(_) => notes
                .push(format!("{name}={value} of topic {topic:?} is not supported here, and is left out")),
        }
    }
    configs
}

fn is_up_to_date(image: &Image, wanted: &FollowTopic) -> bool {
    let Some(topic) = image.topic(&wanted.name) else { return false };
    let Some(link) = topic.followed().filter(|link| link.stopped.is_empty()) else { return true };
    let configs = topic.configs.iter().filter(|(name, _)| follows_source(name));
    (wanted.source_topic_id.is_empty() || link.source_topic_id == wanted.source_topic_id)
        && topic.partitions.len() >= wanted.partitions as usize
        && configs.eq(&wanted.configs)
}

impl Link {
    /// Brings the mirror's topics up to date. The survey has the problems of those for which that failed.
    pub(crate) async fn follow_topics(&self, catalog: &Catalog) -> Result<Survey> {
        let (image, mirror) = self.current()?;
        let mut survey = survey(&self.source, catalog, &image, &mirror).await?;
        for wanted in survey.topics.iter().filter(|wanted| !is_up_to_date(&image, wanted)) {
            match self.edit(Edit::Follow(wanted.clone())).await {
                Ok(()) => {}
                Err(error) if matches!(error.code(), ErrorCode::Unavailable | ErrorCode::TimedOut) => {
                    return Err(error);
                }
                Err(error) => {
                    let error = error.context(format_args!("cannot follow topic {:?}", wanted.name));
                    survey.problems.insert(wanted.name.clone(), error);
                }
            }
        }
        Ok(survey)
    }
}
