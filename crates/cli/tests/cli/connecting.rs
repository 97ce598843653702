//! Finding a broker, and what is refused before any is asked.

use std::time::{Duration, Instant};

use anabranch_testkit::Port;

use crate::harness::{Cli, command, run};

#[tokio::test]
async fn with_no_broker_every_command_names_the_address_within_seconds() {
    let port = Port::free();
    let address = port.to_string();
    let start = Instant::now();
    let lines = [
        "topics --list",
        "produce --topic t",
        "consume --topic t",
        "groups --list",
        "configs --describe --topic t",
    ];
    for ran in futures_util::future::join_all(lines.map(|line| run(command(&address, line), b"x\n"))).await {
        ran.fails_with(&["no broker answers", &address]);
        assert_eq!((ran.stderr().lines().count(), ran.0.stdout.len()), (1, 0));
    }
    assert!(start.elapsed() < Duration::from_secs(15));
}

#[tokio::test]
async fn dead_and_silent_bootstrap_entries_do_no_harm() {
    let cli = Cli::start().await;
    let dead = Port::free();
    let silent = Port::free();
    let _listener = silent.listen();
    let flags = format!("--topic t --bootstrap-server {dead},{silent},{}", cli.cluster.bootstrap());
    cli.produce("x\n", &flags).await;
    assert_eq!(cli.read_all(&flags).await.stdout(), "x\n");
}

#[tokio::test]
async fn an_unreachable_advertised_address_is_named_and_worked_around() {
    let port = Port::free();
    let nowhere = port.to_string();
    let cli = Cli::start_with(|builder| builder.broker_flags(&["--advertise", &nowhere])).await;
    let produced = cli.pipe("x\n", "produce --topic t").await;
    let read = cli.read_all("--topic t").await;
    assert_eq!((produced.stdout().as_str(), read.stdout().as_str()), ("", "x\n"));
    assert!(
        produced.stderr().contains(&nowhere) && read.stderr().contains(&nowhere),
        "{produced:?} {read:?}"
    );
}

#[tokio::test]
async fn what_is_not_supported_is_refused_by_name() {
    let port = Port::free();
    for (line, part) in [
        ("topics --zookeeper db:2181 --list", "run: anabranch topics --bootstrap-server BROKER:9092 --list"),
        ("consume news --from-beginning", "run: anabranch consume --topic news --from-beginning"),
        ("topics --describe --topic-id x", "'--topic-id'"),
        ("topics --list --partitions 2", "'--partitions <N>'"),
        ("topics --list --command-property sasl.mechanism=GSSAPI", "expected PLAIN, SCRAM-SHA-256"),
        ("produce --topic t --property parse.keys=true", "'parse.keys'"),
        ("produce --topic t --producer-property transactional.id=a", "'transactional.id'"),
        ("consume --topic t --property print.key=yes", "'yes' for print.key"),
        (
            "topics --list --tls --command-property ssl.cipher.suites=TLS_AES_256_GCM_SHA384",
            "'ssl.cipher.suites'",
        ),
        (
            "topics --list --tls --command-property ssl.enabled.protocols=TLSv1.1",
            "must allow TLSv1.2 or TLSv1.3",
        ),
        ("topics --list --command-property SECURITY.PROTOCOL=SSL", "a security setting"),
        (
            "topics --list --command-property security.protocol=SASL_PLAINTEXT --command-property sasl.login.class=a.B",
            "'sasl.login.class'",
        ),
        ("consume --topic t --output json --property print.key=true", "'print.key'"),
        ("consume --topic t --consumer.config /nonexistent/file", "cannot read /nonexistent/file"),
        ("consume --topic t --offset 3", "--partition"),
        ("consume --topic t --group g --partition 0", "cannot be used with"),
        ("groups --describe --group g --execute", "cannot be used with"),
        ("groups --reset-offsets --group g --to-earliest", "--topic or --all-topics"),
        ("configs --describe --entity-type ips", "'ips'"),
    ] {
        run(command(&port.to_string(), line), b"").await.fails_with(&[part]);
    }
}

#[tokio::test]
async fn one_properties_file_serves_every_command() {
    let cli = Cli::start().await;
    let settings = "client.dns.lookup=use_all_dns_ips\nacks=all\nretries=5\nauto.offset.reset=earliest\n\
        fetch.min.bytes=1\nschema.registry.url=http://localhost\nsasl.kerberos.service.name=kafka\n\
        ssl.truststore.location=/only/for/tls\n";
    cli.save("client.properties", settings);
    for (line, output) in
        [("produce --topic t", ""), ("consume --topic t --max-messages 1", "x\n"), ("groups --list", "")]
    {
        let ran = cli.pipe("x\n", &format!("{line} --command-config client.properties")).await;
        assert_eq!(ran.stdout(), output);
        assert!(!ran.stderr().contains("no effect"), "{ran:?}");
    }
    let ran = cli.run("topics --list --command-property acks=all").await;
    assert!(ran.stdout().ends_with("t\n") && ran.stderr().contains("'acks' has no effect"), "{ran:?}");
}

#[tokio::test]
async fn completions_cover_the_flags() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(
            run(command("", &format!("completions {shell}")), b"").await.stdout().contains("from-beginning")
        );
    }
}
