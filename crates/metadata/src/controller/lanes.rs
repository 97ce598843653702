//! Creates lane topics, and keeps changes to their sources from breaking them.

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{LaneInfo, TopicInfo};
use anabranch_api::v1::CreateTopicRequest;
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::Image;
use anabranch_cluster::config::{LANE_COMPRESSION, LANES_OF, MAX_PARTITIONS_PER_TOPIC, Values};
use anabranch_cluster::image::Topic;
use anabranch_record::Lanes;

use super::{Controller, Draft, invalid};

pub(super) fn is_asked_for(request: &CreateTopicRequest) -> bool {
    request.lanes.is_some() || request.configs.contains_key(LANES_OF)
}

impl Controller {
    pub(super) fn create_lanes(&self, draft: &mut Draft, mut request: CreateTopicRequest) -> Result<()> {
        let image = draft.image();
        let source = match (&request.lanes, request.configs.remove(LANES_OF)) {
            (Some(view), None) if request.partitions.is_none() => image.require_topic(&view.source)?,
            (None, Some(name)) => image.require_topic(name.trim())?,
            _ => return Err(invalid(format!("give either the lanes, or {LANES_OF} and a partition count"))),
        };
        image.refuse_lanes(source, "make the lanes from")?;
        if source.internal {
            let message = format!("{:?} holds the cluster's own state, and cannot have lanes", source.name);
            return Err(Error::new(ErrorCode::NotAllowed, message));
        }
        // Until then the source may lack partitions that it has.
        super::restore::check_finished(image)?;
        let lanes = lanes_asked(&request, source)?;
        check_configs(image, source, &request.configs)?;
        check_nothing_stored(&request, source)?;
        self.check_partitions(image, 0, (source.partitions.len() * lanes.count()) as i32)?;

        let lanes = LaneInfo { source_id: source.id.to_bytes(), lanes_per_partition: lanes.count() as i32 };
        let id = draft.fresh_id().to_bytes();
        draft.push(Kind::Topic(TopicInfo {
            id,
            name: request.name,
            lanes: Some(lanes),
            configs: request.configs,
            ..Default::default()
        }));
        Ok(())
    }
}

fn lanes_asked(request: &CreateTopicRequest, source: &Topic) -> Result<Lanes> {
    let name = &source.name;
    let stored = source.partitions.len() as i32;
    let most = Lanes::MAX;
    let (lanes, fault) = match (&request.lanes, request.partitions) {
        (Some(view), _) => {
            let count = view.lanes_per_partition;
            (Lanes::new(count), format!("a partition has from 1 to {most} lanes, not {count}"))
        }
        (None, total) => (
            total.filter(|total| total % stored == 0).and_then(|total| Lanes::new(total / stored)),
            format!(
                "give a partition count that is 1 to {most} times the {stored} of {name:?}, such as {}",
                stored * 16
            ),
        ),
    };
    lanes.ok_or_else(|| Error::new(ErrorCode::InvalidPartitions, fault))
}

/// A lane topic chooses only whether its readers get the source's codec.
pub(super) fn check_configs(image: &Image, source: &Topic, configs: &Values) -> Result<()> {
    let fault = match configs.iter().find(|(name, _)| *name != LANE_COMPRESSION).or(configs.first_key_value())
    {
        None => return Ok(()),
        Some((config, _)) if config != LANE_COMPRESSION => {
            format!("a lane topic stores nothing of its own; set {config:?} on its source, {:?}", source.name)
        }
        Some((_, codec)) if !["producer", "uncompressed"].contains(&codec.trim()) => {
            format!("a lane topic's {LANE_COMPRESSION} must be producer or uncompressed, not {codec:?}")
        }
        Some(_) if image.cluster_version() < 2 => format!(
            "a lane topic's {LANE_COMPRESSION} needs cluster version 2; run `anabranch cluster raise-version 2`"
        ),
        Some(_) => return Ok(()),
    };
    Err(Error::new(ErrorCode::InvalidConfig, fault))
}

/// Some of Kafka's clients must give a replication factor, so the source's own is taken.
fn check_nothing_stored(request: &CreateTopicRequest, source: &Topic) -> Result<()> {
    let name = &source.name;
    let factor = source.partitions[0].target_replicas().count() as i32;
    let (code, remedy) = if !request.placements.is_empty() {
        (ErrorCode::InvalidPlacement, format!("it is where its source, {name:?}, is"))
    } else if request.replication_factor.is_some_and(|asked| asked != factor) {
        (
            ErrorCode::InvalidReplicationFactor,
            format!("give no replication factor, or the {factor} of {name:?}"),
        )
    } else {
        return Ok(());
    };
    Err(Error::new(code, format!("a lane topic stores nothing of its own; {remedy}")))
}

/// How many partitions the cluster's lane topics show.
pub(super) fn partition_count(image: &Image) -> usize {
    image.lane_topics.iter().map(|(_, id)| image.topics[id].partition_count()).sum()
}

/// How many partitions the lane topics of `source` gain if it grows to `total`.
pub(super) fn growth(image: &Image, source: &Topic, total: usize) -> Result<usize> {
    let gain = |topic: &Topic| match total * topic.lanes().count() {
        count if count <= MAX_PARTITIONS_PER_TOPIC as usize => Ok(count - topic.partition_count()),
        count => {
            let message = format!(
                "its lane topic {:?} would have {count} partitions, and may have at most {MAX_PARTITIONS_PER_TOPIC}",
                topic.name
            );
            Err(Error::new(ErrorCode::InvalidPartitions, message))
        }
    };
    image.lanes_of(source.id).map(|topic| gain(topic)).sum()
}

pub(super) fn check_has_none(image: &Image, source: &Topic) -> Result<()> {
    const MOST_NAMED: usize = 8;
    let names: Vec<_> = image.lanes_of(source.id).take(MOST_NAMED).map(|topic| topic.name.as_str()).collect();
    if names.is_empty() {
        return Ok(());
    }
    let message = format!("topic {:?} has lane topics; delete them first: {}", source.name, names.join(", "));
    Err(Error::new(ErrorCode::NotAllowed, message))
}
