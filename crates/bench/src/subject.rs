//! One of the two systems: its server, the client process that loads it, and what each of them uses.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anabranch_testkit::Process;

use crate::driver::{Answer, Driver};
use crate::servers::{Servers, Shape};
use crate::{Result, usage};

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

    /// Whether it is our server with our SDKs.
    pub(crate) fn is_ours(self) -> bool {
        self.client == System::Anabranch
    }

    /// Whether it has Kafka's client, and perhaps its server too.
    pub(crate) fn has_jvm(self) -> bool {
        self.client == System::Kafka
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
    /// For the servers that it starts next.
    pub(crate) variables: Vec<(String, String)>,
    /// It lives through the whole benchmark, so that a JVM stays warm.
    driver: Driver,
}

impl Subject {
    pub(crate) fn new(pairing: Pairing, kafka_dir: &Path, data_dir: &Path) -> Result<Self> {
        let driver =
            Driver::spawn(pairing.client, kafka_dir, data_dir.join(format!("{pairing}-client.log")))?;
        Ok(Self {
            pairing,
            kafka_dir: kafka_dir.to_owned(),
            data_dir: data_dir.to_owned(),
            servers: None,
            variables: Vec::new(),
            driver,
        })
    }

    /// A client in another process, which shares no threads or heap with the first.
    pub(crate) fn second_driver(&self) -> Result<Driver> {
        let log = self.data_dir.join(format!("{}-second-client.log", self.pairing));
        Driver::spawn(self.pairing.client, &self.kafka_dir, log)
    }

    /// Starts servers that have no data, and returns the time from their start to their first acknowledgement.
    /// Formatting Kafka's directories is not counted.
    pub(crate) fn replace_servers(&mut self, shape: Shape) -> Result<Duration> {
        self.stop();
        let mut servers = Servers::prepare(self.pairing.server, shape, &self.kafka_dir, &self.data_dir)?;
        servers.set_variables(&self.variables);
        // Nobody pays for the deletion of the last servers' files.
        rustix::fs::sync();
        let started = Instant::now();
        self.servers.insert(servers).start();
        self.order("first-ack", "first")?;
        Ok(started.elapsed())
    }

    pub(crate) fn stop(&mut self) {
        self.servers = None;
    }

    pub(crate) fn shape(&self) -> Option<Shape> {
        self.servers.as_ref().map(|servers| servers.shape)
    }

    pub(crate) fn servers(&mut self) -> Result<&mut Servers> {
        Ok(self.servers.as_mut().ok_or("the servers are not running")?)
    }

    /// Adds up one of `usage`'s figures over all the server processes.
    pub(crate) fn total(&mut self, usage: fn(u32) -> Result<f64>) -> Result<f64> {
        self.servers()?.processes.iter().map(Process::id).map(usage).sum()
    }

    pub(crate) fn create(&mut self, topic: &str, partitions: u64, synced: bool) -> Result<()> {
        self.order("create", &format!("{topic} {partitions} {}", self.pairing.durability(synced))).map(drop)
    }

    /// With the server's own durability: ours syncs, and Kafka does not.
    pub(crate) fn create_with_defaults(&mut self, topic: &str, partitions: u64) -> Result<()> {
        self.create(topic, partitions, self.pairing.server == System::Anabranch)
    }

    /// Runs a client program to its end, and gives its output too. The answer has only the time that it took.
    pub(crate) fn run_program(&mut self, command: &mut Command) -> Result<(Measured, String)> {
        let before = self.total(usage::cpu_seconds)?;
        let started = Instant::now();
        let output = command.output().map_err(|error| format!("cannot run {command:?}: {error}"))?;
        let answer = Answer { elapsed: started.elapsed(), ..Answer::default() };
        if !output.status.success() {
            return Err(format!("{command:?} failed: {}", String::from_utf8_lossy(&output.stderr)).into());
        }
        let server_cpu_seconds = self.total(usage::cpu_seconds)? - before;
        Ok((
            Measured { answer, server_cpu_seconds, client_cpu_seconds: 0.0 },
            String::from_utf8(output.stdout)?,
        ))
    }

    /// Has the client carry out one command; see `load`.
    pub(crate) fn order(&mut self, verb: &str, arguments: &str) -> Result<Measured> {
        let before = (self.total(usage::cpu_seconds)?, self.driver.cpu_seconds()?);
        self.send(verb, arguments)?;
        Ok(Measured {
            answer: self.answer()?,
            server_cpu_seconds: self.total(usage::cpu_seconds)? - before.0,
            client_cpu_seconds: self.driver.cpu_seconds()? - before.1,
        })
    }

    /// The first half of an order, for when something is to happen during it.
    pub(crate) fn send(&mut self, verb: &str, arguments: &str) -> Result<()> {
        let bootstrap = self.servers()?.bootstrap.clone();
        self.driver.send(verb, &bootstrap, arguments)
    }

    pub(crate) fn answer(&mut self) -> Result<Answer> {
        self.driver.answer().or_else(|error| {
            let server_log: String = self.servers()?.processes.iter().map(Process::output).collect();
            Err(format!("{}: {error}{server_log}", self.pairing).into())
        })
    }
}
