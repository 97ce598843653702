//! The way out for every batch that a client reads from this broker.
//!
//! A [`FetchSession`] makes each check once, in this order: the right to read, whether this broker leads, memory and
//! the quota's limit on one response, the right again after the read, and the charge to the quota. It serves
//! [long polls](LongPolls) and [streams](FetchStream). The protocols differ only in [`FetchOptions`].

mod budget;
mod leadership_check;
mod long_poll;
mod redirects;
mod stream;

use std::sync::Arc;

use anabranch_api::Result;
pub use anabranch_broker::{
    Chunk, Cursor, FileRecords, Isolation, Locality, LogOffsets, PartitionData, Payload,
};
use anabranch_cluster::Caller;
use anabranch_cluster::security::{Direction, Operation};

use self::budget::FetchBudget;
pub use self::budget::MemoryPolicy;
pub(crate) use self::long_poll::MAX_RESPONSE_BYTES;
pub use self::long_poll::{FetchParams, FetchPartition, FetchResponse, LongPolls, PartitionResult};
pub use self::stream::FetchStream;
use crate::partition_check::PartitionCheck;
use crate::{Gateway, LeaderCheck, Throttle};

#[derive(Clone, Copy, Debug)]
pub struct FetchOptions {
    pub leader_check: LeaderCheck,
    pub memory: MemoryPolicy,
    pub throttling: Throttling,
}

/// When a client that is over its quota pauses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Throttling {
    /// The response tells it how long, and the protocol reads nothing from it meanwhile (KIP-219).
    AfterResponse,
    /// The session holds the response back.
    BeforeResponse,
}

/// One connection's or stream's reads.
#[derive(Debug)]
pub struct FetchSession {
    pub(crate) gateway: Arc<Gateway>,
    options: FetchOptions,
    budget: FetchBudget,
    /// The version of the metadata that all the reads in progress have been checked against.
    pub(crate) checked_version: u64,
}

/// The reads for one response, as a long poll or a stream schedules them.
pub(crate) trait Reads {
    async fn read(&mut self, max_bytes: usize) -> Result<()>;

    /// Ends the reads that no longer pass `check`, and drops what they have read.
    fn revoke(&mut self, check: &PartitionCheck<'_>);

    /// The size of the batches that are to be sent.
    fn bytes(&self) -> usize;
}

impl FetchSession {
    pub fn new(gateway: Arc<Gateway>, options: FetchOptions) -> Self {
        let budget = FetchBudget::new(gateway.admission.responses.clone(), options.memory);
        Self { gateway, options, budget, checked_version: 0 }
    }

    /// Every partition must pass this before it is read.
    pub(crate) fn check<'a>(&self, caller: &'a Caller) -> PartitionCheck<'a> {
        PartitionCheck::new(&self.gateway, caller, Operation::Read, self.options.leader_check)
    }

    /// Fills one response, and returns what is left of the caller's pause.
    pub(crate) async fn fetch(
        &mut self,
        caller: &Caller,
        min_bytes: usize,
        max_bytes: usize,
        reads: &mut impl Reads,
    ) -> Result<Throttle> {
        let quota = self.gateway.quota(caller, Direction::Fetch).unwrap_or(usize::MAX);
        let (max_bytes, lease) = self.budget.reserve(min_bytes, max_bytes.min(quota)).await;
        reads.read(max_bytes).await?;
        // From here on the protocol counts the response, until the client has read it.
        drop(lease);
        self.check_again(caller, reads);

        let bytes = reads.bytes();
        self.budget.note_response(bytes);
        let mut throttle = self.gateway.charge_quota(caller, Direction::Fetch, bytes);
        if self.options.throttling == Throttling::BeforeResponse && !throttle.is_over() {
            (&mut throttle).await;
            self.check_again(caller, reads);
        }
        Ok(throttle)
    }

    /// Rights are checked again after a read, so that nothing written after a right was taken away gets out.
    fn check_again(&mut self, caller: &Caller, reads: &mut impl Reads) {
        let check = self.check(caller);
        if self.checked_version != check.image.version {
            self.checked_version = check.image.version;
            reads.revoke(&check);
        }
    }
}
