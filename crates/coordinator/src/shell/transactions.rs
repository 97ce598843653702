//! A shard of transactional ids as its task holds it, and `TransactionCoordinatorService` in front of it.
//!
//! A call for an id whose markers are on their way is parked until they are written. Kafka has the client back off and
//! ask again, which costs a producer that commits often most of its time.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::fmt;
use std::sync::Arc;

use anabranch_api::internal::transaction_coordinator_service_server::TransactionCoordinatorService;
use anabranch_api::internal::{
    DescribeRequest, DescribeResponse, EndRequest, EndResponse, EnlistRequest, EnlistResponse, InitRequest,
    InitResponse, ListShardsRequest, ListShardsResponse,
};
use anabranch_api::v1::Transaction;
use anabranch_api::{ErrorCode, Result};
use anabranch_cluster::{Image, names};
use futures_util::future::try_join_all;
use tokio::task::JoinSet;
use tonic::{Request, Response, Status};

use super::Coordinator;
use super::driver::{Call, Command, Handle, Host, Queue, Reply};
use super::log::ShardLog;
use super::markers::MarkerSender;
use crate::model::{Settings, Time};
use crate::store::Record;
use crate::transactions::{Delivery, TransactionReplay, Transactions};

const PARKING_MS: i64 = 2000;
/// Further calls are answered at once.
const MAX_PARKED: usize = 16_384;

pub(super) enum TransactionRequest {
    /// Runs once this id's last transaction has ended, or has been waited for long enough.
    WhenEnded(String, Call<Transactions>),
    Delivered(Delivery),
}

pub(super) struct TransactionHost {
    shard: Transactions,
    sender: MarkerSender,
    queue: Queue<Self>,
    deliveries: JoinSet<()>,
    /// By id, with the time at which the first of them has waited long enough.
    parked: HashMap<String, (i64, Vec<Call<Transactions>>)>,
    parked_count: usize,
    /// Earliest first. An entry may outlive its calls.
    deadlines: VecDeque<(i64, String)>,
}

impl fmt::Debug for TransactionHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TransactionHost").field("shard", &self.shard).finish_non_exhaustive()
    }
}

impl TransactionHost {
    fn unpark(&mut self, id: &str, now: Time, replies: &mut Vec<Reply>) {
        let (_, calls) = self.parked.remove(id).unwrap_or_default();
        self.parked_count -= calls.len();
        replies.extend(calls.into_iter().map(|call| call(&mut self.shard, now)));
    }
}

impl Host for TransactionHost {
    type Machine = Transactions;
    type Replay = TransactionReplay;
    type Request = TransactionRequest;
    type Held = Vec<Delivery>;
    const TOPIC: &str = names::TRANSACTIONS_TOPIC;
    const CONTENTS: &str = "transactions";

    fn new(replay: TransactionReplay, log: &ShardLog, _: Settings, queue: &Queue<Self>, now: Time) -> Self {
        let image = log.images.borrow().clone();
        Self {
            shard: replay.finish(image, now),
            sender: MarkerSender::new(log),
            queue: queue.clone(),
            deliveries: JoinSet::new(),
            parked: HashMap::new(),
            parked_count: 0,
            deadlines: VecDeque::new(),
        }
    }

    fn machine(&mut self) -> &mut Transactions {
        &mut self.shard
    }

    fn set_image(&mut self, image: Arc<Image>, now: Time) {
        self.shard.set_image(image, now);
    }

    fn handle(&mut self, request: TransactionRequest, now: Time, replies: &mut Vec<Reply>) {
        match request {
            TransactionRequest::WhenEnded(id, call)
                if self.shard.is_ending(&id) && self.parked_count < MAX_PARKED =>
            {
                let (_, calls) = self.parked.entry(id).or_insert_with_key(|id| {
                    self.deadlines.push_back((now.steady_ms + PARKING_MS, id.clone()));
                    (now.steady_ms + PARKING_MS, Vec::new())
                });
                calls.push(call);
                self.parked_count += 1;
            }
            TransactionRequest::WhenEnded(_, call) => replies.push(call(&mut self.shard, now)),
            TransactionRequest::Delivered(delivery) => {
                self.shard.delivered(&delivery, now);
                self.unpark(&delivery.transactional_id, now, replies);
            }
        }
    }

