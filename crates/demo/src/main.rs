//! A slow consumer scales out: a producer sends a counter, and a group of consumers takes its time over each record.
//! `docs/start/compose.md` walks through it.

mod consumer;
mod producer;

use std::process::ExitCode;
use std::time::Duration;

use anabranch_client::{Client, ErrorCode, NewTopic, Result};
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};

const PARTITIONS: i32 = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// Anabranch's demonstration.
#[derive(Debug, Parser)]
#[command(version)]
struct Demo {
    /// Brokers to make first contact with
    #[arg(long, global = true, env = "BROKER", value_name = "BROKER", default_value = "localhost:9092")]
    broker: String,

    /// The topic, which is created unless it exists
    #[arg(long, global = true, env = "TOPIC", value_name = "TOPIC", default_value = "numbers")]
    topic: String,

    #[command(subcommand)]
    role: Role,
}

#[derive(Debug, clap::Subcommand)]
enum Role {
    /// Send a counter
    Producer(producer::Settings),
    /// Read it as a member of a group
    Consumer(consumer::Settings),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Demo::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(Demo { broker, topic, role }: Demo) -> Result<()> {
    let mut stop = std::pin::pin!(stop_signal());
    let client = tokio::select! {
        client = prepare(&broker, &topic) => client?,
        () = &mut stop => return Ok(()),
    };
    match role {
        Role::Producer(settings) => producer::run(&client, &topic, settings, stop).await,
        Role::Consumer(settings) => consumer::run(&client, &topic, settings, stop).await,
    }
}

/// Waits for the cluster, which may start after us, and creates the topic.
async fn prepare(broker: &str, topic: &str) -> Result<Client> {
    let attempt = async || {
        let client = Client::builder(broker).client_id(host_name()).connect().await?;
        match client.create_topic(NewTopic::new(topic).partitions(PARTITIONS)).await {
            Err(error) if error.code() != ErrorCode::TopicExists => Err(error),
            _ => Ok(client),
        }
    };
    loop {
        match attempt().await {
            Err(error) if error.is_retriable() => log(format_args!("waiting for the cluster: {error}")),
            outcome => return outcome,
        }
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

/// Resolves at Ctrl-C, or at the SIGTERM with which Docker and Kubernetes stop a container.
async fn stop_signal() {
    let mut terminate = signal(SignalKind::terminate()).expect("SIGTERM can be caught");
    tokio::select! {
        _ = terminate.recv() => {}
        _ = tokio::signal::ctrl_c() => {}
    }
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

fn log(line: impl std::fmt::Display) {
    println!("[{}] {line}", host_name());
}
