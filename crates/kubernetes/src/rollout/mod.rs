//! Replaces the outdated pods of the metadata nodes and brokers, one at a time and only while the cluster is healthy.
//!
//! Their StatefulSets must start pods in parallel, since no pod is ready without the others. Kubernetes's own rolling
//! update then looks only at the pods that it has replaced, and stops the next one although another is down.

mod plan;
mod sets;

use std::time::Duration;

use anabranch_api::Result;
use anabranch_client::{Client, ClusterStatus};
use reqwest::Method;
use serde_json::json;

use self::plan::Step;
use self::sets::Set;
use crate::api::Api;

const POLL_INTERVAL: Duration = Duration::from_secs(2);
const STATUS_TIMEOUT: Duration = Duration::from_secs(10);

/// The rollouts of the cluster in this pod's namespace. All its state is in Kubernetes, so it may stop at any time.
#[derive(Debug)]
pub struct Rollouts {
    api: Api,
    /// The brokers' internal addresses.
    brokers: String,
    /// What was logged last.
    reported: String,
}

impl Rollouts {
    pub async fn in_pod(brokers: String) -> Result<Self> {
        Ok(Self { api: Api::in_pod().await?, brokers, reported: String::new() })
    }

    /// Runs for good.
    pub async fn run(mut self) -> Result<()> {
        loop {
            if let Err(error) = self.take_step().await
                && self.is_news(error.message())
            {
                tracing::warn!("{error}");
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    async fn take_step(&mut self) -> Result<()> {
        let pods_path = format!("/api/v1/namespaces/{}/pods", self.api.namespace);
        // The sets are read last, so that no pod is of a later revision than its set.
        let pods =
            self.api.get(&format!("{pods_path}?labelSelector=app.kubernetes.io/name=anabranch")).await?;
        let sets =
            self.api.get(&format!("/apis/apps/v1/namespaces/{}/statefulsets", self.api.namespace)).await?;
        let sets = sets::parse(&sets, &pods);
        let step =
            if plan::has_outdated_pods(&sets) { plan::next_step(&sets, &self.status().await) } else { None };
        let Some((set, step)) = step else {
            let done = "every pod is up to date and available";
            if sets.iter().all(|set| set.is_observed && set.is_available) && self.is_news(done) {
                tracing::info!("{done}");
            }
            return Ok(());
        };
        let (pod, is_serving) = match step {
            Step::Wait(reason) => {
                return self.report(set, "RolloutWaiting", format!("waiting: {reason}")).await;
            }
            Step::Evict(pod) => (pod, true),
            Step::Delete(pod) => (pod, false),
        };
        let path = format!("{pods_path}/{}", pod.name);
        let options = json!({ "preconditions": { "uid": pod.uid } });
        let outcome = if is_serving {
            let eviction = json!({
                "apiVersion": "policy/v1", "kind": "Eviction", "metadata": { "name": pod.name }, "deleteOptions": options,
            });
            self.api.call(Method::POST, &format!("{path}/eviction"), Some(eviction)).await
        } else {
            self.api.call(Method::DELETE, &path, Some(options)).await
        };
        match outcome {
            Ok(_) => self.report(set, "RolloutReplacing", format!("replacing {}", pod.name)).await,
            Err(error) => self.report(set, "RolloutWaiting", format!("waiting: {}: {error}", pod.name)).await,
        }
    }

    /// Each call connects anew, since the brokers move, and the cluster may even be another.
    async fn status(&self) -> Result<ClusterStatus, String> {
        let ask = async {
            let builder = Client::builder(&self.brokers).between_services().request_timeout(STATUS_TIMEOUT);
            builder.build_unconnected()?.cluster_status().await
        };
        ask.await.map_err(|error| error.to_string())
    }

    fn is_news(&mut self, message: &str) -> bool {
        std::mem::replace(&mut self.reported, message.to_owned()) != message
    }

    /// Tells the log, and whoever describes the set.
    async fn report(&mut self, set: &Set, reason: &str, message: String) -> Result<()> {
        if !self.is_news(&message) {
            return Ok(());
        }
        tracing::info!("{message}");
        let namespace = &self.api.namespace;
        let now = jiff::Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
        let event = json!({
            "metadata": { "generateName": format!("{}-", set.name) },
            "involvedObject": {
                "apiVersion": "apps/v1", "kind": "StatefulSet", "namespace": namespace, "name": set.name, "uid": set.uid,
            },
            "type": "Normal", "reason": reason, "message": message, "source": { "component": "anabranch-rollout" },
            "firstTimestamp": now, "lastTimestamp": now,
        });
        let path = format!("/api/v1/namespaces/{namespace}/events");
        if let Err(error) = self.api.call(Method::POST, &path, Some(event)).await {
            tracing::warn!("cannot record an event: {error}");
        }
        Ok(())
    }
}
