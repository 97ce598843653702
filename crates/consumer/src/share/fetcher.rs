//! The task that finds the assigned partitions' leaders, and fetches from them while the application waits.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use anabranch_client::routing::{BrokerAddress, RetryLog, Route};
use anabranch_transport::Backoff;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::Shared;
use super::acknowledgements::PartitionId;
use super::demand::{Supply, plan};
use super::link::{self, Answer, Fetch};
use super::membership::Assignment;
use crate::fetcher::CALM;
use crate::{Error, ErrorCode, Result, TopicPartition};

const QUEUED_ANSWERS: usize = 16;

/// A link stays when its broker leads nothing of ours any more, since it may hold locks.
struct LinkHandle {
    fetches: mpsc::Sender<Fetch>,
    supply: Supply,
}

pub(super) struct Fetcher {
    shared: Arc<Shared>,
    assignment: watch::Receiver<Assignment>,
    routes: HashMap<String, Route>,
    /// These wait until their routes are looked up again, at `retry_at`. The others go on meanwhile.
    failed: BTreeSet<TopicPartition>,
    links: BTreeMap<BrokerAddress, LinkHandle>,
    running: JoinSet<(BrokerAddress, Result<()>)>,
    answers: mpsc::Sender<Answer>,
    /// It rises with each fetch, so that leaders take turns at coming first.
    turn: usize,
    retry_at: Option<Instant>,
    failed_at: Instant,
    backoff: Backoff,
    retry_log: RetryLog,
}

impl Fetcher {
    /// Runs until the consumer is closing, and its links have ended.
    pub(super) async fn run(
        shared: Arc<Shared>,
        assignment: watch::Receiver<Assignment>,
        mut is_closing: watch::Receiver<bool>,
    ) {
        let (answers, mut answered) = mpsc::channel(QUEUED_ANSWERS);
        let mut this = Self {
            shared,
            assignment,
            routes: HashMap::new(),
            failed: BTreeSet::new(),
            links: BTreeMap::new(),
            running: JoinSet::new(),
            answers,
            turn: 0,
            retry_at: Some(Instant::now()),
            failed_at: Instant::now(),
            backoff: Backoff::default(),
            retry_log: RetryLog::default(),
        };
        tokio::select! {
            () = this.serve(&mut answered) => {}
            _ = is_closing.changed() => {}
        }
        drop(answered);
        this.links.clear();
        while this.running.join_next().await.is_some() {}
    }

    async fn serve(&mut self, answered: &mut mpsc::Receiver<Answer>) {
        let shared = self.shared.clone();
        loop {
            self.fetch();
            let renew_at = shared.inbox.renew_locks(Instant::now());
            tokio::select! {
                biased;
                Some(answer) = answered.recv() => self.on_answer(answer),
                Some(Ok((broker, outcome))) = self.running.join_next() => self.on_link_end(&broker, outcome),
                changed = self.assignment.changed() => match changed {
                    Ok(()) => self.find_routes().await,
                    // The member can no longer be in the group. Its links go on taking acknowledgements.
                    Err(_) => return std::future::pending().await,
                },
                () = sleep_until(self.retry_at.unwrap_or_else(Instant::now)), if self.retry_at.is_some() => {
                    self.find_routes().await;
                }
                () = shared.inbox.until_wanted() => {}
                () = sleep_until(renew_at.unwrap_or_else(Instant::now)), if renew_at.is_some() => {}
            }
        }
    }

    async fn find_routes(&mut self) {
        self.retry_at = None;
        let assignment = self.assignment.borrow_and_update().clone();
        let mut old_routes = std::mem::take(&mut self.routes);
        for partition in std::mem::take(&mut self.failed) {
            old_routes.remove(partition.topic());
        }
        for partitions in assignment.chunk_by(|(_, a), (_, b)| a.topic() == b.topic()) {
            let topic = partitions[0].1.topic();
            let is_complete = |route: &Route| partitions.iter().all(|each| leader(route, each).is_ok());
            let route = match old_routes.remove(topic).filter(is_complete) {
                Some(route) => Ok(route),
                None => self.shared.client.route_once(topic, false).await,
            };
            match route {
                Ok(route) => {
                    if let Some(error) = partitions.iter().find_map(|each| leader(&route, each).err()) {
                        self.on_error(error);
                    }
                    self.routes.insert(topic.to_owned(), route);
                }
                Err(error) => self.on_error(error),
            }
        }
    }

