//! Apache Kafka in KRaft mode on loopback. A JVM is slow to start, so the tests of a process share one cluster of
//! each size, which ends with the process. A test that kills brokers has a [`ReplicatedKafka`] of its own.

use std::collections::btree_map::{BTreeMap, Entry};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use kafka_protocol::messages::{FindCoordinatorRequest, ListGroupsRequest, MetadataRequest};
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::sync::Mutex;

use crate::{Port, Process, Wire, eventually, in_repository};

const PROPERTIES: &str = include_str!("kafka.properties");
const CLUSTER_ID: &str = "YW5hYnJhbmNoLXRlc3RzIQ";

/// Shell commands, whose arguments are a node's directory and the cluster's id.
const FORMAT: &str = r#"java $JVM kafka.tools.StorageTool format --ignore-formatted --cluster-id "$2" --config "$1/server.properties""#;
const SERVE: &str = r#"exec java $JVM kafka.Kafka "$1/server.properties""#;
const JVM: &str = "-Xmx1G -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData";

/// Nothing is lost or stands still while one broker of three is down.
const REPLICATED: &str = "
default.replication.factor=3
min.insync.replicas=2
offsets.topic.replication.factor=3
transaction.state.log.replication.factor=3
transaction.state.log.min.isr=2
broker.heartbeat.interval.ms=500
broker.session.timeout.ms=4000
";

/// Runs a node until its own input closes. That happens however the test process ends, whereas a static is never
/// dropped.
const KEEPER: &str = r#"
trap '' INT HUP TERM
eval "$FORMAT"
eval "$SERVE" &
read -r _
kill -9 $!
wait
rm -rf "$1"
"#;

#[derive(Debug)]
struct Node {
    port: Port,
    dir: PathBuf,
}

struct Shared {
    nodes: Vec<Node>,
    _keepers: Vec<Child>,
    _controller: Port,
}

/// The brokers' addresses, once the cluster serves groups.
pub(crate) async fn shared(brokers: u32) -> Vec<String> {
    static CLUSTERS: Mutex<BTreeMap<u32, Shared>> = Mutex::const_new(BTreeMap::new());
    let mut clusters = CLUSTERS.lock().await;
    if let Entry::Vacant(entry) = clusters.entry(brokers) {
        let controller = Port::free();
        let dir = || TempDir::new().expect("a temporary directory can be created").keep();
        let nodes = Vec::from_iter((1..=brokers).map(|id| Node::set_up(id, &dir(), &controller, "")));
        let keepers = nodes.iter().map(Node::spawn_keeper).collect();
        wait_until_ready(&nodes).await;
        entry.insert(Shared { nodes, _keepers: keepers, _controller: controller });
    }
    clusters[&brokers].nodes.iter().map(|node| node.port.to_string()).collect()
}

/// Three brokers, of which the first is also the controller. They are killed when it is dropped.
#[derive(Debug)]
pub struct ReplicatedKafka {
    processes: Vec<Process>,
    nodes: Vec<Node>,
    _controller: Port,
    _dir: TempDir,
}

impl ReplicatedKafka {
    pub async fn start() -> Self {
        let dir = TempDir::new().expect("a temporary directory can be created");
        let controller = Port::free();
        let node = |id: u32| Node::set_up(id, &dir.path().join(id.to_string()), &controller, REPLICATED);
        let nodes = Vec::from_iter((1..=3).map(node));
        let processes = nodes.iter().map(|node| node.spawn(&format!("{FORMAT}\n{SERVE}"))).collect();
        wait_until_ready(&nodes).await;
        Self { processes, nodes, _controller: controller, _dir: dir }
    }

    pub(crate) fn addresses(&self) -> Vec<String> {
        self.nodes.iter().map(|node| node.port.to_string()).collect()
    }

    /// `kill -9`.
    pub fn kill(&mut self, id: u32) {
        self.processes[id as usize - 1].kill();
    }

    /// Starts a broker that was killed, and waits until it has joined the others.
    pub async fn restart(&mut self, id: u32) {
        self.processes[id as usize - 1] = self.nodes[id as usize - 1].spawn(SERVE);
        wait_until_ready(&self.nodes).await;
    }
}

impl Node {
    /// Node 1 is also the controller. `overrides` are lines of properties.
    fn set_up(id: u32, dir: &Path, controller: &Port, overrides: &str) -> Self {
        let port = Port::free();
        let role = match id {
            1 => format!(
                "process.roles=broker,controller\nlisteners=PLAINTEXT://{port},CONTROLLER://{controller}"
            ),
            _ => format!("process.roles=broker\nlisteners=PLAINTEXT://{port}"),
        };
        let properties = format!(
            "{PROPERTIES}{overrides}{role}\nnode.id={id}\ncontroller.quorum.voters=1@{controller}\nlog.dirs={}/data\n",
            dir.display()
        );
        let written =
            fs::create_dir_all(dir).and_then(|()| fs::write(dir.join("server.properties"), properties));
        written.expect("the settings can be written");
        Self { port, dir: dir.to_owned() }
    }

    fn shell(&self, script: &str) -> Command {
        let libs = in_repository("target/kafka/libs");
        assert!(libs.is_dir(), "Apache Kafka is not installed; run `make target/kafka/libs`");
        let mut command = Command::new("sh");
        command.args(["-c", script, "kafka"]).arg(&self.dir).arg(CLUSTER_ID).env("CLASSPATH", libs.join("*"));
        command.envs([("JVM", JVM), ("FORMAT", FORMAT), ("SERVE", SERVE)]);
        command
    }

    fn log(&self) -> PathBuf {
        self.dir.join("server.log")
    }

    fn spawn(&self, script: &str) -> Process {
        Process::spawn(&mut self.shell(script), &self.log())
    }

    fn spawn_keeper(&self) -> Child {
        let output = File::create(self.log()).expect("the output file can be created");
        let mut keeper = self.shell(KEEPER);
        keeper.stdin(Stdio::piped()).stdout(output.try_clone().expect("the output file can be shared"));
        keeper.stderr(output).spawn().expect("a shell can be started")
    }

    async fn connect(&self) -> Wire {
        let address = self.port.to_string();
        let listens = async || {
            let connected = TcpStream::connect(&address).await;
            connected.map(drop).map_err(|_| fs::read_to_string(self.log()))
        };
        let _ = eventually("Kafka to listen", listens, Result::is_ok).await;
        Wire::connect(&address).await
    }
}

async fn wait_until_ready(nodes: &[Node]) {
    let mut wires = Vec::new();
    for node in nodes {
        let mut wire = node.connect().await;
        let brokers = async || wire.call(12, &MetadataRequest::default()).await.brokers.len();
        eventually("Kafka's brokers", brokers, |count| *count == nodes.len()).await;
        wires.push(wire);
    }
    // The first search for a coordinator creates the offsets topic, which each broker then loads.
    for wire in &mut wires {
        let find = FindCoordinatorRequest::default().with_key("ready".into());
        let errors = async || {
            [
                wire.call(2, &find).await.error_code,
                wire.call(2, &ListGroupsRequest::default()).await.error_code,
            ]
        };
        eventually("Kafka's coordinator", errors, |errors| *errors == [0, 0]).await;
    }
}
