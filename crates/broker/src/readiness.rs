//! Whether a broker has caught up, so that the next one may be restarted.

use anabranch_api::NodeId;
use anabranch_cluster::Image;
use parking_lot::Mutex;

/// A broker is ready from the moment in each session at which it is in sync wherever it can be. It then stays so,
/// since an overloaded cluster would otherwise take every broker away from its clients at once.
#[derive(Debug, Default)]
pub(crate) struct Readiness {
    caught_up_in_session: Mutex<Option<u64>>,
}

impl Readiness {
    pub(crate) fn obstacle(&self, broker: NodeId, image: &Image) -> Option<String> {
        let Some(session) = image.brokers.get(&broker).filter(|node| node.live).map(|node| node.epoch) else {
            return Some(format!("broker {broker} has no session with the metadata service"));
        };
        if *self.caught_up_in_session.lock() == Some(session) {
            return None;
        }
        let partitions = image.topics.values().flat_map(|topic| topic.partitions.iter());
        // With no leader there is nothing to catch up with, and no partition yet counts on a replica that a move brings.
        let behind = partitions.filter(|partition| {
            partition.leader.is_some()
                && partition.replicas.contains(&broker)
                && !partition.adding_replicas.contains(&broker)
                && !partition.in_sync_replicas.contains(&broker)
        });
        // Anybody may ask, so no topic is named.
        match behind.count() {
            0 => {
                *self.caught_up_in_session.lock() = Some(session);
                None
            }
            count => Some(format!("broker {broker} is catching up on {count} of its partitions")),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use anabranch_api::TopicId;
    use anabranch_api::internal::Node;
    use anabranch_cluster::image::{Partition, Topic};

    use super::*;

    const ME: NodeId = NodeId(1);
    const OTHER: NodeId = NodeId(2);

    fn image(session: u64, partition: Partition) -> Image {
        let mut image = Image::default();
        let id = TopicId([1; 16]);
        image.brokers.insert(ME, Arc::new(Node { epoch: session, live: true, ..Node::default() }));
        let name = "orders".to_owned();
        let partitions = [partition].into_iter().collect();
        let topic = Topic { partitions, ..Topic::new(id, &name) };
        image.topics.insert(id, Arc::new(topic));
        image
    }

    fn behind() -> Partition {
        let replicas = vec![OTHER, ME];
        let in_sync_replicas = vec![OTHER];
        Partition { replicas, in_sync_replicas, leader: Some(OTHER), ..Partition::default() }
    }

    #[test]
    fn a_broker_must_catch_up_once_in_each_session() {
        let readiness = Readiness::default();
        let in_sync = Partition { in_sync_replicas: vec![OTHER, ME], ..behind() };
        assert_eq!(
            readiness.obstacle(ME, &image(1, behind())).unwrap(),
            "broker 1 is catching up on 1 of its partitions"
        );
        assert_eq!(readiness.obstacle(ME, &image(1, in_sync)), None);
        assert_eq!(readiness.obstacle(ME, &image(1, behind())), None);
        assert!(readiness.obstacle(ME, &image(2, behind())).is_some());
    }

    #[test]
    fn neither_an_offline_partition_nor_a_move_holds_a_broker_back() {
        for partition in
            [Partition { leader: None, ..behind() }, Partition { adding_replicas: vec![ME], ..behind() }]
        {
            assert_eq!(Readiness::default().obstacle(ME, &image(1, partition)), None);
        }
    }
}
