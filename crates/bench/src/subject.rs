//! One of the two systems: its server, the client process that loads it, and what each of them uses.

use std::fmt;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use anabranch_testkit::{Port, Process};
use tempfile::TempDir;

use crate::Result;

const KAFKA_PROPERTIES: &str = include_str!("../kafka/server.properties");
/// What `kafka-server-start.sh` gives the JVM.
const KAFKA_JVM_FLAGS: &str = "-Xms1G -Xmx1G -server -XX:+UseG1GC -XX:MaxGCPauseMillis=20 \
    -XX:InitiatingHeapOccupancyPercent=35 -XX:+ExplicitGCInvokesConcurrent -XX:MaxInlineLevel=15";
/// The collector that gives the client the most throughput.
const CLIENT_JVM_FLAGS: &str = "-Xms1G -Xmx1G -XX:+UseParallelGC";
const KAFKA_CLUSTER_ID: &str = "YW5hYnJhbmNoLWJlbmNoIQ";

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
        let Self { server, client } = self;
        if server == client { write!(f, "{server}") } else { write!(f, "{server}+Java") }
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

struct Server {
    process: Process,
    port: Port,
    _other_port: Port,
    _dir: TempDir,
}

pub(crate) struct Subject {
    pub(crate) pairing: Pairing,
    /// Holds `libs/` and `classes/`.
    kafka_dir: PathBuf,
    data_dir: PathBuf,
    server: Option<Server>,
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
            server: None,
            client,
            answers,
        })
    }

    /// Replaces the server with one that has no data, and returns the time from its start to its first
    /// acknowledgement. Formatting Kafka's directory is not counted.
    pub(crate) fn restart(&mut self) -> Result<Duration> {
        self.stop();
        let (dir, port, other_port) = (TempDir::new_in(&self.data_dir)?, Port::free(), Port::free());
        let data = dir.path().join("data");
        let mut command = match self.pairing.server {
            System::Anabranch => {
                let mut command = Command::new(anabranch_testkit::binary());
                command.args([
                    "dev",
                    "--listen",
                    &port.to_string(),
                    "--http-listen",
                    &other_port.to_string(),
                ]);
                command.arg("--data-dir").arg(&data);
                command
            }
            System::Kafka => {
                let file = dir.path().join("server.properties");
                let listeners = format!("listeners=PLAINTEXT://{port},CONTROLLER://{other_port}");
                let voters = format!("controller.quorum.voters=1@{other_port}");
                fs::write(
                    &file,
                    format!("{KAFKA_PROPERTIES}{listeners}\n{voters}\nlog.dirs={}\n", data.display()),
                )?;
                let mut format = java(&self.kafka_dir, "-XX:TieredStopAtLevel=1");
                let formatted = format
                    .args(["kafka.tools.StorageTool", "format", "-t", KAFKA_CLUSTER_ID, "-c"])
                    .arg(&file)
                    .output()?;
                if !formatted.status.success() {
                    return Err(format!(
                        "cannot format Kafka's directory: {}",
                        String::from_utf8_lossy(&formatted.stderr)
                    )
                    .into());
                }
                let mut command = java(&self.kafka_dir, KAFKA_JVM_FLAGS);
                command.arg("kafka.Kafka").arg(&file);
                command
            }
        };
        let started = std::time::Instant::now();
        let process = Process::spawn(&mut command, &dir.path().join("server.log"));
        self.server = Some(Server { process, port, _other_port: other_port, _dir: dir });
        self.order("first-ack", "first")?;
        Ok(started.elapsed())
    }

    pub(crate) fn stop(&mut self) {
        self.server = None;
    }

    fn server(&self) -> Result<&Server> {
        Ok(self.server.as_ref().ok_or("the server is not running")?)
    }

    /// Has the client carry out one command; see `load`.
    pub(crate) fn order(&mut self, verb: &str, arguments: &str) -> Result<Measured> {
        let (server, client) = (self.server()?.process.id(), self.client.id());
        let before = (cpu_seconds(server)?, cpu_seconds(client)?);
        let command = format!("{verb} {} {arguments}\n", self.server()?.port);
        self.client.stdin.as_mut().ok_or("the client has no input")?.write_all(command.as_bytes())?;
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        let numbers: Vec<u64> = line.split_whitespace().filter_map(|word| word.parse().ok()).collect();
        let [nanoseconds, count, checksum] = numbers[..] else {
            let client_log = fs::read_to_string(self.data_dir.join(format!("{}-client.log", self.pairing)))?;
            let server_log = self.server()?.process.output();
            return Err(format!(
                "{} failed at `{verb} {arguments}`:\n{client_log}{server_log}",
                self.pairing
            )
            .into());
        };
        Ok(Measured {
            answer: Answer { elapsed: Duration::from_nanos(nanoseconds), count, checksum },
            server_cpu_seconds: cpu_seconds(server)? - before.0,
            client_cpu_seconds: cpu_seconds(client)? - before.1,
        })
    }

    pub(crate) fn server_resident_bytes(&self) -> Result<f64> {
        let statm = fs::read_to_string(format!("/proc/{}/statm", self.server()?.process.id()))?;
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

fn java(kafka_dir: &Path, flags: &str) -> Command {
    let mut command = Command::new("java");
    let dir = kafka_dir.display();
    command.args(flags.split_whitespace()).args(["-cp", &format!("{dir}/classes:{dir}/libs/*")]);
    command
}

/// The user and system time of all of a process's threads.
fn cpu_seconds(process: u32) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat"))?;
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    let ticks =
        after_name.split_whitespace().skip(11).take(2).map(str::parse::<u64>).sum::<Result<u64, _>>()?;
    Ok(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}
