//! What the nodes are told of each other's clocks and disks.

use anabranch_api::internal::heartbeat_response::ClockVerdict;
use anabranch_api::internal::{ClockReading, HeartbeatResponse};

use super::*;

const DAY_MS: i64 = 86_400_000;

impl Cluster {
    /// Each node sends two heartbeats with a tick between them. Returns the answers to the second ones.
    fn exchange(&mut self, requests: &[HeartbeatRequest]) -> Vec<HeartbeatResponse> {
        let own_clock = ClockReading { process_id: "metadata".into(), wall_ms: 0 };
        let round = |cluster: &mut Self| {
            let answer = |request: &HeartbeatRequest| {
                cluster.controller.answer(request.clone(), own_clock.clone(), cluster.now)
            };
            requests.iter().map(answer).collect()
        };
        let _: Vec<_> = round(self);
        self.tick();
        round(self)
    }
}

/// A cluster of so many brokers, of which the first send heartbeats from these processes, with these clocks. The
/// metadata node's clock shows 0.
fn verdicts(brokers: i32, clocks: &[(&str, i64)]) -> Vec<Option<ClockVerdict>> {
    let mut cluster = Cluster::new(1);
    let sessions: Vec<_> = (1..=brokers).map(|id| cluster.broker(id)).collect();
    let with_clock = |(session, (process, wall_ms)): (HeartbeatRequest, &(&str, i64))| HeartbeatRequest {
        clock: Some(ClockReading { process_id: (*process).into(), wall_ms: *wall_ms }),
        ..session
    };
    let requests: Vec<_> = sessions.into_iter().zip(clocks).map(with_clock).collect();
    cluster.exchange(&requests).into_iter().map(|response| response.clock_verdict).collect()
}

#[test]
fn each_node_hears_how_far_it_is_from_the_majority_even_if_the_metadata_leader_is_the_wrong_one() {
    let skews = |skews: [i64; 3]| skews.map(|skew_ms| Some(ClockVerdict::SkewMs(skew_ms)));
    assert_eq!(verdicts(3, &[("a", 0), ("b", DAY_MS), ("c", 0)]), skews([0, DAY_MS, 0]));
    assert_eq!(verdicts(3, &[("a", DAY_MS), ("b", DAY_MS), ("c", DAY_MS)]), skews([0, 0, 0]));
}

#[test]
fn clocks_that_agree_are_no_majority_among_more_that_are_silent_or_differ() {
    assert_eq!(verdicts(3, &[("a", 0)]), [None]);
    assert_eq!(verdicts(1, &[("a", DAY_MS)]), [Some(ClockVerdict::ClocksDisagree(true))]);
}

#[test]
fn the_processes_on_one_machine_are_no_majority_against_most_brokers() {
    let mut cluster = Cluster::new(1);
    let mut sessions: Vec<_> = (1..=3).map(|id| cluster.broker(id)).collect();
    sessions.push(cluster.join(Role::Coordinator, None, "first"));
    // Broker 1, the coordinator and the metadata leader share a clock that is a day behind.
    for (index, (session, wall_ms)) in sessions.iter_mut().zip([0, DAY_MS, DAY_MS, 0]).enumerate() {
        session.clock = Some(ClockReading { process_id: index.to_string(), wall_ms });
    }
    assert_eq!(cluster.exchange(&sessions)[0].clock_verdict, Some(ClockVerdict::ClocksDisagree(true)));
}

#[test]
fn the_nodes_in_one_process_have_one_clock() {
    assert_eq!(verdicts(2, &[("metadata", 0), ("metadata", 0)]), [Some(ClockVerdict::LoneClock(true)); 2]);
}

#[test]
fn a_full_disk_is_known_to_every_broker_and_to_health_until_its_session_ends() {
    let mut cluster = Cluster::new(1);
    let healthy = cluster.broker(1);
    let full =
        HeartbeatRequest { disk_is_full: true, problems: vec!["it is full".into()], ..cluster.broker(2) };
    assert_eq!(cluster.exchange(&[healthy.clone(), full])[0].brokers_with_full_disks, [2]);
    assert_eq!(cluster.controller.node_problems(), ["broker 2: it is full"]);
    cluster.fence(2);
    assert_eq!(cluster.exchange(&[healthy])[0].brokers_with_full_disks, [0; 0]);
    assert_eq!(cluster.controller.node_problems(), [""; 0]);
}
