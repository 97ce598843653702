//! A cluster whose services are separate processes, each of which can be killed and started again.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anabranch_client::Client;
use tempfile::TempDir;

use crate::{Network, Party, Port, Process};

/// One process of a cluster. Ids start at 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Node {
    Metadata(u32),
    Broker(u32),
    Coordinator(u32),
}

impl Node {
    fn role_and_id(self) -> (&'static str, u32) {
        match self {
            Self::Metadata(id) => ("metadata", id),
            Self::Broker(id) => ("broker", id),
            Self::Coordinator(id) => ("coordinator", id),
        }
    }

    fn name(self) -> String {
        let (role, id) = self.role_and_id();
        format!("{role}-{id}")
    }
}

#[derive(Debug)]
#[must_use]
pub struct ClusterBuilder {
    binary: PathBuf,
    metadata_nodes: u32,
    brokers: u32,
    /// The last of the brokers.
    spare_brokers: u32,
    racks: Vec<String>,
    coordinators: u32,
    broker_flags: Vec<String>,
    coordinator_flags: Vec<String>,
    service_flags: Vec<String>,
    variables: Vec<(String, String)>,
    sites: u32,
    keeps_evidence: bool,
    serves_http: bool,
}

impl ClusterBuilder {
    pub fn metadata_nodes(self, metadata_nodes: u32) -> Self {
        Self { metadata_nodes, ..self }
    }

    pub fn brokers(self, brokers: u32) -> Self {
        Self { brokers, ..self }
    }

    /// The cluster forms without this many of its last brokers, which the test starts itself.
    pub fn spare_brokers(self, spare_brokers: u32) -> Self {
        Self { spare_brokers, ..self }
    }

    /// The rack of each broker, from broker 1.
    pub fn racks(self, racks: &[&str]) -> Self {
        Self { racks: racks.iter().map(|rack| (*rack).to_owned()).collect(), ..self }
    }

    pub fn coordinators(self, coordinators: u32) -> Self {
        Self { coordinators, ..self }
    }

    /// Further flags for every broker.
    pub fn broker_flags(self, flags: &[&str]) -> Self {
        Self { broker_flags: flags.iter().map(|flag| (*flag).to_owned()).collect(), ..self }
    }

    /// Further flags for every coordinator.
    pub fn coordinator_flags(self, flags: &[&str]) -> Self {
        Self { coordinator_flags: flags.iter().map(|flag| (*flag).to_owned()).collect(), ..self }
    }

    /// Further flags for every process.
    pub fn service_flags(mut self, flags: &[&str]) -> Self {
        self.service_flags.extend(flags.iter().map(|flag| (*flag).to_owned()));
        self
    }

    /// Environment variables for every process.
    pub fn variables(self, variables: Vec<(String, String)>) -> Self {
        Self { variables, ..self }
    }

    /// Sends all traffic through a [`Network`] that can be cut, with clients at this many sites.
    pub fn proxied(self, sites: u32) -> Self {
        Self { sites, ..self }
    }

    /// If the test fails, leaves the data and all that the nodes printed, restarts included, and says where.
    pub fn keep_evidence(self) -> Self {
        Self { keeps_evidence: true, ..self }
    }

    /// Gives every node an HTTP listener, for [`Cluster::metrics`].
    pub fn serving_http(self) -> Self {
        Self { serves_http: true, ..self }
    }

    /// Returns once every process is ready.
    pub async fn start(self) -> Cluster {
        let mut cluster = self.prepare();
        cluster.start_all().await;
        cluster
    }

    /// Chooses ports and directories, and starts nothing.
    pub fn prepare(self) -> Cluster {
        let nodes = (1..=self.metadata_nodes).map(Node::Metadata);
        let nodes = nodes
            .chain((1..=self.brokers).map(Node::Broker))
            .chain((1..=self.coordinators).map(Node::Coordinator));
        let mut cluster = Cluster {
            processes: BTreeMap::new(),
            binaries: BTreeMap::new(),
            metadata_lists: BTreeMap::new(),
            http_ports: nodes.clone().filter(|_| self.serves_http).map(|node| (node, Port::free())).collect(),
            internal_ports: nodes.map(|node| (node, Port::free())).collect(),
            client_ports: (0..self.brokers).map(|_| Port::free()).collect(),
            dir: TempDir::new().expect("a temporary directory can be created"),
            proxies: None,
            settings: self,
        };
        cluster.proxies = (cluster.settings.sites > 0).then(|| Proxies::in_front_of(&cluster));
        cluster
    }
}

