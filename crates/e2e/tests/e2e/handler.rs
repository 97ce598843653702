//! `Consumer::run`: order, concurrency, commits and draining.

mod failures;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anabranch_client::{Client, ErrorCode, Result};
use anabranch_consumer::{ConsumerBuilder, HandlerError, Record, Run};
use anabranch_testkit::{eventually, within_deadline};
use parking_lot::Mutex;
use tokio::sync::{Barrier, oneshot, watch};
use tokio::task::JoinHandle;

use crate::support::*;

const GROUP: &str = "billing";

/// Writes each number as text. Its key is its remainder by `keys`, and its partition that by `partitions`.
async fn send_keyed(client: &Client, numbers: std::ops::Range<i32>, keys: i32, partitions: i32) {
    let producer = producer(client);
    for number in numbers {
        let key = (number % keys).to_string();
        let value = number.to_string();
        let record = anabranch_producer::Record::new(TOPIC).key(&key).value(&value);
        producer.send(record.partition(number % keys % partitions)).await.unwrap();
    }
    producer.close().await.unwrap();
}

fn member(client: &Client) -> ConsumerBuilder {
    from_start(client, GROUP).auto_commit_interval(Duration::from_millis(20))
}

async fn commits_reach(client: &Client, offsets: &[i64]) {
    eventually("the commits", async || committed(client, GROUP).await, |found| found == offsets).await;
}

/// A handler that notes what it does, and holds chosen numbers until it is told to let go.
#[derive(Clone, Default)]
struct Desk {
    held: watch::Sender<BTreeSet<i32>>,
    /// The calls that have neither returned nor been cancelled.
    running: Arc<Mutex<BTreeSet<i32>>>,
    finished: Arc<Mutex<Vec<i32>>>,
}

impl Desk {
    fn holding(numbers: impl IntoIterator<Item = i32>) -> Self {
        Self { held: watch::Sender::new(numbers.into_iter().collect()), ..Self::default() }
    }

    fn let_go(&self) {
        self.held.send_modify(BTreeSet::clear);
    }

    async fn handle(self, record: Record) -> Result<(), HandlerError> {
        struct Call<'a>(&'a Desk, i32);

        impl Drop for Call<'_> {
            fn drop(&mut self) {
                self.0.running.lock().remove(&self.1);
            }
        }

        let call = Call(&self, number(&record));
        self.running.lock().insert(call.1);
        // Calls of uneven length, so that they would overtake each other if they could.
        for _ in 0..fastrand::u8(..4) {
            tokio::task::yield_now().await;
        }
        self.held.subscribe().wait_for(|held| !held.contains(&call.1)).await?;
        self.finished.lock().push(call.1);
        Ok(())
    }

    async fn join(&self, builder: ConsumerBuilder) -> Run {
        let desk = self.clone();
        builder.subscribe([TOPIC]).await.unwrap().run(move |record| desk.clone().handle(record))
    }

    fn sorted(&self) -> Vec<i32> {
        let mut finished = self.finished.lock().clone();
        finished.sort_unstable();
        finished
    }

    /// Waits until just these calls are running, and this many have finished.
    async fn reaches(&self, running: &[i32], finished: usize) {
        let observe = async || (Vec::from_iter(self.running.lock().clone()), self.finished.lock().len());
        eventually("the handler's calls", observe, |seen| seen.0 == running && seen.1 == finished).await;
    }

    /// Every number up to `count` was finished once, and those of a key in order.
    #[track_caller]
    fn assert_complete(&self, count: i32, keys: i32) {
        assert_eq!(self.sorted(), Vec::from_iter(0..count));
        let mut last_of_key = BTreeMap::new();
        for &number in self.finished.lock().iter() {
            let last = last_of_key.insert(number % keys, number);
            assert!(last < Some(number), "{number} came after {last:?}");
        }
    }
}

/// A run in a task of its own.
struct Running {
    stop: Option<oneshot::Sender<()>>,
    task: JoinHandle<Result<()>>,
}

