//! Our end of the serializers' protocol, which `crates/e2e/clients/README.md` describes.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anabranch_testkit::{in_repository, within_deadline};
use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::sync::mpsc;

use crate::compat::libraries::java;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Serializer {
    ConfluentPython,
    ConfluentJs,
    KafkaJs,
    FranzGo,
    Apicurio,
}

pub(super) fn installed(path: &str) -> PathBuf {
    in_repository("target/clients").join(path)
}

pub(super) fn schemas_dir() -> PathBuf {
    in_repository("crates/e2e/clients/schemas")
}

impl Serializer {
    fn command(self) -> Command {
        let node = |script: &str| {
            let mut command = Command::new("node");
            command.arg(installed("js/serializers").join(script));
            command
        };
        match self {
            Self::ConfluentPython => {
                let mut command = Command::new(installed("python/bin/python"));
                command.arg("-B").arg(in_repository("crates/e2e/clients/python/serializer_driver.py"));
                command
            }
            Self::ConfluentJs => node("confluent.js"),
            Self::KafkaJs => node("kafkajs.js"),
            Self::FranzGo => Command::new(installed("go/sr")),
            Self::Apicurio => {
                let jars = installed("apicurio");
                let schemas = schemas_dir();
                let mut command =
                    java(&format!("{0}/classes:{0}/libs/*:{1}", jars.display(), schemas.display()));
                command.arg("ApicurioDriver");
                command
            }
        }
    }
}

/// A serializer's process, which is killed when this is dropped.
pub(super) struct Driver {
    serializer: Serializer,
    child: Child,
    answers: mpsc::Receiver<String>,
    log: NamedTempFile,
}

impl Driver {
    pub(super) fn start(serializer: Serializer) -> Self {
        let log = NamedTempFile::new().unwrap();
        let mut command = serializer.command();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.reopen().unwrap());
        let mut child = command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let output = BufReader::new(child.stdout.take().unwrap());
        let (sender, answers) = mpsc::channel(1);
        std::thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| sender.blocking_send(line))
        });
        Self { serializer, child, answers, log }
    }

    /// The error is the library's.
    pub(super) async fn call(&mut self, request: &Value) -> Result<Value, String> {
        writeln!(self.child.stdin.as_mut().unwrap(), "{request}").unwrap();
        let answer = within_deadline("a serializer's answer", self.answers.recv()).await;
        let answer = answer.unwrap_or_else(|| panic!("{:?} ended during {request}", self.serializer));
        let answer: Value = serde_json::from_str(&answer).unwrap();
        match answer["error"].as_str() {
            Some(error) => Err(format!("{:?}: {error}", self.serializer)),
            None => Ok(answer),
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = fs::read_to_string(&self.log).unwrap_or_default();
            let lines = Vec::from_iter(log.lines());
            eprintln!("--- {:?}\n{}", self.serializer, lines[lines.len().saturating_sub(60)..].join("\n"));
        }
    }
}
