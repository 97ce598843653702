//! Our end of the line protocol: a driver's process, and the producers, consumers and admin clients in it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anabranch_testkit::{eventually, within_deadline};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::NamedTempFile;
use tokio::sync::mpsc;

use super::libraries::Client;
use super::record::Record;

pub(crate) const EARLIEST: &str = "auto.offset.reset=earliest";
pub(crate) const COMMITTED: [&str; 2] = [EARLIEST, "isolation.level=read_committed"];
pub(crate) const UNCOMMITTED: [&str; 2] = [EARLIEST, "isolation.level=read_uncommitted"];

/// What a consumer has reported.
#[derive(Clone, Debug, Default)]
pub(crate) struct Seen {
    pub(crate) partitions: BTreeSet<i32>,
    /// Every partition that it has had to give up.
    pub(crate) revoked: Vec<i32>,
    /// With their offsets.
    pub(crate) records: Vec<(i64, Record)>,
    /// For each record, how many the driver's consumers had been handed before it.
    pub(crate) arrivals: Vec<usize>,
    /// How many records it had each time that it gained or gave up partitions.
    pub(crate) rebalances: Vec<usize>,
    pub(crate) largest_poll: usize,
    failure: Option<String>,
}

type Reports = Arc<Mutex<HashMap<String, Seen>>>;

/// One process, which can hold any number of clients. It is killed when the last handle to it is dropped.
pub(crate) struct Driver {
    client: Client,
    bootstrap: String,
    child: Mutex<Child>,
    answers: tokio::sync::Mutex<mpsc::Receiver<String>>,
    reports: Reports,
    log: NamedTempFile,
}

impl Driver {
    pub(crate) fn start(client: Client, bootstrap: String, mut command: Command) -> Arc<Self> {
        let log = NamedTempFile::new().unwrap();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.reopen().unwrap()).process_group(0);
        let mut child = command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let output = child.stdout.take().unwrap();
        let reports = Reports::default();
        let (sender, answers) = mpsc::channel(1);
        let shared = reports.clone();
        std::thread::spawn(move || read(output, &sender, &shared));
        Arc::new(Self { client, bootstrap, child: child.into(), answers: answers.into(), reports, log })
    }

    /// Gives what the library logs another name, which outlives the driver.
    #[cfg(feature = "faults")]
    pub(crate) fn keep_log_as(&self, path: &std::path::Path) {
        fs::hard_link(&self.log, path).unwrap();
    }

    /// `kill -9`, for its children too.
    pub(crate) fn kill(&self) {
        let mut child = self.child.lock();
        if child.stdin.take().is_some() {
            let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
            let _ = child.wait();
        }
    }

    /// Properties are `NAME=VALUE`, here and below.
    pub(crate) async fn producer(self: &Arc<Self>, properties: &[&str]) -> Handle {
        self.open("producer", &[], properties).await
    }

    pub(crate) async fn admin(self: &Arc<Self>, properties: &[&str]) -> Handle {
        self.open("admin", &[], properties).await
    }

    pub(crate) async fn subscribe(self: &Arc<Self>, topic: &str, group: &str, properties: &[&str]) -> Handle {
        let group = format!("group.id={group}");
        let properties = [&self.client.member_properties(), &[group.as_str()][..], properties].concat();
        self.open("subscribe", &[topic], &properties).await
    }

    pub(crate) async fn assign(self: &Arc<Self>, topic: &str, partition: i32, properties: &[&str]) -> Handle {
        self.open("assign", &[topic, &partition.to_string()], properties).await
    }

    pub(crate) async fn share(self: &Arc<Self>, topic: &str, group: &str, properties: &[&str]) -> Handle {
        let group = format!("group.id={group}");
        self.open("share", &[topic], &[&[group.as_str()], properties].concat()).await
    }

    /// All that the library says when an admin client with these properties fails to list the topics.
    pub(crate) async fn refusal(self: &Arc<Self>, properties: &[&str]) -> String {
        let logged = fs::read(&self.log).unwrap().len();
        let error = match self.try_open("admin", &[], properties).await {
            Ok(admin) => admin.try_call("topics", &[]).await.expect_err("it was to fail"),
            Err(error) => error,
        };
        error + &String::from_utf8_lossy(&fs::read(&self.log).unwrap()[logged..])
    }

    async fn open(self: &Arc<Self>, verb: &str, arguments: &[&str], properties: &[&str]) -> Handle {
        self.try_open(verb, arguments, properties).await.unwrap_or_else(|error| panic!("{error}"))
    }

    async fn try_open(
        self: &Arc<Self>,
        verb: &str,
        arguments: &[&str],
        properties: &[&str],
    ) -> Result<Handle, String> {
        static OPENED: AtomicU32 = AtomicU32::new(0);
        let id = format!("client-{}", OPENED.fetch_add(1, Ordering::Relaxed));
        // The last value of a name counts.
        let mut settings =
            BTreeMap::from([("bootstrap.servers", self.bootstrap.as_str()), ("client.id", &id)]);
        settings.extend(properties.iter().map(|pair| pair.split_once('=').unwrap()));
        let settings: Vec<_> = settings.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let arguments: Vec<_> =
            arguments.iter().copied().chain(settings.iter().map(String::as_str)).collect();
        let handle = Handle { driver: self.clone(), id };
        handle.try_call(verb, &arguments).await.map(|_| handle)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = fs::read_to_string(&self.log).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- {:?}\n{}", self.client, lines[lines.len().saturating_sub(60)..].join("\n"));
        }
    }
}

