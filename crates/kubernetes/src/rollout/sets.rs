//! The StatefulSets of the metadata nodes and brokers, with their pods, as the Kubernetes API lists them.

use serde_json::Value;

/// In the order in which they are upgraded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    Metadata,
    Broker,
}

#[derive(Clone, Debug)]
pub(super) struct Set {
    pub(super) name: String,
    pub(super) uid: String,
    pub(super) role: Role,
    /// Whether its status is of its latest spec.
    pub(super) is_observed: bool,
    /// Whether it has all its pods, and they have been ready for `minReadySeconds`.
    pub(super) is_available: bool,
    pub(super) pods: Vec<Pod>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Pod {
    pub(super) name: String,
    pub(super) uid: String,
    /// Its ordinal, which is its node's id.
    pub(super) id: i32,
    pub(super) is_outdated: bool,
    pub(super) is_ready: bool,
    pub(super) is_terminating: bool,
    /// Its container has not started, or waits to start again.
    pub(super) is_stopped: bool,
    pub(super) has_restarted: bool,
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Those of a StatefulSetList that are Anabranch's, with their pods from a PodList.
pub(super) fn parse(sets: &Value, pods: &Value) -> Vec<Set> {
    items(&sets["items"]).filter_map(|set| parse_set(set, pods)).collect()
}

fn parse_set(set: &Value, pods: &Value) -> Option<Set> {
    let spec = &set["spec"];
    let status = &set["status"];
    let labels = &spec["selector"]["matchLabels"];
    let role =
        match (labels["app.kubernetes.io/name"].as_str()?, labels["app.kubernetes.io/component"].as_str()?) {
            ("anabranch", "metadata") => Role::Metadata,
            ("anabranch", "broker") => Role::Broker,
            _ => return None,
        };
    let uid = &set["metadata"]["uid"];
    // With any other strategy, the pods are Kubernetes's to replace.
    let revision = (spec["updateStrategy"]["type"] == "OnDelete").then_some(&status["updateRevision"]);
    let pods: Vec<_> = items(&pods["items"])
        .filter(|pod| items(&pod["metadata"]["ownerReferences"]).any(|owner| owner["uid"] == *uid))
        .filter_map(|pod| parse_pod(pod, revision))
        .collect();
    let replicas = spec["replicas"].as_u64()?;
    Some(Set {
        name: text(&set["metadata"]["name"]),
        uid: text(uid),
        role,
        is_observed: status["observedGeneration"] == set["metadata"]["generation"],
        is_available: pods.len() as u64 == replicas
            && status["availableReplicas"].as_u64().unwrap_or(0) == replicas,
        pods,
    })
}

fn parse_pod(pod: &Value, revision: Option<&Value>) -> Option<Pod> {
    let metadata = &pod["metadata"];
    let name = text(&metadata["name"]);
    let containers = || items(&pod["status"]["containerStatuses"]);
    Some(Pod {
        is_stopped: containers().all(|one| one["state"]["running"].is_null()),
        has_restarted: containers().any(|one| one["restartCount"].as_u64() > Some(0)),
        id: name.rsplit_once('-')?.1.parse().ok()?,
        name,
        uid: text(&metadata["uid"]),
        is_outdated: revision
            .is_some_and(|revision| metadata["labels"]["controller-revision-hash"] != *revision),
        is_ready: items(&pod["status"]["conditions"])
            .any(|one| one["type"] == "Ready" && one["status"] == "True"),
        is_terminating: !metadata["deletionTimestamp"].is_null(),
    })
}
