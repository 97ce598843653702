//! Decides which outdated pod may be replaced now.

use std::cmp::Reverse;

use anabranch_client::{ClusterStatus, MetadataNodeState as State};

use super::sets::{Pod, Role, Set};

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step<'a> {
    Wait(String),
    /// The pod serves, so the disruption budget has a say.
    Evict(&'a Pod),
    /// The pod is down already, and its new spec may be the remedy.
    Delete(&'a Pod),
}

pub(super) fn has_outdated_pods(sets: &[Set]) -> bool {
    sets.iter().flat_map(|set| &set.pods).any(|pod| pod.is_outdated)
}

/// The next step, and the set that it is for. There is none if no pod is outdated. `status` is the cluster's own word
/// on its health, or why it gave none.
pub(super) fn next_step<'a>(
    sets: &'a [Set],
    status: &Result<ClusterStatus, String>,
) -> Option<(&'a Set, Step<'a>)> {
    let pods = || sets.iter().flat_map(|set| set.pods.iter().map(move |pod| (set, pod)));
    let mut outdated: Vec<_> = pods().filter(|(_, pod)| pod.is_outdated).collect();
    outdated.sort_by_key(|(set, pod)| {
        let leads = set.role == Role::Metadata && metadata_state(status, pod) == Some(State::Leader);
        (set.role, leads, Reverse(pod.id))
    });
    let (next_set, next_pod) = *outdated.first()?;
    let wait = |reason| Some((next_set, Step::Wait(reason)));

    if let Some(set) = sets.iter().find(|set| !set.is_observed) {
        return wait(format!("Kubernetes has yet to act on the change to {}", set.name));
    }
    if let Some((_, pod)) = pods().find(|(_, pod)| pod.is_terminating) {
        return wait(format!("{} is stopping", pod.name));
    }
    // The new spec may be what is wrong, and a pod that is down for a moment would then stay down.
    let is_failing = |pod: &Pod| !pod.is_outdated && !pod.is_ready && (pod.is_stopped || pod.has_restarted);
    if let Some((_, pod)) = pods().find(|(_, pod)| is_failing(pod)) {
        return wait(format!("{} is not ready", pod.name));
    }
    if let Some((set, pod)) = outdated.iter().find(|(set, pod)| is_down(set.role, pod, status)) {
        return Some((set, Step::Delete(pod)));
    }
    if let Some((_, pod)) = pods().find(|(_, pod)| !pod.is_ready) {
        return wait(format!("{} is not ready", pod.name));
    }
    if let Some(set) = sets.iter().find(|set| !set.is_available) {
        return wait(format!("not every pod of {} has been ready for minReadySeconds", set.name));
    }
    match status {
        Ok(status) if status.healthy => Some((next_set, Step::Evict(next_pod))),
        Ok(status) => wait(status.problems.join("; ")),
        Err(reason) => wait(format!("the cluster does not say whether it is healthy: {reason}")),
    }
}

fn metadata_state(status: &Result<ClusterStatus, String>, pod: &Pod) -> Option<State> {
    let nodes = &status.as_ref().ok()?.metadata_nodes;
    nodes.iter().find(|node| node.id == Some(pod.id)).map(|node| node.state())
}

/// Unready is not enough: a broker that is catching up on some partitions may be needed for others.
fn is_down(role: Role, pod: &Pod, status: &Result<ClusterStatus, String>) -> bool {
    let takes_part = match role {
        Role::Metadata => {
            matches!(metadata_state(status, pod), Some(State::Leader | State::Follower | State::CatchingUp))
        }
        Role::Broker => {
            status.iter().flat_map(|status| &status.brokers).any(|broker| broker.id == pod.id && broker.live)
        }
    };
    // A cluster that gives no answer says nothing about a pod that runs.
    !pod.is_ready && !takes_part && (status.is_ok() || pod.is_stopped)
}

#[cfg(test)]
mod tests {
    use anabranch_api::message;
    use anabranch_client::{BrokerStatus, MetadataNodeStatus};

    use super::*;

    /// Three outdated and ready pods of each role. Metadata node 2 leads.
    struct World {
        sets: [Set; 2],
        status: Result<ClusterStatus, String>,
    }

