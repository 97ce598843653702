//! A share group's fetches and acknowledgements. They pass the checks of any [fetch](crate::fetch), and need the
//! right to read the group too.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_broker::share::{Delivery, ShareOutcome, ShareRequest};
pub use anabranch_broker::share::{ShareFetchParams, ShareMember, ShareRecords};
use anabranch_cluster::security::{Operation, Resource};
use anabranch_cluster::{Caller, PartitionId, names};
pub use anabranch_share::{AcknowledgeType, Acknowledgement, AcquiredRecords, Departure};
use futures_util::FutureExt;
use futures_util::future::FusedFuture;

use crate::fetch::{FetchOptions, FetchSession, MAX_RESPONSE_BYTES, Reads};
use crate::partition_check::PartitionCheck;
use crate::recent_clients::Activity;
use crate::{Gateway, PartitionError, PartitionRef, Rejection, Throttle, TopicRef};

const MAX_MEMBER_ID_BYTES: usize = 255;
/// How long one partition comes first. A request that acknowledges in one partition and fetches from another needs two writes.
const TURN: Duration = Duration::from_millis(50);

#[derive(Clone, Debug)]
pub struct SharePartitionRequest {
    pub partition: PartitionRef,
    /// In order of offset. All are applied, or none.
    pub acknowledgements: Vec<Acknowledgement>,
    pub fetches: bool,
}

#[derive(Debug)]
pub struct SharePartitionResponse {
    /// They are durable if it is `Ok`.
    pub acknowledged: Result<(), PartitionError>,
    pub fetched: Result<ShareRecords, PartitionError>,
}

#[derive(Debug)]
pub struct ShareFetchResponse {
    /// One for each partition asked for, in order.
    pub partitions: Vec<SharePartitionResponse>,
    pub lock_duration_ms: i64,
    pub throttle: Throttle,
}

/// One connection's requests, one after another.
#[derive(Debug)]
pub struct ShareFetches {
    session: FetchSession,
    /// Which partition is asked for records first. Each has its turn, so that none starves.
    turn: usize,
    turn_began: Instant,
}

impl ShareFetches {
    pub fn new(gateway: Arc<Gateway>, options: FetchOptions) -> Self {
        static FIRST_TURN: AtomicUsize = AtomicUsize::new(0);
        Self {
            session: FetchSession::new(gateway, options),
            turn: FIRST_TURN.fetch_add(1, Ordering::Relaxed),
            turn_began: Instant::now(),
        }
    }

    /// Applies the acknowledgements, and answers once there are records, the client's time is up, or it has gone.
    pub async fn fetch(
        &mut self,
        caller: &Caller,
        member: &ShareMember,
        params: ShareFetchParams,
        partitions: &[SharePartitionRequest],
        client_gone: impl Future,
    ) -> Result<ShareFetchResponse> {
        let gateway = self.session.gateway.clone();
        gateway.authorize(caller, Operation::Read, Resource::Group(&member.group))?;
        names::check_group(&member.group)?;
        if !(1..=MAX_MEMBER_ID_BYTES).contains(&member.id.len()) {
            let message = format!("a member id has 1 to {MAX_MEMBER_ID_BYTES} bytes");
            return Err(Error::new(ErrorCode::InvalidRequest, message));
        }
        let check = self.session.check(caller);
        self.session.checked_version = check.image.version;
        let checked: Vec<_> = partitions.iter().map(|asked| check.partition(&asked.partition)).collect();
        let mut topics: Vec<_> = checked.iter().flatten().map(|id| id.topic).collect();
        topics.dedup();
        topics.into_iter().for_each(|topic| gateway.recent_clients.note(caller, Activity::Fetched(topic)));

        if params.max_records > 0 && self.turn_began.elapsed() >= TURN {
            self.turn += 1;
            self.turn_began = Instant::now();
        }
        let mut client_gone = pin!(client_gone.map(drop).fuse());
        let mut reads = ShareReads {
            gateway: &gateway,
            caller,
            member,
            params,
            partitions,
            checked,
            turn: self.turn,
            client_gone: Some(client_gone.as_mut()),
            outcomes: Vec::new(),
        };
        let throttle =
            self.session.fetch(caller, 1, params.max_bytes.min(MAX_RESPONSE_BYTES), &mut reads).await?;
        let ShareReads { checked, mut outcomes, .. } = reads;
        // Records that nobody would get must not use up an attempt.
        if client_gone.is_terminated() || client_gone.now_or_never().is_some() {
            outcomes
                .iter_mut()
                .flatten()
                .flat_map(|outcome| &mut outcome.fetched)
                .for_each(|delivery| *delivery = None);
        }
        let respond = |(checked, outcome)| respond(member, checked, outcome);
        let partitions = checked.into_iter().zip(outcomes).map(respond).collect();
        let lock_duration_ms = gateway.image().share_lock_duration_ms(&member.group);
        Ok(ShareFetchResponse { partitions, lock_duration_ms, throttle })
    }
}

