//! The cluster looks after itself under load, with no command.

use anabranch_client::{ClusterStatus, ConfigChange, ConfigScope};
use anabranch_testkit::history::Event;
use anabranch_testkit::{DEADLINE, Node};

use super::kafka_load;
use super::load::{CACHED, SYNCED};
use super::rig::{BROKERS, Rig, Setup};

impl Rig {
    /// Waits until the cluster is healthy, has nothing more to move, and `is_done` agrees.
    async fn until_settled(&mut self, what: &str, is_done: impl Fn(&ClusterStatus) -> bool) {
        let unsettled = async |rig: &mut Self| {
            let status = rig.admins[0].cluster_status().await.unwrap();
            let is_settled =
                status.healthy && status.automatic_moves.is_empty() && status.moving_partitions == 0;
            Vec::from_iter((!is_settled || !is_done(&status)).then(|| format!("{:?}", status.problems)))
        };
        let took = self.until(what, 2 * DEADLINE, unsettled).await;
        let brokers = self.admins[0].cluster_status().await.unwrap().brokers;
        let counts = Vec::from_iter(brokers.iter().map(|broker| broker.replicas));
        self.say(format!("{what} took {took:.1?}, and the brokers have {counts:?} replicas"));
        self.expect_recovery().await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_fourth_broker_gets_its_share_and_a_dead_one_is_rebuilt_with_nothing_lost() {
    let mut rig = Rig::start(Setup { has_spare_broker: true, ..Setup::default() }).await;
    let delays = ConfigChange::new(ConfigScope::Cluster)
        .set("auto.replica.balance.delay.ms", "3000")
        .set("auto.replica.rebuild.delay.ms", "5000");
    rig.admins[0].alter_configs(delays).await.unwrap();
    kafka_load::start(&mut rig).await;
    rig.expect_recovery().await;

    rig.cluster.restart(Node::Broker(BROKERS)).await;
    rig.down.clear();
    rig.until_settled("the fourth broker's share", |status| {
        let counts = || status.brokers.iter().map(|broker| broker.replicas);
        // The bytes and the traffic, which are in a few partitions, count too.
        status.brokers.len() == 4 && counts().max().unwrap() - counts().min().unwrap() <= 4
    })
    .await;
    for topic in [SYNCED, CACHED] {
        let partitions = rig.describe(topic).await;
        assert!(partitions.iter().any(|partition| partition.in_sync_replicas.contains(&4)), "{partitions:?}");
    }

    rig.cluster.kill(Node::Broker(2));
    rig.down.insert(Node::Broker(2));
    rig.admins.remove(1);
    rig.until_settled("the rebuild", |status| status.brokers[1].replicas == 0).await;

    let history = rig.finish().await;
    println!("checked {} records", history.count(|event| matches!(event, Event::Acknowledged { .. })));
}
