//! What Kafka clients have lately done through this broker.
//!
//! A group's `lanes.client.ids` must match none but its own members. A producer that it matched would be shown lanes and
//! write to them, and librdkafka never lowers a partition count. So a coordinator asks every broker first.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anabranch_api::internal::gateway_service_server::{GatewayService, GatewayServiceServer};
use anabranch_api::internal::{
    ClientActivity, ListRecentClientsRequest, ListRecentClientsResponse, RecentClient,
};
use anabranch_api::{Result, TopicId};
use anabranch_cluster::{Caller, Image, LaneRule};
use anabranch_transport::sized;
use parking_lot::RwLock;
use tonic::{Request, Response, Status};

use crate::Gateway;

/// Kafka's `metadata.max.age.ms`.
const REMEMBERED_SECONDS: u64 = 300;
/// Beyond these, a new one goes unnoted. No guarantee rests on the rule.
const MAX_SIGHTINGS: usize = 50_000;
const MAX_LISTED: usize = 30_000;

/// A group goes by the checksum of its id, which may be long.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Activity {
    Wrote(TopicId),
    Fetched(TopicId),
    Committed { topic: TopicId, group: u32 },
    Member { group: u32 },
}

pub(crate) fn group_checksum(group: &str) -> u32 {
    anabranch_record::crc32c(group.as_bytes())
}

#[derive(Debug)]
pub(crate) struct RecentClients {
    began: Instant,
    /// Each with the second at which it was last seen.
    sightings: RwLock<HashMap<(Caller, Activity), AtomicU64>>,
    last_swept: AtomicU64,
}

impl Default for RecentClients {
    fn default() -> Self {
        Self { began: Instant::now(), sightings: RwLock::default(), last_swept: AtomicU64::new(0) }
    }
}

impl RecentClients {
    pub(crate) fn note(&self, caller: &Caller, activity: Activity) {
        let now = self.began.elapsed().as_secs();
        let key = (caller.clone(), activity);
        if let Some(seen) = self.sightings.read().get(&key) {
            return seen.store(now, Relaxed);
        }
        let mut sightings = self.sightings.write();
        if now > self.last_swept.load(Relaxed) + REMEMBERED_SECONDS / 10 {
            self.last_swept.store(now, Relaxed);
            sightings.retain(|_, seen| now <= seen.load(Relaxed) + REMEMBERED_SECONDS);
        }
        if sightings.len() < MAX_SIGHTINGS {
            sightings.insert(key, AtomicU64::new(now));
        }
    }

    fn list(&self, image: &Image, request: &ListRecentClientsRequest) -> Result<Vec<RecentClient>> {
        let topics = request.topic_ids.iter().map(TopicId::try_from).collect::<Result<HashSet<_>>>()?;
        let rule = LaneRule {
            group: &request.group,
            client_ids: &request.client_ids,
            instance_ids: &request.instance_ids,
        };
        let ours = group_checksum(&request.group);
        let now = self.began.elapsed().as_secs();
        let mut listed = BTreeSet::new();
        for ((caller, activity), seen) in self.sightings.read().iter() {
            let activity = match *activity {
                Activity::Wrote(topic) if topics.contains(&topic) => ClientActivity::Wrote,
                Activity::Fetched(topic) if topics.contains(&topic) => ClientActivity::Fetched,
                Activity::Committed { topic, group } if topics.contains(&topic) && group != ours => {
                    ClientActivity::CommittedElsewhere
                }
                Activity::Member { group } if group == ours => ClientActivity::Member,
                _ => continue,
            };
            if now <= seen.load(Relaxed) + REMEMBERED_SECONDS && rule.admits(image, caller) {
                listed.insert((activity, caller.principal.clone(), caller.client_id.clone()));
            }
        }
        let client = |(activity, principal, client_id): (ClientActivity, Arc<str>, Arc<str>)| RecentClient {
            principal: principal.to_string(),
            client_id: client_id.to_string(),
            activity: activity.into(),
        };
        Ok(listed.into_iter().take(MAX_LISTED).map(client).collect())
    }
}

impl Gateway {
    /// The service for the internal port.
    pub fn internal_service(self: &Arc<Self>) -> GatewayServiceServer<Self> {
        sized!(GatewayServiceServer::from_arc(self.clone()))
    }
}

#[tonic::async_trait]
impl GatewayService for Gateway {
    async fn list_recent_clients(
        &self,
        request: Request<ListRecentClientsRequest>,
    ) -> Result<Response<ListRecentClientsResponse>, Status> {
        let clients = self.recent_clients.list(&self.image(), request.get_ref())?;
        Ok(Response::new(ListRecentClientsResponse { clients }))
    }
}
