//! The image's default command.

use crate::compose::{inspect, kafka_client_works};
use crate::tools::*;

#[tokio::test]
async fn the_default_command_serves_the_host_and_other_containers() {
    let node = Container(unique_name());
    let name = &node.0;
    command(&format!("docker network create {name}")).run();
    let ports = "-p 127.0.0.1:9092:9092 -p 127.0.0.1:9080:9080";
    command(&format!("docker run -d --name {name} --network {name} {ports} {}", *IMAGE)).run();
    let health = async || inspect(std::slice::from_ref(name))[0]["State"]["Health"]["Status"].clone();
    until("health", health, |status| status == "healthy").await;

    kafka_client_works("localhost:9092", 1);
    console_shows("127.0.0.1:9080", "/topics/kafka/records", "record-0").await;
    assert_eq!(
        command(&format!("docker exec {name} anabranch topics --list --exclude-internal")).run(),
        "kafka\n"
    );
    // The CLI would get by with only the bootstrap address, but the SDK as the demo uses it does not.
    let consume =
        format!("docker run -d --name {name}-client --network {name} --entrypoint anabranch-demo {}", *IMAGE);
    command(&format!("{consume} consumer --topic kafka --message-processing-time 0 --broker {name}:19092"))
        .run();
    let log = async || command(&format!("docker logs {name}-client")).run();
    until("the record", log, |log| log.contains("handled record-0")).await;
}

/// As Testcontainers starts a container: Docker chooses the host's port, and an HTTP request to that waits for readiness.
#[tokio::test]
async fn the_default_command_serves_kafka_clients_on_a_random_port() {
    let node = Container(unique_name());
    command(&format!("docker run -d --name {} -p 127.0.0.1::9092 {}", node.0, *IMAGE)).run();
    let address = command(&format!("docker port {} 9092", node.0)).run().trim().to_owned();
    console_shows(&address, "/advertise", "200 OK").await;
    kafka_client_works(&address, 1);
}

struct Container(String);

impl Drop for Container {
    fn drop(&mut self) {
        let name = &self.0;
        explain_failure(&format!("name={name}"));
        let _ = command(&format!("docker rm --force {name} {name}-client")).attempt("");
        let _ = command(&format!("docker network rm {name}")).attempt("");
    }
}