#[derive(Debug)]
struct Proxies {
    network: Network,
    internal: BTreeMap<Node, Port>,
    /// By broker and site: the broker's listener, and the proxy that it advertises.
    client: BTreeMap<(u32, u32), (Port, Port)>,
}

impl Proxies {
    fn in_front_of(cluster: &Cluster) -> Self {
        let network = Network::new();
        let internal =
            cluster.internal_ports.iter().map(|(node, port)| (*node, network.proxy(None, *node, port)));
        let internal = internal.collect();
        let mut client = BTreeMap::new();
        for broker in 1..=cluster.settings.brokers {
            for site in 1..=cluster.settings.sites {
                let listener = Port::free();
                let proxy = network.proxy(Some(Party::Clients(site)), Node::Broker(broker), &listener);
                client.insert((broker, site), (listener, proxy));
            }
        }
        Self { network, internal, client }
    }
}

/// Its processes are killed, and its data deleted, when it is dropped.
#[derive(Debug)]
pub struct Cluster {
    processes: BTreeMap<Node, Process>,
    /// Of the nodes that do not run the builder's.
    binaries: BTreeMap<Node, PathBuf>,
    /// Of the nodes that are not told of every metadata node.
    metadata_lists: BTreeMap<Node, Vec<u32>>,
    internal_ports: BTreeMap<Node, Port>,
    http_ports: BTreeMap<Node, Port>,
    client_ports: Vec<Port>,
    proxies: Option<Proxies>,
    settings: ClusterBuilder,
    dir: TempDir,
}

impl Cluster {
    /// One process of each service, unless told otherwise.
    pub fn builder(binary: impl Into<PathBuf>) -> ClusterBuilder {
        ClusterBuilder {
            binary: binary.into(),
            metadata_nodes: 1,
            brokers: 1,
            spare_brokers: 0,
            racks: Vec::new(),
            coordinators: 1,
            broker_flags: Vec::new(),
            coordinator_flags: Vec::new(),
            service_flags: Vec::new(),
            variables: Vec::new(),
            sites: 0,
            keeps_evidence: false,
            serves_http: false,
        }
    }

    pub fn nodes(&self) -> Vec<Node> {
        self.internal_ports.keys().copied().collect()
    }

    /// Every broker's client address, with commas between. No cut affects these.
    pub fn bootstrap(&self) -> String {
        self.client_ports.iter().map(Port::to_string).collect::<Vec<_>>().join(",")
    }

    /// As [`bootstrap`](Self::bootstrap), for the clients at one site of a proxied cluster.
    pub fn site_bootstrap(&self, site: u32) -> String {
        let address = |broker| self.proxies().client[&(broker, site)].1.to_string();
        (1..=self.settings.brokers).map(address).collect::<Vec<_>>().join(",")
    }

    pub fn network(&self) -> &Network {
        &self.proxies().network
    }

    fn proxies(&self) -> &Proxies {
        self.proxies.as_ref().expect("the cluster is proxied")
    }

    pub fn broker_address(&self, id: u32) -> String {
        self.client_ports[id as usize - 1].to_string()
    }

    pub fn internal_address(&self, node: Node) -> String {
        self.internal_ports[&node].to_string()
    }

    /// Where the other nodes reach a node.
    fn advertised_address(&self, node: Node) -> String {
        self.proxies.as_ref().map_or(&self.internal_ports, |proxies| &proxies.internal)[&node].to_string()
    }