    fn next_deadline_ms(&self) -> Option<i64> {
        self.deadlines.front().map(|(at_ms, _)| *at_ms).into_iter().chain(self.shard.next_deadline_ms()).min()
    }

    fn tick(&mut self, now: Time, replies: &mut Vec<Reply>) {
        self.shard.tick(now);
        while let Some((_, id)) = self.deadlines.pop_front_if(|(at_ms, _)| *at_ms <= now.steady_ms) {
            if self.parked.get(&id).is_some_and(|(at_ms, _)| *at_ms <= now.steady_ms) {
                self.unpark(&id, now, replies);
            }
        }
    }

    fn take_records(&mut self) -> Vec<Record> {
        self.shard.take_records()
    }

    fn hold(&mut self, _: &mut Vec<Reply>) -> Vec<Delivery> {
        self.shard.take_deliveries()
    }

    fn release(&mut self, deliveries: Vec<Delivery>) {
        while let Some(ended) = self.deliveries.try_join_next() {
            ended.expect("a delivery does not panic");
        }
        for delivery in deliveries {
            let sender = self.sender.clone();
            let queue = self.queue.clone();
            self.deliveries.spawn(async move {
                sender.deliver(&delivery).await;
                let _ = queue.send(Command::Request(TransactionRequest::Delivered(delivery))).await;
            });
        }
    }
}

impl Handle<TransactionHost> {
    async fn when_ended<T: Send + 'static>(
        &self,
        id: &str,
        handler: impl FnOnce(&mut Transactions, Time) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.call_as(|call| Command::Request(TransactionRequest::WhenEnded(id.to_owned(), call)), handler)
            .await
    }
}

impl Coordinator {
    async fn transaction_shard(&self, id: &str) -> Result<Handle<TransactionHost>> {
        names::check_transactional_id(id)?;
        self.find(|view| &view.transactions, |image| Ok(image.shard_of_transaction(id)?.index)).await
    }
}

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl TransactionCoordinatorService for Coordinator {
    async fn init(&self, request: Request<InitRequest>) -> Answer<InitResponse> {
        let request = request.into_inner();
        let shard = self.transaction_shard(&request.transactional_id).await?;
        let init = || {
            let asked = request.clone();
            shard.when_ended(&request.transactional_id, move |shard, now| shard.init(&asked, now))
        };
        // The first try may abort the transaction that the id's last producer left open.
        Ok(Response::new(match init().await {
            Err(error) if error.code() == ErrorCode::TransactionEnding => init().await?,
            outcome => outcome?,
        }))
    }

    async fn enlist(&self, request: Request<EnlistRequest>) -> Answer<EnlistResponse> {
        let id = request.get_ref().transactional_id.clone();
        let request = request.into_inner();
        let shard = self.transaction_shard(&id).await?;
        Ok(Response::new(shard.when_ended(&id, move |shard, now| shard.add_partitions(&request, now)).await?))
    }

    async fn end(&self, request: Request<EndRequest>) -> Answer<EndResponse> {
        let id = request.get_ref().transactional_id.clone();
        let request = request.into_inner();
        let shard = self.transaction_shard(&id).await?;
        let awaits_markers = request.awaits_markers;
        let response = shard.when_ended(&id, move |shard, now| shard.end(&request, now)).await?;
        if awaits_markers {
            // The decision is durable whatever becomes of this.
            let _ = shard.when_ended(&id, |_, _| Ok(())).await;
        }
        Ok(Response::new(response))
    }

    async fn describe(&self, request: Request<DescribeRequest>) -> Answer<DescribeResponse> {
        let id = request.into_inner().transactional_id;
        let described = self.transaction_shard(&id).await?.call(move |shard, _| shard.describe(&id)).await?;
        let transaction = Some(Transaction { coordinator_id: self.id.0, ..described });
        Ok(Response::new(DescribeResponse { transaction }))
    }

    async fn list_shards(&self, request: Request<ListShardsRequest>) -> Answer<ListShardsResponse> {
        let lists = BTreeSet::from_iter(request.into_inner().shards).into_iter().map(async |index| {
            let shard = self.find(|view| &view.transactions, |_| Ok(index)).await?;
            shard.call(|shard, _| Ok(shard.list())).await
        });
        let listed = try_join_all(lists).await?.into_iter().flatten();
        let transactions = listed.map(|one| Transaction { coordinator_id: self.id.0, ..one }).collect();
        Ok(Response::new(ListShardsResponse { transactions }))
    }
}
