//! `unclean.leader.election.enable`.

use anabranch_api::v1::config_resource::Resource;
use anabranch_api::v1::{AlterConfigsRequest, ConfigResource};
use anabranch_cluster::image::Partition;

use super::replicas::replicated;
use super::*;

impl Cluster {
    fn allow_unclean_elections(&mut self) {
        let request = AlterConfigsRequest {
            resource: Some(ConfigResource { resource: Some(Resource::Topic("t".into())) }),
            set: [("unclean.leader.election.enable".into(), "true".into())].into(),
            ..AlterConfigsRequest::default()
        };
        self.alter(Request::AlterConfigs(request)).unwrap();
    }
}

#[test]
fn setting_it_gives_an_offline_partition_the_replica_that_is_out_of_sync_and_records_the_loss() {
    let mut cluster = replicated(false);
    [3, 2, 1].into_iter().for_each(|id| cluster.fence(id));
    cluster.crash_back(3, (0, 9), false);
    assert_eq!(cluster.roles(), (None, vec![]));

    cluster.allow_unclean_elections();
    assert_eq!(cluster.roles(), (Some(3), vec![3]));
    assert!(cluster.partition().has_given_up(0) && !cluster.partition().has_candidates_outside_isr());
}

#[test]
fn a_replica_that_is_out_of_sync_leads_only_once_no_other_can() {
    let mut cluster = replicated(false);
    cluster.allow_unclean_elections();
    cluster.fence(3);
    cluster.crash_back(3, (0, 9), false);
    cluster.fence(1);
    assert_eq!((cluster.roles().0, cluster.partition().has_given_up(0)), (Some(2), false));
    cluster.fence(2);
    assert_eq!((cluster.roles().0, cluster.partition().has_given_up(0)), (Some(3), true));
}

#[test]
fn a_replica_that_lost_its_whole_log_is_never_chosen() {
    let mut cluster = replicated(false);
    cluster.allow_unclean_elections();
    [3, 2, 1].into_iter().for_each(|id| cluster.fence(id));
    let damaged =
        anabranch_api::internal::LogReport { partition: cluster.key(), damaged: true, ..Default::default() };
    let request = registration(Role::Broker, Some(3), "again");
    cluster.register(RegisterRequest { log_reports: vec![damaged], ..request }).unwrap();
    assert_eq!(cluster.roles(), (None, vec![]));
}

#[test]
fn a_replica_that_a_reassignment_is_adding_is_never_chosen() {
    let replicas = vec![NodeId(1), NodeId(2)];
    let mut partition = Partition { replicas, adding_replicas: vec![NodeId(2)], ..Partition::default() };
    crate::controller::unclean::elect_automatically(&mut partition, |id| id == NodeId(2));
    assert_eq!(partition.leader, None);
}