    /// A directory that a test may put its own files in.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn data_dir(&self, node: Node) -> PathBuf {
        self.dir.path().join(node.name())
    }

    pub async fn client(&self) -> Client {
        let builder = Client::builder(self.bootstrap()).connect_timeout(crate::DEADLINE);
        builder.connect().await.expect("the cluster answers")
    }

    pub fn http_address(&self, node: Node) -> String {
        self.http_ports[&node].to_string()
    }

    /// A node's answer to `GET /metrics`.
    pub async fn metrics(&self, node: Node) -> String {
        crate::http_get(&self.http_ports[&node].to_string(), "/metrics").await
    }

    pub fn process(&mut self, node: Node) -> &mut Process {
        self.processes.get_mut(&node).expect("the node has been started")
    }

    /// Has the node run another release from its next start.
    pub fn set_binary(&mut self, node: Node, binary: &Path) {
        self.binaries.insert(node, binary.to_owned());
    }

    /// Gives a node these metadata nodes in its `--peers` or `--metadata`, from its next start.
    pub fn set_metadata_nodes(&mut self, node: Node, ids: impl IntoIterator<Item = u32>) {
        self.metadata_lists.insert(node, ids.into_iter().collect());
    }

    /// The command line that starts a node.
    pub fn command(&self, node: Node) -> Command {
        let (role, id) = node.role_and_id();
        let listed = self.metadata_lists.get(&node);
        let metadata = (1..=self.settings.metadata_nodes)
            .filter(|id| listed.is_none_or(|listed| listed.contains(id)))
            .map(|id| (id, self.advertised_address(Node::Metadata(id))));
        let mut command = Command::new(self.binaries.get(&node).unwrap_or(&self.settings.binary));
        command.args([role, "--id", &id.to_string(), "--internal-listen", &self.internal_address(node)]);
        command.args(&self.settings.service_flags).envs(self.settings.variables.clone());
        if let Some(port) = self.http_ports.get(&node) {
            command.args(["--http-listen", &port.to_string()]);
        }
        if self.proxies.is_some() {
            command.args(["--internal-advertise", &self.advertised_address(node)]);
        }
        if let Node::Metadata(_) = node {
            let peers: Vec<_> = metadata.map(|(id, address)| format!("{id}={address}")).collect();
            command.args(["--peers", &peers.join(","), "--min-brokers", &self.first_brokers().to_string()]);
        } else {
            command.args(["--metadata", &metadata.map(|(_, address)| address).collect::<Vec<_>>().join(",")]);
        }
        if let Node::Broker(_) = node {
            command.args(["--listen", &self.broker_address(id)]).args(&self.settings.broker_flags);
            if let Some(rack) = self.settings.racks.get(id as usize - 1) {
                command.args(["--rack", rack]);
            }
            for site in 1..=self.settings.sites {
                let (listener, proxy) = &self.proxies().client[&(id, site)];
                command.args(["--listen", &format!("site{site}={listener}")]);
                command.args(["--advertise", &format!("site{site}={proxy}")]);
            }
        }
        if let Node::Coordinator(_) = node {
            command.args(&self.settings.coordinator_flags);
        } else {
            command.arg("--data-dir").arg(self.data_dir(node));
        }
        command
    }

    /// Starts a node on its old addresses and data, without waiting for it. One that runs is killed first.
    pub fn spawn(&mut self, node: Node) {
        self.spawn_with(node, &mut self.command(node));
    }

    /// As [`spawn`](Self::spawn), with a [`command`](Self::command) that the test has added to.
    pub fn spawn_with(&mut self, node: Node, command: &mut Command) {
        self.processes.remove(&node);
        let output = self.dir.path().join(format!("{}.log", node.name()));
        if self.settings.keeps_evidence
            && let Ok(printed) = fs::read(&output)
        {
            let earlier =
                File::options().create(true).append(true).open(output.with_extension("earlier.log"));
            earlier.and_then(|mut file| file.write_all(&printed)).expect("the output can be kept");
        }
        let process = Process::spawn(command, &output);
        if let Some(proxies) = &self.proxies {
            proxies.network.note_process(node, process.id());
        }
        self.processes.insert(node, process);
    }

    /// As [`spawn`](Self::spawn), and waits until it is ready.
    pub async fn restart(&mut self, node: Node) {
        self.spawn(node);
        self.process(node).wait_for_line(" is ready").await;
    }

    fn first_brokers(&self) -> u32 {
        self.settings.brokers - self.settings.spare_brokers
    }

    /// Starts every node but the spare brokers at once, in no helpful order, and waits until all are ready.
    pub async fn start_all(&mut self) {
        let mut nodes = self.nodes();
        nodes.retain(|node| !matches!(node, Node::Broker(id) if *id > self.first_brokers()));
        nodes.into_iter().rev().for_each(|node| self.spawn(node));
        for process in self.processes.values_mut() {
            process.wait_for_line(" is ready").await;
        }
    }

    /// `kill -9`.
    pub fn kill(&mut self, node: Node) {
        self.process(node).kill();
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if self.settings.keeps_evidence && std::thread::panicking() {
            self.dir.disable_cleanup(true);
            eprintln!("the nodes' data and output are left in {}", self.dir.path().display());
        }
    }
}