impl Running {
    fn spawn(run: Run) -> Self {
        let (stop, stopped) = oneshot::channel();
        Self { stop: Some(stop), task: tokio::spawn(run.until(stopped).into_future()) }
    }

    async fn outcome(self) -> Result<()> {
        within_deadline("the run to end", self.task).await.unwrap()
    }

    async fn stop(mut self) {
        self.stop = None;
        self.outcome().await.unwrap();
    }
}

async fn to_the_end(run: Run) -> Result<()> {
    Running::spawn(run).outcome().await
}

#[tokio::test(flavor = "multi_thread")]
async fn each_key_is_handled_in_order_and_all_is_committed() {
    let (_cluster, client) = with_topic(3).await;
    send_keyed(&client, 0..9000, 90, 3).await;
    let desk = Desk::default();
    to_the_end(desk.join(member(&client).stop_at_end(true)).await.concurrency(1000)).await.unwrap();
    desk.assert_complete(9000, 90);
    assert_eq!(committed(&client, GROUP).await, [3000; 3]);
    assert!(client.describe_group(GROUP).await.unwrap().members.is_empty());
}

#[tokio::test]
async fn records_of_one_partition_run_at_once_up_to_the_limit() {
    let (_cluster, client) = with_topic(1).await;
    send(&client, 0..200, 1).await;
    send_keyed(&client, 200..400, 200, 1).await;
    // Nothing finishes unless 100 run together.
    let barrier = Arc::new(Barrier::new(100));
    let counts = Arc::new(Mutex::new((0, 0)));
    let consumer = member(&client).stop_at_end(true).subscribe([TOPIC]).await.unwrap();
    let counted = counts.clone();
    let run = consumer.run(move |_| {
        let barrier = barrier.clone();
        let counts = counted.clone();
        let (running, most) = &mut *counted.lock();
        *running += 1;
        *most = (*most).max(*running);
        async move {
            barrier.wait().await;
            counts.lock().0 -= 1;
            Ok(())
        }
    });
    to_the_end(run.concurrency(100)).await.unwrap();
    assert_eq!(*counts.lock(), (0, 100));
}

#[tokio::test]
async fn after_a_crash_the_group_goes_on_from_the_first_unfinished_record() {
    let (cluster, client) = with_topic(1).await;
    send_keyed(&client, 0..100, 10, 1).await;
    let desk = Desk::holding([42]);
    let bootstrap = cluster.bootstrap();
    // Ending a runtime ends its tasks and connections without a word to the group, as the death of a process does.
    let process = tokio::runtime::Runtime::new().unwrap();
    let doomed = desk.clone();
    process.spawn(async move { doomed.join(member(&Client::connect(bootstrap).await?)).await.await });
    desk.reaches(&[42], 94).await;
    commits_reach(&client, &[42]).await;
    process.shutdown_background();

    let successor = Desk::default();
    let running = Running::spawn(successor.join(member(&client)).await);
    commits_reach(&client, &[100]).await;
    running.stop().await;
    assert_eq!(successor.sorted(), Vec::from_iter(42..100));
}

#[tokio::test]
async fn a_stuck_partition_stops_at_its_window_and_leaves_the_credit_to_the_others() {
    let (_cluster, client) = with_topic(2).await;
    send(&client, 0..2, 2).await;
    let desk = Desk::holding([0]);
    // With this little credit, one batch that is not taken stops the broker from sending any other.
    let running = Running::spawn(desk.join(member(&client).prefetch_bytes(1)).await.window_records(20));
    for round in 0..5 {
        send(&client, 2 + round * 100..102 + round * 100, 2).await;
    }
    desk.reaches(&[0], 251 + 9).await;
    commits_reach(&client, &[0, 251]).await;

    desk.let_go();
    commits_reach(&client, &[251, 251]).await;
    running.stop().await;
    desk.assert_complete(502, 502);
}