impl Gateway {
    /// Releases the records that a member holds on this broker. The caller has checked that it is that member's.
    pub async fn release_share_locks(&self, member: &ShareMember, departure: Departure) {
        self.share_partitions.release_all(member, departure).await;
    }
}

struct ShareReads<'a, F> {
    gateway: &'a Arc<Gateway>,
    caller: &'a Caller,
    member: &'a ShareMember,
    params: ShareFetchParams,
    partitions: &'a [SharePartitionRequest],
    /// One for each of `partitions`.
    checked: Vec<Result<PartitionId, Rejection>>,
    turn: usize,
    client_gone: Option<F>,
    /// The same, once they are read. Those that were rejected at first have none.
    outcomes: Vec<Option<ShareOutcome>>,
}

impl<F: Future> Reads for ShareReads<'_, F> {
    async fn read(&mut self, max_bytes: usize) -> Result<()> {
        let mut served: Vec<_> =
            self.checked.iter().enumerate().filter_map(|(place, id)| Some((place, (*id).ok()?))).collect();
        let first = self.turn % served.len().max(1);
        served.rotate_left(first);
        let request = |&(place, partition): &(usize, PartitionId)| {
            let SharePartitionRequest { acknowledgements, fetches, .. } = &self.partitions[place];
            ShareRequest { partition, acknowledgements, fetches: *fetches }
        };
        let requests: Vec<_> = served.iter().map(request).collect();
        let mut params = ShareFetchParams { max_bytes, ..self.params };
        // An error is reported at once.
        if served.len() < self.checked.len() {
            params.max_wait = Default::default();
        }
        let client_gone = self.client_gone.take().expect("a request is read once");
        let gateway = self.gateway;
        let outcomes =
            gateway.share_partitions.fetch(gateway, self.member, params, &requests, client_gone).await;
        self.outcomes.resize_with(self.checked.len(), || None);
        served
            .into_iter()
            .zip(outcomes)
            .for_each(|((place, _), outcome)| self.outcomes[place] = Some(outcome));
        Ok(())
    }

    fn revoke(&mut self, check: &PartitionCheck<'_>) {
        let may_read_group =
            check.image.authorize(self.caller, Operation::Read, Resource::Group(&self.member.group));
        for (checked, outcome) in self.checked.iter_mut().zip(&mut self.outcomes) {
            let (Ok(id), Some(outcome)) = (*checked, outcome) else { continue };
            if let Err(error) = &may_read_group {
                outcome.fetched = Err(error.clone());
            } else if let Err(rejection) = check.topic(&TopicRef::Id(id.topic)) {
                outcome.fetched = Ok(None);
                *checked = Err(rejection);
            }
        }
    }

    fn bytes(&self) -> usize {
        self.outcomes
            .iter()
            .flatten()
            .flat_map(|outcome| &outcome.fetched)
            .flatten()
            .map(Delivery::bytes)
            .sum()
    }
}

/// Grants the partition's locks.
fn respond(
    member: &ShareMember,
    checked: Result<PartitionId, Rejection>,
    outcome: Option<ShareOutcome>,
) -> SharePartitionResponse {
    let checked = checked.map(drop).map_err(PartitionError::Rejected);
    let Some(ShareOutcome { acknowledged, fetched }) = outcome else {
        let fetched = checked.clone().map(|()| ShareRecords::default());
        return SharePartitionResponse { acknowledged: checked, fetched };
    };
    let fetched = checked.and(fetched.map_err(PartitionError::Failed));
    SharePartitionResponse {
        acknowledged: acknowledged.map_err(PartitionError::Failed),
        fetched: fetched.map(|delivery| delivery.map(|it| it.grant(member)).unwrap_or_default()),
    }
}
