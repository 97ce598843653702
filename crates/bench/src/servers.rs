//! Starts either system, as one node or as three brokers, on loopback.

use std::fs;
use std::path::Path;
use std::process::Command;

use anabranch_testkit::{Authority, Issued, Port, Process};
use tempfile::TempDir;

use crate::Result;
use crate::subject::System;

const KAFKA_PROPERTIES: &str = include_str!("../kafka/server.properties");
/// What `kafka-server-start.sh` gives the JVM.
const KAFKA_JVM_FLAGS: &str = "-Xms1G -Xmx1G -server -XX:+UseG1GC -XX:MaxGCPauseMillis=20 \
    -XX:InitiatingHeapOccupancyPercent=35 -XX:+ExplicitGCInvokesConcurrent -XX:MaxInlineLevel=15";
const KAFKA_CLUSTER_ID: &str = "YW5hYnJhbmNoLWJlbmNoIQ";
const KAFKA_CONTROLLER_ID: usize = 100;
/// Kafka's members learn of a rebalance by their heartbeats, so those come ten times as often as by default, and it
/// computes each assignment at once. `Group.java` does the same for the classic protocol.
const KAFKA_GROUP_PROPERTIES: &str = "group.consumer.heartbeat.interval.ms=500\n\
    group.consumer.min.heartbeat.interval.ms=500\ngroup.consumer.assignment.interval.ms=0\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    /// Every partition has a replica on each.
    pub(crate) brokers: usize,
    /// Clients connect over TLS 1.3, with AES-128-GCM.
    pub(crate) tls: bool,
}

impl Shape {
    pub(crate) const ONE: Self = Self { brokers: 1, tls: false };
    pub(crate) const THREE: Self = Self { brokers: 3, tls: false };
    pub(crate) const TLS: Self = Self { brokers: 1, tls: true };
}

/// A cluster with no data. Broker ids start at 1, and the brokers come first among its processes.
pub(crate) struct Servers {
    pub(crate) shape: Shape,
    pub(crate) processes: Vec<Process>,
    commands: Vec<Command>,
    /// The brokers' client addresses, with commas between. With TLS, `#` and the authority's file follow.
    pub(crate) bootstrap: String,
    tls: Option<(Issued, Authority)>,
    ports: Vec<Port>,
    dir: TempDir,
}

impl Servers {
    /// Does all but start the processes.
    pub(crate) fn prepare(system: System, shape: Shape, kafka_dir: &Path, data_dir: &Path) -> Result<Self> {
        let tls = shape
            .tls
            .then(|| Authority::new("bench"))
            .map(|authority| (authority.issue("broker"), authority));
        let mut servers = Self {
            shape,
            processes: Default::default(),
            commands: Default::default(),
            bootstrap: Default::default(),
            tls,
            ports: Default::default(),
            dir: TempDir::new_in(data_dir)?,
        };
        let clients: Vec<_> = (0..shape.brokers).map(|_| servers.address()).collect();
        servers.bootstrap = clients.join(",");
        servers
            .bootstrap
            .extend(servers.tls.iter().map(|(_, authority)| format!("#{}", authority.certificate)));
        match system {
            System::Anabranch => servers.prepare_anabranch(&clients),
            System::Kafka => servers.prepare_kafka(&clients, kafka_dir)?,
        }
        Ok(servers)
    }

    /// Any processes from an earlier start must have ended.
    pub(crate) fn start(&mut self) {
        let log = |index| self.dir.path().join(format!("server-{index}.log"));
        self.processes = self
            .commands
            .iter_mut()
            .enumerate()
            .map(|(index, command)| Process::spawn(command, &log(index)))
            .collect();
    }

    pub(crate) fn set_variables(&mut self, variables: &[(String, String)]) {
        for command in &mut self.commands {
            command.envs(variables.iter().cloned());
        }
    }

    pub(crate) fn dir(&self) -> &Path {
        self.dir.path()
    }

    fn address(&mut self) -> String {
        let port = Port::free();
        let address = port.to_string();
        self.ports.push(port);
        address
    }

    fn add_anabranch(&mut self, arguments: &str) {
        let mut command = Command::new(program("anabranch"));
        command.args(arguments.split(' ')).current_dir(self.dir.path());
        self.commands.push(command);
    }

