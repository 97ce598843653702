//! The Kafka client libraries: how each one's driver starts, and what it needs to be told.

use std::process::Command;

use anabranch_testkit::in_repository;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Library {
    KafkaPythonOld,
    KafkaPython,
    KafkaJs,
    Confluent,
    Kcat,
    Java3,
    Java4,
    Spring,
    FranzGo,
    Sarama,
}

/// How a group's members share its partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rebalance {
    Eager,
    Cooperative,
    /// KIP-848.
    OnServer,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Client {
    pub(crate) library: Library,
    pub(crate) rebalance: Rebalance,
}

macro_rules! clients {
    ($($name:ident: $library:ident $rebalance:ident,)+) => {
        impl Client {$(
            pub(crate) fn $name() -> Self {
                Self { library: Library::$library, rebalance: Rebalance::$rebalance }
            }
        )+}
    };
}

clients! {
    kafka_python_old: KafkaPythonOld Eager,
    kafka_python: KafkaPython Eager,
    kafka_python_cooperative: KafkaPython Cooperative,
    kafkajs: KafkaJs Eager,
    confluent: Confluent Eager,
    confluent_cooperative: Confluent Cooperative,
    confluent_kip848: Confluent OnServer,
    kcat: Kcat Eager,
    kcat_cooperative: Kcat Cooperative,
    java3: Java3 Eager,
    java3_cooperative: Java3 Cooperative,
    java4: Java4 Eager,
    java4_cooperative: Java4 Cooperative,
    java4_kip848: Java4 OnServer,
    spring: Spring Eager,
    spring_kip848: Spring OnServer,
    franz_go: FranzGo Eager,
    franz_go_cooperative: FranzGo Cooperative,
    franz_go_kip848: FranzGo OnServer,
    sarama: Sarama Eager,
    sarama_cooperative: Sarama Cooperative,
}

impl Library {
    pub(crate) fn command(self) -> Command {
        let installed = |path: &str| in_repository("target/clients").join(path);
        let script = |interpreter: &str, script: &str| {
            let mut command = Command::new(installed(interpreter));
            command.arg("-B").arg(in_repository("crates/e2e/clients/python").join(script));
            command
        };
        let class = |folder: &str, class: &str| {
            let mut command = java(&format!("{0}/classes:{0}/libs/*", installed(folder).display()));
            command.args(["-Dorg.slf4j.simpleLogger.log.org.apache.kafka.common.config=warn", class]);
            command
        };
        match self {
            Self::KafkaPythonOld => script("python-old/bin/python", "kafka_python_driver.py"),
            Self::KafkaPython => script("python/bin/python", "kafka_python_driver.py"),
            Self::Confluent => script("python/bin/python", "confluent_driver.py"),
            Self::Kcat => {
                let mut command = script("python/bin/python", "kcat_driver.py");
                command.arg(installed("kcat/usr/bin/kcat")).env("LD_LIBRARY_PATH", installed("kcat/lib"));
                command
            }
            Self::KafkaJs => {
                let mut command = Command::new("node");
                command.arg(installed("js/driver.js"));
                command
            }
            Self::Java3 => class("java-3", "JavaDriver"),
            Self::Java4 => class("java-4", "ShareDriver"),
            Self::Spring => class("spring", "SpringDriver"),
            Self::FranzGo => Command::new(installed("go/franz")),
            Self::Sarama => Command::new(installed("go/sarama")),
        }
    }

    pub(crate) fn is_librdkafka(self) -> bool {
        matches!(self, Self::Confluent | Self::Kcat)
    }

    /// The property that has a client fetch metadata this often.
    pub(crate) fn refresh_every(self, ms: u32) -> String {
        let name =
            if self.is_librdkafka() { "topic.metadata.refresh.interval.ms" } else { "metadata.max.age.ms" };
        format!("{name}={ms}")
    }
}

impl Client {
    /// What a member of a group is given unless its test says otherwise: the way to rebalance, and short timers.
    pub(crate) fn member_properties(self) -> Vec<&'static str> {
        let is_java = matches!(self.library, Library::Java3 | Library::Java4 | Library::Spring);
        let mut properties = vec![match (self.rebalance, is_java) {
            (Rebalance::OnServer, _) => "group.protocol=consumer",
            (Rebalance::Eager, false) => "partition.assignment.strategy=range",
            (Rebalance::Cooperative, false) => "partition.assignment.strategy=cooperative-sticky",
            (Rebalance::Eager, true) => {
                "partition.assignment.strategy=org.apache.kafka.clients.consumer.RangeAssignor"
            }
            (Rebalance::Cooperative, true) => {
                "partition.assignment.strategy=org.apache.kafka.clients.consumer.CooperativeStickyAssignor"
            }
        }];
        if self.rebalance != Rebalance::OnServer {
            properties.extend(["session.timeout.ms=20000", "heartbeat.interval.ms=300"]);
        }
        // These two wait five seconds, and notice a rebalance or a close only between fetches.
        if matches!(self.library, Library::KafkaJs | Library::FranzGo) {
            properties.push("fetch.max.wait.ms=300");
        }
        properties.push("auto.commit.interval.ms=200");
        properties
    }

    /// The shortest session that Kafka allows, for a member that is to be killed. In KIP-848 the server decides.
    pub(crate) fn short_session(self) -> &'static [&'static str] {
        if self.rebalance == Rebalance::OnServer { &[] } else { &["session.timeout.ms=6000"] }
    }
}

/// A JVM that is set to start quickly, and not to run quickly.
pub(crate) fn java(class_path: &str) -> Command {
    let mut command = Command::new("java");
    command.args([
        "-Xmx256M",
        "-Xshare:auto",
        "-XX:TieredStopAtLevel=1",
        "-XX:+UseSerialGC",
        "-XX:-UsePerfData",
    ]);
    command.args(["-cp", class_path]);
    command
}
