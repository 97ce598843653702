//! Runs the binary against a cluster, and reads what it prints.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Output, Stdio};

use anabranch_testkit::{Cluster, ClusterBuilder, Process, within_deadline};
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_anabranch");

/// `line` is the arguments, parted by spaces.
pub(crate) fn command(servers: &str, line: &str) -> Command {
    let mut command = Command::new(BINARY);
    command.args(line.split(' ')).env("ANABRANCH_BOOTSTRAP_SERVER", servers).kill_on_drop(true);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub(crate) async fn run(mut command: Command, input: &[u8]) -> Ran {
    let mut child = command.spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    // A command that fails stops reading.
    let write = async move { stdin.write_all(input).await.is_ok() };
    tokio::join!(write, finish(child)).1
}

pub(crate) async fn finish(child: Child) -> Ran {
    Ran(within_deadline("the command to end", child.wait_with_output()).await.unwrap())
}

pub(crate) fn signal(child: &Child, signal: rustix::process::Signal) {
    let id = rustix::process::Pid::from_raw(child.id().unwrap() as i32).unwrap();
    rustix::process::kill_process(id, signal).unwrap();
}

#[derive(Debug)]
pub(crate) struct Ran(pub(crate) Output);

impl Ran {
    pub(crate) fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.0.stderr).into_owned()
    }

    #[track_caller]
    pub(crate) fn bytes(&self) -> &[u8] {
        assert!(self.0.status.success(), "{}: {}", self.0.status, self.stderr());
        &self.0.stdout
    }

    #[track_caller]
    pub(crate) fn stdout(&self) -> String {
        String::from_utf8(self.bytes().to_vec()).unwrap()
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_slice(self.bytes()).unwrap()
    }

    /// It failed, and ended with one line of error that has all of `parts`.
    #[track_caller]
    pub(crate) fn fails_with(&self, parts: &[&str]) {
        let stderr = self.stderr();
        assert!(matches!(self.0.status.code(), Some(1 | 2)), "{self:?}");
        let errors: Vec<_> = stderr.lines().skip_while(|line| !line.starts_with("error: ")).collect();
        assert!(errors.len() == 1 && parts.iter().all(|part| errors[0].contains(part)), "{stderr}");
    }
}

fn rows(table: &str) -> impl Iterator<Item = &str> {
    table.lines().filter(|line| !line.is_empty() && !line.starts_with("Total: "))
}

/// The cells under a title, in a table whose cells hold no spaces.
#[track_caller]
pub(crate) fn column(table: &str, title: &str) -> Vec<String> {
    let mut rows = rows(table).map(str::split_whitespace);
    let index = rows.next().and_then(|mut titles| titles.position(|found| found == title));
    let index = index.unwrap_or_else(|| panic!("no {title} in:\n{table}"));
    rows.map(|mut cells| cells.nth(index).unwrap().to_owned()).collect()
}

pub(crate) fn titles(table: &str) -> String {
    rows(table).next().unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
}

pub(crate) struct Cli {
    pub(crate) cluster: Cluster,
}

impl Cli {
    pub(crate) async fn start() -> Self {
        Self::start_with(|builder| builder).await
    }

    pub(crate) async fn start_with(configure: impl FnOnce(ClusterBuilder) -> ClusterBuilder) -> Self {
        Self { cluster: configure(Cluster::builder(BINARY)).start().await }
    }

    /// It runs in the cluster's directory, where [`save`](Self::save) puts files.
    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = command(&self.cluster.bootstrap(), line);
        command.current_dir(self.cluster.dir());
        command
    }

    pub(crate) async fn run(&self, line: &str) -> Ran {
        self.pipe("", line).await
    }

    pub(crate) async fn pipe(&self, input: impl AsRef<[u8]>, line: &str) -> Ran {
        run(self.command(line), input.as_ref()).await
    }

    /// The output of a command that must succeed.
    pub(crate) async fn ok(&self, line: &str) -> String {
        self.run(line).await.stdout()
    }

    pub(crate) async fn produce(&self, input: impl AsRef<[u8]>, flags: &str) {
        assert_eq!(self.pipe(input, &format!("produce {flags}")).await.stdout(), "");
    }

    pub(crate) async fn read_all(&self, flags: &str) -> Ran {
        self.run(&format!("consume --from-beginning --exit-at-end {flags}")).await
    }

    pub(crate) async fn describe(&self, group: &str, title: &str) -> Vec<String> {
        column(&self.ok(&format!("groups --describe --group {group}")).await, title)
    }

    pub(crate) fn spawn(&self, line: &str, output: &str) -> Process {
        Process::spawn(self.command(line).as_std_mut(), &self.cluster.dir().join(output))
    }

    /// Waits until a group is stable with this many members.
    pub(crate) async fn wait_for_members(&self, group: &str, count: usize) {
        let client = self.cluster.client().await;
        anabranch_testkit::eventually(
            "the group to settle",
            async || client.describe_group(group).await,
            |seen| {
                seen.as_ref().is_ok_and(|seen| {
                    seen.members.len() == count && seen.state() == anabranch_client::GroupState::Stable
                })
            },
        )
        .await
        .unwrap();
    }

    pub(crate) fn save(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.cluster.dir().join(name);
        fs::write(&path, content).unwrap();
        path
    }
}

/// A pseudo-terminal: the side that a person types on, and the side that a program gets.
pub(crate) fn terminal() -> (File, File) {
    use rustix::fs::{Mode, OFlags, open};
    use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};

    let keyboard = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
    grantpt(&keyboard).and_then(|()| unlockpt(&keyboard)).unwrap();
    let name = ptsname(&keyboard, Vec::new()).unwrap();
    let device = open(name, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty()).unwrap();
    (keyboard.into(), device.into())
}
