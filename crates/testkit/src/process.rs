//! A child process whose output goes to a file, and which is killed when it is dropped.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use crate::DEADLINE;

const POLL_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Debug)]
pub struct Process {
    child: Child,
    output: PathBuf,
}

impl Process {
    /// Starts `command` with its standard output and error in the file `output`.
    pub fn spawn(command: &mut Command, output: &Path) -> Self {
        let file = File::create(output).expect("the output file can be created");
        let copy = file.try_clone().expect("the output file can be shared");
        let child = command.stdin(Stdio::null()).stdout(file).stderr(copy).spawn();
        Self {
            child: child.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}")),
            output: output.to_owned(),
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// All that it has printed so far.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.output).unwrap_or_default()).into_owned()
    }

    /// Waits for a whole line that contains `text`, and returns it.
    pub async fn wait_for_line(&mut self, text: &str) -> String {
        let deadline = Instant::now() + DEADLINE;
        loop {
            let ended = self.has_ended();
            let output = self.output();
            if let Some(line) =
                output.split_inclusive('\n').find(|line| line.contains(text) && line.ends_with('\n'))
            {
                return line.trim_end().to_owned();
            }
            assert!(
                !ended && Instant::now() < deadline,
                "the process never printed {text:?}, but:\n{output}"
            );
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().expect("the child can be waited for").is_some()
    }

    pub async fn wait(&mut self) -> ExitStatus {
        let deadline = Instant::now() + DEADLINE;
        while !self.has_ended() {
            assert!(Instant::now() < deadline, "the process did not end:\n{}", self.output());
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        self.child.wait().expect("the child has ended")
    }

    pub fn signal(&mut self, signal: Signal) {
        assert!(!self.has_ended(), "the process has ended:\n{}", self.output());
        kill_process(Pid::from_child(&self.child), signal).expect("our own child takes signals");
    }

    /// Sends SIGTERM, and waits for it to end.
    pub async fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait().await
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let output = self.output();
            let lines: Vec<_> = output.lines().collect();
            eprintln!(
                "--- {}\n{}",
                self.output.display(),
                lines[lines.len().saturating_sub(30)..].join("\n")
            );
        }
    }
}