    fn partitions_by_leader(&self) -> BTreeMap<BrokerAddress, Vec<(PartitionId, TopicPartition)>> {
        let mut found = BTreeMap::<_, Vec<_>>::new();
        for assigned @ (_, partition) in self.assignment.borrow().iter() {
            let route = self.routes.get(partition.topic()).filter(|_| !self.failed.contains(partition));
            if let Some(Ok(broker)) = route.map(|route| leader(route, assigned)) {
                found.entry(broker.clone()).or_default().push(assigned.clone());
            }
        }
        found
    }

    fn fetch(&mut self) {
        let wanted = self.shared.inbox.shortfall();
        if wanted == 0 {
            return;
        }
        let mut led = self.partitions_by_leader();
        led.keys().for_each(|broker| self.open_link(broker));
        let mut leaders: Vec<_> =
            self.links.iter_mut().filter_map(|(broker, link)| Some((link, led.remove(broker)?))).collect();
        let count = leaders.len().max(1);
        leaders.rotate_left(self.turn % count);
        let asks = plan(wanted, &mut Vec::from_iter(leaders.iter_mut().map(|(link, _)| &mut link.supply)));
        self.turn += usize::from(asks.iter().any(Option::is_some));
        for ((link, partitions), ask) in leaders.into_iter().zip(asks) {
            let Some(ask) = ask else { continue };
            // It has one fetch at a time, so this fails only if it has ended, which is reported.
            let _ = link.fetches.try_send(Fetch { partitions, ask });
        }
    }

    fn open_link(&mut self, broker: &BrokerAddress) {
        if self.links.contains_key(broker) {
            return;
        }
        let (fetches, to_send) = mpsc::channel(1);
        let running = link::run(self.shared.clone(), broker.clone(), to_send, self.answers.clone());
        self.links.insert(broker.clone(), LinkHandle { fetches, supply: Supply::UNKNOWN });
        let broker = broker.clone();
        self.running.spawn(async move { (broker, running.await) });
    }

    fn on_answer(&mut self, Answer { broker, records, errors }: Answer) {
        if let Some(link) = self.links.get_mut(&broker) {
            link.supply.note_answer(records.len());
        }
        if !records.is_empty() {
            self.shared.inbox.put(records);
        }
        for (partition, error) in errors {
            self.failed.insert(partition);
            self.on_error(error);
        }
    }

    fn on_link_end(&mut self, broker: &BrokerAddress, outcome: Result<()>) {
        self.links.remove(broker);
        let led = self.partitions_by_leader().remove(broker).unwrap_or_default();
        self.failed.extend(led.into_iter().map(|(_, partition)| partition));
        if let Err(error) = outcome {
            self.on_error(error);
        }
    }

    fn on_error(&mut self, error: Error) {
        let now = Instant::now();
        if now > std::mem::replace(&mut self.failed_at, now) + CALM {
            self.backoff.reset();
            self.retry_log.clear();
        }
        // The group takes a deleted topic's partitions away by itself.
        if error.is_retriable()
            || matches!(error.code(), ErrorCode::UnknownTopic | ErrorCode::UnknownPartition)
        {
            self.shared.client.doubt_current();
            self.retry_log.report(&error);
        } else {
            self.shared.inbox.fail(error);
        }
        if self.retry_at.is_none() {
            self.retry_at = Some(now + self.backoff.next_pause());
        }
    }
}

fn leader<'a>(
    route: &'a Route,
    ((topic_id, _), partition): &(PartitionId, TopicPartition),
) -> Result<&'a BrokerAddress> {
    if route.id != *topic_id {
        let message = format!("topic {:?} was deleted and created again", partition.topic());
        return Err(Error::new(ErrorCode::UnknownTopic, message));
    }
    route.leader(partition.topic(), partition.partition()).map(|leader| &leader.broker)
}