    fn prepare_anabranch(&mut self, clients: &[String]) {
        let other = self.address();
        if let [only] = clients {
            let tls = self
                .tls
                .iter()
                .map(|(own, _)| format!(" --tls-cert {} --tls-key {}", own.certificate, own.key));
            return self.add_anabranch(&format!(
                "dev --listen {only} --http-listen {other}{}",
                String::from_iter(tls)
            ));
        }
        for (client, id) in clients.iter().zip(1..) {
            let joins = format!("--internal-listen {} --metadata {other}", self.address());
            self.add_anabranch(&format!("broker --id {id} --data-dir broker-{id} --listen {client} {joins}"));
        }
        let coordinator = self.address();
        let brokers = clients.len();
        self.add_anabranch(&format!("coordinator --internal-listen {coordinator} --metadata {other}"));
        self.add_anabranch(&format!(
            "metadata --id 1 --data-dir metadata --internal-listen {other} --peers 1={other} --min-brokers {brokers}"
        ));
    }

    /// Properties that turn the client listener to TLS, with the version and cipher that Anabranch's SDKs choose.
    fn kafka_tls(&self) -> Result<String> {
        let Some((own, authority)) = &self.tls else { return Ok(String::new()) };
        let store = self.dir.path().join("broker.pem");
        fs::write(&store, [fs::read(&own.key)?, fs::read(&own.certificate)?].concat())?;
        Ok(format!(
            "listener.security.protocol.map=PLAINTEXT:SSL,CONTROLLER:PLAINTEXT\ninter.broker.listener.name=PLAINTEXT\n\
             ssl.keystore.type=PEM\nssl.keystore.location={}\nssl.truststore.type=PEM\nssl.truststore.location={}\n\
             ssl.enabled.protocols=TLSv1.3\nssl.cipher.suites=TLS_AES_128_GCM_SHA256\n",
            store.display(),
            authority.certificate
        ))
    }

    /// Several brokers get a controller of their own, so that killing one of them does not take it too.
    fn prepare_kafka(&mut self, clients: &[String], kafka_dir: &Path) -> Result<()> {
        let controller = self.address();
        let (nodes, controller_id) = if let [only] = clients {
            (vec![(1, "broker,controller", format!("PLAINTEXT://{only},CONTROLLER://{controller}"))], 1)
        } else {
            let brokers =
                clients.iter().zip(1..).map(|(client, id)| (id, "broker", format!("PLAINTEXT://{client}")));
            let alone = (KAFKA_CONTROLLER_ID, "controller", format!("CONTROLLER://{controller}"));
            (brokers.chain([alone]).collect(), KAFKA_CONTROLLER_ID)
        };
        let replicas = clients.len();
        let in_sync = clients.len().min(2);
        for (id, roles, listeners) in nodes {
            let file = self.dir.path().join(format!("{id}.properties"));
            let data = self.dir.path().join(id.to_string());
            let own = format!(
                "node.id={id}\nprocess.roles={roles}\nlisteners={listeners}\nlog.dirs={}\n\
                 controller.quorum.voters={controller_id}@{controller}\ndefault.replication.factor={replicas}\n\
                 offsets.topic.replication.factor={replicas}\nmin.insync.replicas={in_sync}\n",
                data.display()
            );
            fs::write(
                &file,
                format!("{KAFKA_PROPERTIES}{KAFKA_GROUP_PROPERTIES}{own}{}", self.kafka_tls()?),
            )?;
            let mut format = java(kafka_dir, "-XX:TieredStopAtLevel=1");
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
            let mut command = java(kafka_dir, KAFKA_JVM_FLAGS);
            command.arg("kafka.Kafka").arg(&file);
            self.commands.push(command);
        }
        Ok(())
    }
}

pub(crate) fn java(kafka_dir: &Path, flags: &str) -> Command {
    let mut command = Command::new("java");
    let dir = kafka_dir.display();
    command.args(flags.split_whitespace()).args(["-cp", &format!("{dir}/classes:{dir}/libs/*")]);
    command
}

/// A program that `make bench` has built beside this one.
pub(crate) fn program(name: &str) -> std::path::PathBuf {
    let path = std::env::current_exe().expect("the running program has a path").with_file_name(name);
    assert!(path.is_file(), "{} is not built; run the benchmark with `make bench`", path.display());
    path
}
