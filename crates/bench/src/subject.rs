//! One of the two systems: its server, the client process that loads it, and what each of them uses.

use std::fmt;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use crate::Result;
use crate::servers::{Servers, java};

/// The collector that gives the client the most throughput.
const CLIENT_JVM_FLAGS: &str = "-Xms1G -Xmx1G -XX:+UseParallelGC";
/// A pulse lasts twice this long, and its leader is killed halfway.
const HALF_PULSE: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum System {
    Anabranch,
    Kafka,
}

impl fmt::Display for System {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// A server, and whose client drives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pairing {
    pub(crate) server: System,
    pub(crate) client: System,
}

impl Pairing {
    pub(crate) const ALL: [Self; 3] = [
        Self { server: System::Anabranch, client: System::Anabranch },
        Self { server: System::Kafka, client: System::Kafka },
        Self { server: System::Anabranch, client: System::Kafka },
    ];

    /// Whether the server has its own client.
    pub(crate) fn is_native(self) -> bool {
        self.server == self.client
    }

    /// The topic config that gives this server the durability of a case.
    pub(crate) fn durability(self, synced: bool) -> &'static str {
        match (self.server, synced) {
            (System::Anabranch, true) => "write.caching=false",
            (System::Anabranch, false) => "write.caching=true",
            (System::Kafka, true) => "flush.messages=1",
            (System::Kafka, false) => "flush.messages=9223372036854775807",
        }
    }
}

impl fmt::Display for Pairing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let server = self.server;
        if self.is_native() { write!(f, "{server}") } else { write!(f, "{server}+Java") }
    }
}

/// A load process's answer to one command.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Answer {
    pub(crate) elapsed: Duration,
    pub(crate) count: u64,
    pub(crate) checksum: u64,
}

/// A command's answer, and the processor time that it took.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Measured {
    pub(crate) answer: Answer,
    pub(crate) server_cpu_seconds: f64,
    pub(crate) client_cpu_seconds: f64,
}

pub(crate) struct Subject {
    pub(crate) pairing: Pairing,
    /// Holds `libs/` and `classes/`.
    kafka_dir: PathBuf,
    data_dir: PathBuf,
    servers: Option<Servers>,
    /// It lives through the whole benchmark, so that a JVM stays warm.
    client: Child,
    answers: BufReader<ChildStdout>,
}

impl Subject {
    pub(crate) fn new(pairing: Pairing, kafka_dir: &Path, data_dir: &Path) -> Result<Self> {
        let mut command = match pairing.client {
            System::Anabranch => Command::new(std::env::current_exe()?),
            System::Kafka => java(kafka_dir, CLIENT_JVM_FLAGS),
        };
        command.arg(if pairing.client == System::Kafka { "Load" } else { "--load" });
        let errors = fs::File::create(data_dir.join(format!("{pairing}-client.log")))?;
        let mut client = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(errors).spawn()?;
        let answers = BufReader::new(client.stdout.take().ok_or("the client has no output")?);
        Ok(Self {
            pairing,
            kafka_dir: kafka_dir.to_owned(),
            data_dir: data_dir.to_owned(),
            servers: None,
            client,
            answers,
        })
    }

    /// Replaces the servers with ones that have no data, and returns the time from their start to their first
    /// acknowledgement. Formatting Kafka's directories is not counted.
    pub(crate) fn restart(&mut self, brokers: usize) -> Result<Duration> {
        self.restart_with(brokers, false)
    }

    pub(crate) fn restart_with(&mut self, brokers: usize, tls: bool) -> Result<Duration> {
        self.stop();
        let servers = Servers::prepare(self.pairing.server, brokers, tls, &self.kafka_dir, &self.data_dir)?;
        let started = std::time::Instant::now();
        self.servers.insert(servers).start();
        self.order("first-ack", "first")?;
        Ok(started.elapsed())
    }

    pub(crate) fn stop(&mut self) {
        self.servers = None;
    }

    fn servers(&mut self) -> Result<&mut Servers> {
        Ok(self.servers.as_mut().ok_or("the servers are not running")?)
    }

    fn server_cpu_seconds(&mut self) -> Result<f64> {
        self.servers()?.processes.iter().map(|process| cpu_seconds(process.id())).sum()
    }

    /// Has the client carry out one command; see `load`.
    pub(crate) fn order(&mut self, verb: &str, arguments: &str) -> Result<Measured> {
        let before = (self.server_cpu_seconds()?, cpu_seconds(self.client.id())?);
        self.send(verb, arguments)?;
        Ok(Measured {
            answer: self.answer(verb, arguments)?,
            server_cpu_seconds: self.server_cpu_seconds()? - before.0,
            client_cpu_seconds: cpu_seconds(self.client.id())? - before.1,
        })
    }

    /// Kills the leader of a topic's one partition under a producer, and returns the longest wait for a write.
    pub(crate) fn kill_leader(&mut self, topic: &str) -> Result<Duration> {
        let leader = self.order("leader", topic)?.answer.count as usize;
        let arguments = format!("{topic} {}", 2 * HALF_PULSE.as_millis());
        self.send("pulse", &arguments)?;
        std::thread::sleep(HALF_PULSE);
        self.servers()?
            .processes
            .get_mut(leader.wrapping_sub(1))
            .ok_or("the partition has no leader")?
            .kill();
        Ok(self.answer("pulse", &arguments)?.elapsed)
    }

    fn send(&mut self, verb: &str, arguments: &str) -> Result<()> {
        let command = format!("{verb} {} {arguments}\n", self.servers()?.bootstrap);
        Ok(self.client.stdin.as_mut().ok_or("the client has no input")?.write_all(command.as_bytes())?)
    }

    fn answer(&mut self, verb: &str, arguments: &str) -> Result<Answer> {
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        let numbers: Vec<u64> = line.split_whitespace().filter_map(|word| word.parse().ok()).collect();
        let [nanoseconds, count, checksum] = numbers[..] else {
            let client_log = fs::read_to_string(self.data_dir.join(format!("{}-client.log", self.pairing)))?;
            let server_log: String =
                self.servers()?.processes.iter().map(|process| process.output()).collect();
            return Err(format!(
                "{} failed at `{verb} {arguments}`:\n{client_log}{server_log}",
                self.pairing
            )
            .into());
        };
        Ok(Answer { elapsed: Duration::from_nanos(nanoseconds), count, checksum })
    }

    pub(crate) fn evict_from_page_cache(&mut self) -> Result<()> {
        self.servers()?.evict_from_page_cache()
    }

    pub(crate) fn server_resident_bytes(&mut self) -> Result<f64> {
        let statm = fs::read_to_string(format!("/proc/{}/statm", self.servers()?.processes[0].id()))?;
        let pages: f64 = statm.split(' ').nth(1).ok_or("cannot read the server's memory")?.parse()?;
        Ok(pages * rustix::param::page_size() as f64)
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        let _ = self.client.kill();
        let _ = self.client.wait();
    }
}

/// The user and system time of all of a process's threads.
fn cpu_seconds(process: u32) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat"))?;
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    let ticks =
        after_name.split_whitespace().skip(11).take(2).map(str::parse::<u64>).sum::<Result<u64, _>>()?;
    Ok(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}
