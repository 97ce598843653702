//! The cluster's decisions, as a synchronous state machine with no socket, clock or randomness of its own.
//!
//! A handler reads the image through a [`Draft`], adds change records to it and returns a reply. Its
//! caller commits the draft's delta, calls [`Controller::committed`], and only then passes the reply
//! on. After an error it drops the draft.

mod audit;
mod authentication;
mod auto_moves;
mod balance;
mod brokers;
mod bucket;
pub(crate) mod bucket_restore;
mod configs;
mod draft;
mod group_lanes;
mod invariants;
mod lanes;
mod leaders;
mod mirrors;
mod moves;
mod newer_copy;
mod nodes;
mod oidc;
mod operations;
mod placement;
mod refused_topics;
mod replica_index;
mod reports;
mod restore;
mod rollbacks;
mod security;
mod sessions;
mod shards;
#[cfg(test)]
mod tests;
mod topics;
mod unclean;
mod versions;

use std::time::Duration;

use anabranch_api::internal::alter_request::Request;
use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{
    AllocateProducerIdsResponse, AlterRequest, AuditRecord, ClusterInfo, CreatedTopic, Delta,
};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::security::ADMIN;
use anabranch_cluster::{Image, MAX_CLUSTER_VERSION};

use self::authentication::AuthFlags;
use self::auto_moves::AutoMoves;
pub use self::draft::Draft;
use self::group_lanes::Growths;
use self::refused_topics::RefusedTopics;
use self::replica_index::ReplicaIndex;
use self::reports::Reports;
pub use self::sessions::Member;
use self::sessions::Sessions;

const PRODUCER_ID_BLOCK: i64 = 1000;
const MAX_REQUEST_ID_BYTES: usize = 64;

/// What the operator decides.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub min_brokers: usize,
    pub session_timeout: Duration,
}

impl Settings {
    /// How often [`Controller::tick`] is to be called.
    pub fn tick_interval(&self) -> Duration {
        self.session_timeout / 10
    }

    fn heartbeat_interval(&self) -> Duration {
        self.session_timeout / 6
    }
}

/// What one leader knows beyond the image. Times are measured from the moment that it was made.
#[derive(Debug)]
pub struct Controller {
    settings: Settings,
    sessions: Sessions,
    replica_index: ReplicaIndex,
    reports: Reports,
    auth_flags: AuthFlags,
    refused_topics: RefusedTopics,
    growths: Growths,
    auto_moves: AutoMoves,
}

/// The outcome of a client's change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Altered {
    /// It was only checked, against this version of the image.
    Valid { version: u64 },
    /// This version shows it. The reply waits until [`Controller::lagging_node`] finds nobody.
    Done { version: u64 },
}

