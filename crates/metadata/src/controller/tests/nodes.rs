//! Registration, liveness and shards.

use super::*;

#[test]
fn a_repeated_registration_gets_the_same_answer_and_changes_nothing() {
    let mut cluster = Cluster::new(1);
    for request in [registration(Role::Broker, Some(1), "a"), registration(Role::Coordinator, None, "b")] {
        let granted = cluster.register(request.clone()).unwrap();
        assert_eq!(cluster.register(request).unwrap(), granted);
        assert_eq!(cluster.image.version, granted.epoch);
    }
}

#[test]
fn a_silent_broker_is_fenced_and_leads_again_when_it_returns() {
    let mut cluster = Cluster::new(1);
    let one = cluster.broker(1);
    let two = cluster.broker(2);
    cluster.create(topic("t", 2)).unwrap();
    cluster.pass(SESSION * 9 / 10, &[&one]);
    assert_eq!(cluster.leaders("t"), [Some(2), Some(1)]);
    cluster.pass(SESSION / 5, &[&one]);
    assert_eq!(cluster.leaders("t"), [None, Some(1)]);
    assert_eq!(cluster.beat(&two).unwrap_err().code(), ErrorCode::NodeFenced);

    assert!(cluster.broker(2).epoch > two.epoch);
    assert_eq!(cluster.leaders("t"), [Some(2), Some(1)]);
}

#[test]
fn a_restarted_broker_leads_at_once_under_new_epochs_and_its_predecessor_is_refused() {
    let mut cluster = Cluster::new(1);
    let old = cluster.broker(1);
    cluster.create(topic("t", 1)).unwrap();
    cluster.join(Role::Broker, Some(1), "second");
    assert_eq!(cluster.image.topic("t").unwrap().partitions[0].leader_epoch, 1);
    assert_eq!(cluster.beat(&old).unwrap_err().code(), ErrorCode::NodeRefused);
    assert_eq!(cluster.stop(&old).unwrap_err().code(), ErrorCode::NodeRefused);
    assert!(cluster.is_live(1));
}

#[test]
fn a_stale_leader_never_refuses_a_newer_process() {
    let mut cluster = Cluster::new(1);
    let old = cluster.broker(1);
    let newer = HeartbeatRequest { epoch: old.epoch + 5, incarnation: "second".into(), ..old };
    assert_eq!(cluster.beat(&newer).unwrap_err().code(), ErrorCode::NodeFenced);
}

#[test]
fn a_pause_of_the_leader_fences_nobody() {
    let mut cluster = Cluster::new(1);
    let one = cluster.broker(1);
    cluster.pass(SESSION, &[&one]);
    cluster.now += SESSION * 20;
    cluster.tick();
    assert!(cluster.is_live(1));
    cluster.pass(SESSION, &[]);
    assert!(!cluster.is_live(1));
}

#[test]
fn a_new_leader_gives_everyone_a_whole_session() {
    let mut cluster = Cluster::new(1);
    cluster.broker(1);
    cluster.pass(SESSION * 9 / 10, &[]);
    cluster.fail_over();
    cluster.pass(SESSION * 9 / 10, &[]);
    assert!(cluster.is_live(1));
    cluster.pass(SESSION / 5, &[]);
    assert!(!cluster.is_live(1));
}

#[test]
fn another_directory_cannot_take_a_brokers_id_while_it_is_live_or_has_the_only_replica() {
    let mut cluster = Cluster::new(1);
    let sessions = [cluster.broker(1), cluster.broker(2)];
    let wiped = |id| {
        let mut request = registration(Role::Broker, Some(id), "second");
        request.details.as_mut().unwrap().directory_id = "wiped".into();
        request
    };
    assert!(cluster.register(wiped(2)).unwrap_err().message().contains("broker 2 is running at"));
    sessions.iter().for_each(|session| cluster.stop(session).unwrap());
    assert!(cluster.register(wiped(1)).unwrap_err().message().contains("the only whole replica of __"));
    cluster.register(wiped(2)).unwrap();
}

#[test]
fn a_registration_that_is_foreign_or_malformed_is_refused() {
    type Spoil = fn(&mut RegisterRequest);
    let cases: [(Spoil, ErrorCode); 7] = [
        (|request| request.cluster_id = "other".into(), ErrorCode::NodeRefused),
        (|request| request.details.as_mut().unwrap().min_version = 99, ErrorCode::NodeRefused),
        (|request| request.details.as_mut().unwrap().rack = "r".repeat(70_000), ErrorCode::InvalidRequest),
        (|request| request.details = None, ErrorCode::InvalidRequest),
        (|request| request.role = 99, ErrorCode::InvalidRequest),
        (|request| request.id = None, ErrorCode::InvalidRequest),
        (|request| request.id = Some(-1), ErrorCode::InvalidRequest),
    ];
    for (spoil, code) in cases {
        let mut request = registration(Role::Broker, Some(1), "first");
        spoil(&mut request);
        assert_eq!(Cluster::new(1).register(request).unwrap_err().code(), code);
    }
}

#[test]
fn shards_spread_evenly_over_the_coordinators_that_are_live() {
    let mut cluster = Cluster::new(1);
    let a = cluster.join(Role::Coordinator, None, "a");
    let broker = cluster.broker(1);
    assert_eq!(cluster.shard_counts(), [32]);
    let b = cluster.join(Role::Coordinator, None, "b");
    cluster.join(Role::Coordinator, None, "c");
    assert_eq!(cluster.shard_counts(), [12, 10, 10]);

    cluster.pass(SESSION * 2, &[&broker, &a, &b]);
    assert_eq!((cluster.shard_counts(), cluster.image.coordinators.len()), (vec![16, 16], 2));
    cluster.stop(&a).unwrap();
    cluster.stop(&a).unwrap();
    assert_eq!(cluster.shard_counts(), [32]);
}

#[test]
fn a_change_waits_for_each_live_node_until_it_applies_it_or_is_fenced() {
    let mut cluster = Cluster::new(1);
    let mut broker = cluster.broker(1);
    let _silent = cluster.join(Role::Coordinator, Some(7), "a");
    let Altered::Done { version } = cluster.create(topic("t", 1)).unwrap() else { panic!("not done") };
    let lagging_node =
        |cluster: &Cluster| Some(cluster.controller.lagging_node(&cluster.image, version)?.to_string());
    assert_eq!(lagging_node(&cluster).as_deref(), Some("broker 1"));
    broker.applied_version = version;
    assert_eq!(cluster.beat(&broker), Ok(true));
    assert_eq!(lagging_node(&cluster).as_deref(), Some("coordinator 7"));
    cluster.pass(SESSION * 2, &[&broker]);
    assert_eq!(lagging_node(&cluster), None);
}