    impl World {
        fn new() -> Self {
            let set = |name: &str, role| {
                let pod = |id| Pod {
                    name: format!("{name}-{id}"),
                    id,
                    is_outdated: true,
                    is_ready: true,
                    ..Pod::default()
                };
                let pods = (0..3).map(pod).collect();
                Set {
                    name: name.to_owned(),
                    uid: String::new(),
                    role,
                    is_observed: true,
                    is_available: true,
                    pods,
                }
            };
            let node = |id| {
                let state = if id == 2 { State::Leader } else { State::Follower };
                message!(MetadataNodeStatus { id: Some(id), state: state.into() })
            };
            let status = message!(ClusterStatus {
                healthy: true,
                metadata_nodes: (0..3).map(node).collect(),
                brokers: (0..3).map(|id| message!(BrokerStatus { id: id, live: true })).collect(),
            });
            Self { sets: [set("broker", Role::Broker), set("metadata", Role::Metadata)], status: Ok(status) }
        }

        fn pod(&mut self, name: &str) -> &mut Pod {
            self.sets.iter_mut().flat_map(|set| &mut set.pods).find(|pod| pod.name == name).unwrap()
        }

        fn next(&self) -> String {
            match next_step(&self.sets, &self.status) {
                None => "done".to_owned(),
                Some((_, Step::Wait(reason))) => format!("wait: {reason}"),
                Some((_, Step::Evict(pod))) => format!("evict {}", pod.name),
                Some((_, Step::Delete(pod))) => format!("delete {}", pod.name),
            }
        }
    }

    #[test]
    fn the_metadata_nodes_go_first_with_their_leader_last_and_then_the_brokers() {
        let mut world = World::new();
        for name in ["metadata-1", "metadata-0", "metadata-2", "broker-2", "broker-1", "broker-0"] {
            assert_eq!(world.next(), format!("evict {name}"));
            world.pod(name).is_outdated = false;
        }
        assert_eq!(world.next(), "done");
    }

    #[test]
    fn no_pod_that_serves_is_stopped_while_anything_is_amiss() {
        type Fault = fn(&mut World);
        let faults: [(Fault, &str); 6] = [
            (|world| world.sets[0].is_observed = false, "has yet to act"),
            (|world| world.pod("broker-0").is_terminating = true, "broker-0 is stopping"),
            (|world| world.pod("broker-0").is_ready = false, "broker-0 is not ready"),
            (|world| world.sets[0].is_available = false, "minReadySeconds"),
            (|world| world.status = Err("no answer".to_owned()), "no answer"),
            (
                |world| {
                    world.status = Ok(message!(ClusterStatus { problems: vec!["a disk is full".to_owned()] }))
                },
                "a disk is full",
            ),
        ];
        for (inflict, reason) in faults {
            let mut world = World::new();
            inflict(&mut world);
            assert!(world.next().starts_with("wait") && world.next().contains(reason), "{}", world.next());
        }
    }

    #[test]
    fn a_pod_that_is_down_is_replaced_out_of_turn_and_then_waited_for() {
        let mut world = World::new();
        world.pod("broker-0").is_ready = false;
        world.status.as_mut().unwrap().brokers[0].live = false;
        assert_eq!(world.next(), "delete broker-0");
        world.pod("broker-0").is_outdated = false;
        assert_eq!(world.next(), "wait: broker-0 is not ready");
    }

    #[test]
    fn no_second_pod_gets_a_spec_on_which_the_first_fails() {
        let mut world = World::new();
        for (id, name) in [(1, "broker-1"), (2, "broker-2")] {
            world.pod(name).is_ready = false;
            world.status.as_mut().unwrap().brokers[id].live = false;
        }
        world.pod("broker-2").is_outdated = false;
        world.pod("broker-2").has_restarted = true;
        assert_eq!(world.next(), "wait: broker-2 is not ready");
        // The spec has been mended.
        world.pod("broker-2").is_outdated = true;
        assert_eq!(world.next(), "delete broker-2");
    }

    #[test]
    fn without_word_from_the_cluster_only_a_pod_that_does_not_run_counts_as_down() {
        let mut world = World::new();
        world.status = Err("no answer".to_owned());
        world.pod("broker-0").is_ready = false;
        assert_eq!(world.next(), "wait: broker-0 is not ready");
        world.pod("broker-0").is_stopped = true;
        assert_eq!(world.next(), "delete broker-0");
    }
}