impl Controller {
    /// A new leader's controller, which gives every live node a fresh session.
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            sessions: Sessions::new(settings),
            replica_index: ReplicaIndex::default(),
            reports: Reports::default(),
            auth_flags: AuthFlags::default(),
            refused_topics: RefusedTopics::default(),
            growths: Growths::default(),
            auto_moves: AutoMoves::default(),
        }
    }

    /// The periodic work: founds the cluster, fences nodes whose sessions have timed out, finishes deletions and
    /// growths, and starts automatic moves.
    pub fn tick(&mut self, draft: &mut Draft, now: Duration) -> Result<()> {
        self.replica_index.catch_up(draft.image());
        if draft.image().cluster.is_none() {
            let cluster_id = draft.fresh_id().to_string();
            draft.push(Kind::Cluster(ClusterInfo {
                cluster_id,
                cluster_version: MAX_CLUSTER_VERSION,
                ..ClusterInfo::default()
            }));
        }
        let silent = self.sessions.tick(draft.image(), now);
        self.fence(draft, &silent);
        self.reports.review(draft.image());
        self.refused_topics.tick(now);
        self.finish_deletions(draft);
        self.finish_growths(draft, now);
        self.reconcile_cluster(draft);
        // Otherwise the replica index may be behind the draft.
        if draft.version_so_far() == draft.image().version {
            let Self { replica_index, reports, sessions, auto_moves, .. } = self;
            let context = auto_moves::Context { replica_index, reports, now: sessions.awake(now) };
            auto_moves.review(draft, &context);
        }
        Ok(())
    }

    /// Keeps up with a delta that was committed on top of `before`. Missing one costs only time.
    pub fn committed(&mut self, before: &Image, delta: &Delta) {
        self.replica_index.follow(before, delta);
    }

    /// Makes a change that a client asked for, unless its request id shows that it is made already.
    /// A request to create a topic also gets the topic's description, even if it is a repeat or is only validated.
    pub fn alter(
        &mut self,
        draft: &mut Draft,
        request: AlterRequest,
    ) -> Result<(Altered, Option<CreatedTopic>)> {
        let AlterRequest { request, is_automatic, audit_records } = request;
        let request = request.ok_or_else(|| invalid("the request names no change that is known here"))?;
        let Request::CreateTopic(creation) = &request else {
            return Ok((self.alter_once(draft, request, audit_records)?, None));
        };
        if is_automatic {
            self.refused_topics.check_automatic_creation(&creation.name)?;
            mirrors::check_automatic_creation(draft.image(), &creation.name)?;
        }
        let altered = self.alter_once(draft, request.clone(), audit_records);
        if !creation.validate_only {
            self.refused_topics.note(&creation.name, altered.as_ref().err());
        }
        Ok((altered?, Some(draft.image().describe_created_topic(creation))))
    }

    fn alter_once(
        &mut self,
        draft: &mut Draft,
        request: Request,
        audit_records: Vec<AuditRecord>,
    ) -> Result<Altered> {
        self.replica_index.catch_up(draft.image());
        let (request_id, validate_only) = match &request {
            Request::CreateTopic(request) => (request.request_id.clone(), request.validate_only),
            Request::DeleteTopic(request) => (request.request_id.clone(), false),
            Request::AddPartitions(request) => (request.request_id.clone(), request.validate_only),
            Request::AlterConfigs(request) => (request.request_id.clone(), request.validate_only),
            Request::EditUser(edit) => (edit.request_id.clone(), false),
            Request::EditAcls(edit) => (edit.request_id.clone(), false),
            Request::SetAuthentication(request) => (request.request_id.clone(), false),
            Request::EditMirror(edit) => (edit.request_id.clone(), false),
            Request::EditQuota(edit) => {
                (edit.request_id.clone(), edit.change.as_ref().is_some_and(|change| change.validate_only))
            }
        };
        check_request_id(&request_id)?;
        let version = draft.image().version;
        if draft.image().completed_requests.contains(&request_id) {
            return Ok(Altered::Done { version });
        }

        match &request {
            // A broker that starts with `--auth` creates the administrator, or resets that password.
            Request::EditUser(edit) if edit.name == ADMIN && edit.exists != Some(true) => {}
            Request::AlterConfigs(_)
            | Request::EditUser(_)
            | Request::EditAcls(_)
            | Request::EditQuota(_) => {
                restore::check_no_copy_awaited(draft.image())?;
            }
            _ => {}
        }

        let mut trial = validate_only.then(|| draft.clone());
        let target = trial.as_mut().unwrap_or(&mut *draft);
        match request {
            Request::CreateTopic(request) => self.create_topic(target, request)?,
            Request::DeleteTopic(request) => topics::delete(target, &request)?,
            Request::AddPartitions(request) => {
                let topic = target.image().require_topic(&request.topic)?;
                topic.refuse_mirrored("has its source's partitions")?;
                self.add_partitions(target, &request)?
            }
            Request::EditMirror(edit) => self.edit_mirror(target, edit)?,
            Request::AlterConfigs(request) => configs::alter(target, &request)?,
            Request::EditUser(edit) => security::edit_user(target, edit)?,
            Request::EditAcls(edit) => security::edit_acls(target, edit)?,
            Request::EditQuota(edit) => security::edit_quota(target, edit)?,
            Request::SetAuthentication(request) => self.auth_flags.set_required(target, request.required)?,
        }
        if validate_only {
            return Ok(Altered::Valid { version });
        }
        audit::commit(draft, audit_records);
        if !request_id.is_empty() {
            draft.push(Kind::RequestCompleted(request_id));
        }
        Ok(Altered::Done { version: draft.version_so_far() })
    }

    /// Gives out producer ids that nobody has had. A retry merely wastes a block.
    pub fn allocate_producer_ids(&self, draft: &mut Draft) -> Result<AllocateProducerIdsResponse> {
        let first = draft.image().next_producer_id;
        let next = first.checked_add(PRODUCER_ID_BLOCK);
        let next = next.ok_or_else(|| Error::new(ErrorCode::Internal, "the producer ids have run out"))?;
        draft.push(Kind::NextProducerId(next));
        Ok(AllocateProducerIdsResponse { first, count: PRODUCER_ID_BLOCK, version: draft.version() })
    }

    /// Updates what depends on the live nodes: the internal topics, their coordinators, and authentication.
    fn reconcile_cluster(&self, draft: &mut Draft) {
        if !draft.image().is_restoring() {
            self.continue_bucket_restore(draft);
            self.create_internal_topics(draft);
            self.replicate_internal_topics(draft);
        }
        shards::reassign(draft);
        self.auth_flags.review(draft);
        oidc::review(draft);
    }
}

fn check_request_id(request_id: &str) -> Result<()> {
    if request_id.len() > MAX_REQUEST_ID_BYTES {
        return Err(invalid(format!("a request id may have at most {MAX_REQUEST_ID_BYTES} bytes")));
    }
    Ok(())
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::InvalidRequest, message)
}
