//! A process that makes load with one system's client. `load` has its commands.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use crate::servers::java;
use crate::subject::System;
use crate::{Result, usage};

/// The collector that gives the client the most throughput.
const CLIENT_JVM_FLAGS: &str = "-Xms1G -Xmx1G -XX:+UseParallelGC";
const TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// The answer to one command. Each says what it puts here.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Answer {
    pub(crate) elapsed: Duration,
    pub(crate) count: u64,
    pub(crate) detail: u64,
}

impl Answer {
    pub(crate) fn per_second(self) -> f64 {
        self.count as f64 / self.elapsed.as_secs_f64()
    }

    pub(crate) fn milliseconds(self) -> f64 {
        1e3 * self.elapsed.as_secs_f64()
    }
}

pub(crate) struct Driver {
    child: Child,
    answers: Receiver<String>,
    log: PathBuf,
    command: String,
}

impl Driver {
    pub(crate) fn spawn(client: System, kafka_dir: &Path, log: PathBuf) -> Result<Self> {
        let mut command = match client {
            System::Anabranch => Command::new(std::env::current_exe()?),
            System::Kafka => java(kafka_dir, CLIENT_JVM_FLAGS),
        };
        command.arg(if client == System::Kafka { "Load" } else { "--load" });
        let errors = fs::File::create(&log)?;
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(errors).spawn()?;
        let output = BufReader::new(child.stdout.take().ok_or("the client has no output")?);
        let (sender, answers) = mpsc::channel();
        std::thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Ok(Self { child, answers, log, command: String::new() })
    }

    pub(crate) fn cpu_seconds(&self) -> Result<f64> {
        usage::cpu_seconds(self.child.id())
    }

    pub(crate) fn send(&mut self, verb: &str, bootstrap: &str, arguments: &str) -> Result<()> {
        self.command = format!("{verb} {bootstrap} {arguments}");
        let input = self.child.stdin.as_mut().ok_or("the client has no input")?;
        Ok(input.write_all(format!("{}\n", self.command).as_bytes())?)
    }

    pub(crate) fn answer(&mut self) -> Result<Answer> {
        let line = self.answers.recv_timeout(TIMEOUT).unwrap_or_default();
        let numbers: Vec<u64> = line.split_whitespace().filter_map(|word| word.parse().ok()).collect();
        let [nanoseconds, count, detail] = numbers[..] else {
            return Err(
                format!("`{}` failed or hung:\n{}", self.command, fs::read_to_string(&self.log)?).into()
            );
        };
        Ok(Answer { elapsed: Duration::from_nanos(nanoseconds), count, detail })
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
