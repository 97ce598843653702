//! Share groups: their members, their sessions and records, and their start offsets.

pub(crate) mod consumer;
mod members;
mod offsets;
mod records;
mod sessions;

use anabranch_testkit::eventually;
use anabranch_testkit::wire::groups::*;
use anabranch_testkit::wire::requests::{batch, text};
use kafka_protocol::messages::*;

use self::consumer::*;
use crate::cluster::{InProcess, Target};
use crate::configs;

type Scene = GroupFixture<InProcess>;

const UNKNOWN_TOPIC_OR_PARTITION: i16 = 3;
const INVALID_REQUEST: i16 = 42;
const INVALID_RECORD_STATE: i16 = 121;

/// A group that will begin at the first record, and a topic whose partition 0 has one batch of these values.
async fn scene_with(values: &[&str]) -> Scene {
    let mut scene = Scene::start().await;
    configure(&mut scene, "share.auto.offset.reset", "earliest").await;
    assert_eq!(scene.topic.write(&mut scene.wire, 0, batch(values)).await.error_code, 0);
    scene
}

async fn configure(scene: &mut Scene, name: &str, value: &str) {
    assert_eq!(configs::edit(&mut scene.wire, configs::GROUP, &scene.group, &[(name, 0, value)]).await, 0);
    let described = async || configs::described(&mut scene.wire, configs::GROUP, &scene.group).await;
    eventually("the config", described, |configs| configs[name].0 == value).await;
}

/// A member that has yet to join.
async fn stranger(scene: &Scene) -> ShareConsumer {
    ShareConsumer::new(
        scene.target.wire().await,
        scene.group.clone(),
        &scene.target.name("member"),
        scene.topic.clone(),
    )
}

/// A member that has been given some partition.
async fn member(scene: &Scene) -> ShareConsumer {
    let mut member = stranger(scene).await;
    member.beat_until(|assigned| !assigned.is_empty()).await;
    member
}