fn read(output: ChildStdout, answers: &mpsc::Sender<String>, reports: &Reports) {
    let mut turns = 0..;
    for line in BufReader::new(output).lines().map_while(Result::ok) {
        let fields: Vec<_> = line.split('\t').collect();
        if matches!(fields[0], "ok" | "error") {
            let _ = answers.blocking_send(line);
            continue;
        }
        let mut reports = reports.lock();
        let seen = reports.entry(fields[1].to_owned()).or_default();
        let partitions = || fields[2..].iter().map(|field| field.parse::<i32>().unwrap());
        if matches!(fields[0], "assigned" | "revoked") {
            seen.rebalances.push(seen.records.len());
        }
        match fields[0] {
            "assigned" => seen.partitions.extend(partitions()),
            "revoked" => {
                seen.revoked.extend(partitions().filter(|partition| seen.partitions.remove(partition)))
            }
            "record" => {
                seen.records.push((fields[2].parse().unwrap(), Record::decode(fields[3])));
                seen.arrivals.extend(turns.next());
            }
            "polled" => seen.largest_poll = seen.largest_poll.max(fields[2].parse().unwrap()),
            "failed" => seen.failure = seen.failure.take().or(Some(fields[2].to_owned())),
            _ => panic!("a driver printed {line:?}"),
        }
    }
}

/// A producer, a consumer or an admin client.
pub(crate) struct Handle {
    driver: Arc<Driver>,
    /// Also its `client.id`.
    pub(crate) id: String,
}

impl Handle {
    /// Has the client carry out a command, which must succeed.
    pub(crate) async fn call(&self, verb: &str, arguments: &[&str]) -> Vec<String> {
        self.try_call(verb, arguments).await.unwrap_or_else(|error| panic!("{error}"))
    }

    pub(crate) async fn try_call(&self, verb: &str, arguments: &[&str]) -> Result<Vec<String>, String> {
        let mut answers = self.driver.answers.lock().await;
        let command = [&[verb, &self.id], arguments].concat().join("\t") + "\n";
        self.driver.child.lock().stdin.as_mut().unwrap().write_all(command.as_bytes()).unwrap();
        let what = format!("`{verb}` of {}", self.id);
        let answer = within_deadline(&what, answers.recv()).await;
        let answer = answer.unwrap_or_else(|| panic!("the driver ended during {what}"));
        if !answer.starts_with("ok") {
            return Err(format!("{what}: {answer}"));
        }
        Ok(answer.split('\t').skip(1).map(str::to_owned).collect())
    }

    /// Returns once every record is acknowledged.
    pub(crate) async fn send(&self, topic: &str, records: &[Record]) {
        let records: Vec<_> = records.iter().map(Record::encode).collect();
        self.call("send", &[topic].into_iter().chain(records.iter().map(String::as_str)).collect::<Vec<_>>())
            .await;
    }

    /// Begins a transaction, and writes these in it.
    pub(crate) async fn begin_with(&self, topic: &str, records: &[Record]) {
        self.call("begin", &[]).await;
        self.send(topic, records).await;
    }

    pub(crate) async fn close(&self) {
        self.call("close", &[]).await;
    }

    /// It fails the test if the library has handed the consumer an error.
    pub(crate) fn seen(&self) -> Seen {
        let seen = self.driver.reports.lock().get(&self.id).cloned().unwrap_or_default();
        assert_eq!(seen.failure, None, "{} failed", self.id);
        seen
    }

    /// The records and the first error since the last call, which [`seen`](Self::seen) then lacks.
    #[cfg(feature = "faults")]
    pub(crate) fn take_news(&self) -> (Vec<(i64, Record)>, Option<String>) {
        let mut reports = self.driver.reports.lock();
        let seen = reports.entry(self.id.clone()).or_default();
        (std::mem::take(&mut seen.records), seen.failure.take())
    }

    /// Looks at what it has reported, errors or not: some libraries tell the application of a lost broker.
    pub(crate) fn peek<T>(&self, look: impl FnOnce(&Seen) -> T) -> T {
        look(self.driver.reports.lock().entry(self.id.clone()).or_default())
    }

    /// The values received so far, in order.
    pub(crate) fn numbers(&self) -> Vec<i32> {
        self.seen().records.iter().map(|(_, record)| record.number()).collect()
    }

    /// Waits until it has at least `count` records, and returns them all.
    pub(crate) async fn records(&self, count: usize) -> Vec<(i64, Record)> {
        eventually(&format!("{count} records"), async || self.seen().records.len(), |n| *n >= count).await;
        self.seen().records
    }
}

/// Waits until the consumers have `count` records between them, and returns the values, sorted. Each consumer must
/// have had each partition's records in order.
pub(crate) async fn received(consumers: &[&Handle], count: usize) -> Vec<i32> {
    let numbers = async || consumers.iter().flat_map(|consumer| consumer.numbers()).collect::<Vec<_>>();
    let mut all = eventually(&format!("{count} records"), numbers, |all| all.len() >= count).await;
    for consumer in consumers {
        let mut last = HashMap::new();
        for (offset, record) in consumer.seen().records {
            let before = last.insert(record.partition, (offset, record.number()));
            let follows = before.is_none_or(|(earlier, number)| earlier < offset && number < record.number());
            assert!(follows, "{} got {record:?} at {offset} after {before:?}", consumer.id);
        }
    }
    all.sort_unstable();
    all
}
