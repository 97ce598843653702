//! Raises the cluster's version, once every node can run at the new one.

use std::collections::BTreeMap;

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{AuditRecord, ClusterInfo};
use anabranch_api::v1::VersionRange;
use anabranch_api::{Error, ErrorCode, NodeId, Result};

use super::operations::refused;
use super::{Controller, Draft, Member};

impl Controller {
    /// Moves the image on by a version, and returns that. A broker that has seen it refuses a metadata node whose
    /// directory is from before the quorum changed.
    pub fn mark_new_quorum(&self, draft: &mut Draft) -> u64 {
        if let Some(cluster) = draft.image().cluster.clone() {
            draft.push(Kind::Cluster(cluster));
        }
        draft.version_so_far()
    }

    /// Returns the version of the image that shows it. A broker that is down counts as it last registered.
    pub fn raise_version(
        &self,
        draft: &mut Draft,
        version: u32,
        metadata_nodes: &BTreeMap<NodeId, VersionRange>,
        audit_records: Vec<AuditRecord>,
    ) -> Result<u64> {
        let image = draft.image();
        let unfounded = || Error::new(ErrorCode::Unavailable, "the cluster has not been founded yet");
        let cluster = image.cluster.clone().ok_or_else(unfounded)?;
        if version < cluster.cluster_version {
            return Err(refused(format!(
                "the cluster is at version {}, and cannot go back",
                cluster.cluster_version
            )));
        }
        let others = image.brokers.values().chain(image.coordinators.values()).filter_map(|node| {
            let details = node.details.as_ref()?;
            Some((Member::of(node).to_string(), details.min_version..=details.max_version))
        });
        let unable = (metadata_nodes.iter())
            .map(|(id, range)| (format!("metadata node {id}"), range.min..=range.max))
            .chain(others)
            .find(|(_, range)| !range.contains(&version));
        if let Some((node, range)) = unable {
            let (min, max) = range.into_inner();
            return Err(refused(format!(
                "{node} runs at versions {min} to {max}, not {version}; upgrade it first"
            )));
        }
        if version > cluster.cluster_version {
            let detected_rollbacks = image.detects_rollbacks();
            draft.push(Kind::Cluster(ClusterInfo { cluster_version: version, ..cluster }));
            if !detected_rollbacks {
                super::rollbacks::accept_unrecorded_losses(draft);
            }
            super::audit::commit(draft, audit_records);
        }
        Ok(draft.version_so_far())
    }
}
