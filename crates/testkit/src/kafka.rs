//! Apache Kafka in KRaft mode on loopback. A JVM is slow to start, so the tests of a process share one cluster of
//! each size, which ends with the process.

use std::collections::btree_map::{BTreeMap, Entry};
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use kafka_protocol::messages::{FindCoordinatorRequest, ListGroupsRequest, MetadataRequest};
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::sync::Mutex;

use crate::{Port, Wire, eventually, in_repository};

const PROPERTIES: &str = include_str!("kafka.properties");
const CLUSTER_ID: &str = "YW5hYnJhbmNoLXRlc3RzIQ";

/// Runs a node until its own input closes. That happens however the test process ends, whereas a static is never
/// dropped. Its arguments are the node's directory and the cluster's id.
const KEEPER: &str = r#"
trap '' INT HUP TERM
flags='-Xmx1G -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData'
java $flags kafka.tools.StorageTool format --cluster-id "$2" --config "$1/server.properties"
java $flags kafka.Kafka "$1/server.properties" &
read -r _
kill -9 $!
wait
rm -rf "$1"
"#;

struct Node {
    port: Port,
    log: PathBuf,
    _keeper: Child,
}

struct Kafka {
    nodes: Vec<Node>,
    _controller: Port,
}

/// The brokers' addresses, once the cluster serves groups.
pub(crate) async fn shared(brokers: u32) -> Vec<String> {
    static CLUSTERS: Mutex<BTreeMap<u32, Kafka>> = Mutex::const_new(BTreeMap::new());
    let mut clusters = CLUSTERS.lock().await;
    if let Entry::Vacant(entry) = clusters.entry(brokers) {
        let controller = Port::free();
        let nodes = (1..=brokers).map(|id| Node::spawn(id, &controller)).collect();
        let kafka = Kafka { nodes, _controller: controller };
        kafka.wait_until_ready().await;
        entry.insert(kafka);
    }
    clusters[&brokers].nodes.iter().map(|node| node.port.to_string()).collect()
}

impl Node {
    /// Node 1 is also the controller.
    fn spawn(id: u32, controller: &Port) -> Self {
        let libs = in_repository("target/kafka/libs");
        assert!(libs.is_dir(), "Apache Kafka is not installed; run `make target/kafka/libs`");
        let dir = TempDir::new().expect("a temporary directory can be created").keep();
        let port = Port::free();
        let role = match id {
            1 => format!(
                "process.roles=broker,controller\nlisteners=PLAINTEXT://{port},CONTROLLER://{controller}"
            ),
            _ => format!("process.roles=broker\nlisteners=PLAINTEXT://{port}"),
        };
        let properties = format!(
            "{PROPERTIES}{role}\nnode.id={id}\ncontroller.quorum.voters=1@{controller}\nlog.dirs={}/data\n",
            dir.display()
        );
        fs::write(dir.join("server.properties"), properties).expect("the settings can be written");
        let log = dir.join("server.log");
        let output = File::create(&log).expect("the output file can be created");
        let keeper = Command::new("sh")
            .args(["-c", KEEPER, "kafka"])
            .arg(&dir)
            .arg(CLUSTER_ID)
            .env("CLASSPATH", libs.join("*"))
            .stdin(Stdio::piped())
            .stdout(output.try_clone().expect("the output file can be shared"))
            .stderr(output)
            .spawn();
        Self { port, log, _keeper: keeper.expect("a shell can be started") }
    }

    async fn connect(&self) -> Wire {
        let address = self.port.to_string();
        let listens = async || {
            let connected = TcpStream::connect(&address).await;
            connected.map(drop).map_err(|_| fs::read_to_string(&self.log))
        };
        let _ = eventually("Kafka to listen", listens, Result::is_ok).await;
        Wire::connect(&address).await
    }
}

impl Kafka {
    async fn wait_until_ready(&self) {
        let mut wires = Vec::new();
        for node in &self.nodes {
            let mut wire = node.connect().await;
            let brokers = async || wire.call(12, &MetadataRequest::default()).await.brokers.len();
            eventually("Kafka's brokers", brokers, |count| *count == self.nodes.len()).await;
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
}
