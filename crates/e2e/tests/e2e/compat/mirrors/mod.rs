//! Mirrors of Apache Kafka. They need both systems, so they ignore `TEST_AGAINST`.

mod moving;
mod trying;

use super::stage::Stage;
use crate::support::Target;

/// The same topic and group in another cluster.
fn also_on(stage: &Stage, target: Target) -> Stage {
    Stage { target, topic: stage.topic.clone(), group: stage.group.clone() }
}