#[tokio::test]
async fn a_revoked_partition_is_drained_so_that_its_next_owner_repeats_nothing() {
    let (_cluster, client) = with_topic(2).await;
    send_keyed(&client, 0..100, 10, 2).await;
    let desk = Desk::holding([10, 11]);
    let first = Running::spawn(desk.join(member(&client)).await.drain_timeout(Duration::MAX));
    desk.reaches(&[10, 11], 82).await;

    let newcomer = Desk { finished: desk.finished.clone(), ..Desk::default() };
    let second = Running::spawn(newcomer.join(member(&client)).await);
    // One partition stays, and goes on meanwhile.
    send_keyed(&client, 100..200, 10, 2).await;
    let finished = async || desk.finished.lock().len();
    eventually("the partition that stays", finished, |count| *count >= 82 + 40).await;
    assert_eq!(*desk.running.lock(), [10, 11].into());

    desk.let_go();
    stable(&client, GROUP, &[1, 1]).await;
    send_keyed(&client, 200..300, 10, 2).await;
    commits_reach(&client, &[150, 150]).await;
    first.stop().await;
    second.stop().await;
    desk.assert_complete(300, 10);
}

#[tokio::test]
async fn a_handler_that_outlasts_the_drain_is_cancelled_and_its_record_comes_again() {
    let (_cluster, client) = with_topic(2).await;
    send(&client, 0..4, 2).await;
    let desk = Desk::holding([2, 3]);
    let newcomer = Desk::default();
    let first = Running::spawn(desk.join(member(&client)).await.drain_timeout(Duration::from_millis(50)));
    desk.reaches(&[2, 3], 2).await;
    let second = Running::spawn(newcomer.join(member(&client)).await);
    newcomer.reaches(&[], 1).await;
    desk.reaches(&[5 - newcomer.sorted()[0]], 2).await;

    first.stop().await;
    desk.reaches(&[], 2).await;
    commits_reach(&client, &[2, 2]).await;
    second.stop().await;
    assert_eq!(newcomer.sorted(), [2, 3]);
}

#[tokio::test]
async fn stopping_finishes_and_commits_up_to_the_last_record_that_had_started() {
    let (_cluster, client) = with_topic(1).await;
    send_keyed(&client, 0..20, 2, 1).await;
    let desk = Desk::holding([2, 9]);
    let (stop, stopped) = oneshot::channel::<()>();
    let letting_go = desk.clone();
    // The handlers go on only once the run has heard the request.
    let run = desk.join(member(&client)).await.until(async move {
        stopped.await.unwrap();
        letting_go.let_go();
    });
    let task = tokio::spawn(run.into_future());
    desk.reaches(&[2, 9], 5).await;
    stop.send(()).unwrap();
    within_deadline("the run to end", task).await.unwrap().unwrap();
    desk.assert_complete(10, 2);
    assert_eq!(committed(&client, GROUP).await, [10]);
}

#[tokio::test]
async fn dropping_a_run_cancels_its_handlers_and_commits_only_what_was_finished() {
    let (_cluster, client) = with_topic(1).await;
    send(&client, 0..10, 1).await;
    let desk = Desk::holding([4]);
    let running = Running::spawn(desk.join(member(&client)).await);
    desk.reaches(&[4], 9).await;
    commits_reach(&client, &[4]).await;
    running.task.abort();
    desk.reaches(&[], 9).await;
    let members = async || client.describe_group(GROUP).await.unwrap().members;
    eventually("the member to leave", members, Vec::is_empty).await;
    assert_eq!(committed(&client, GROUP).await, [4]);
}

#[tokio::test]
async fn the_handlers_of_a_lost_partition_are_cancelled_and_it_is_not_committed() {
    let (_cluster, client) = with_topic(1).await;
    send(&client, 0..10, 1).await;
    let desk = Desk::holding([4]);
    let builder = || member(&client).instance_id("only");
    let run = desk.join(builder().auto_commit_interval(Duration::MAX)).await;
    let running = Running::spawn(run.drain_timeout(Duration::MAX));
    desk.reaches(&[4], 9).await;

    let _usurper = builder().auto_commit(false).subscribe([TOPIC]).await.unwrap();
    assert_eq!(running.outcome().await.unwrap_err().code(), ErrorCode::InstanceFenced);
    desk.reaches(&[], 9).await;
    assert_eq!(committed(&client, GROUP).await, [0; 0]);
}
