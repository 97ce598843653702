//! The real Compose files.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use anabranch_client::{Client, GroupDescription, GroupState};
use anabranch_testkit::{Port, Process};
use serde_json::Value;
use tempfile::TempDir;

use crate::demo::Log;
use crate::tools::*;

const SPELLINGS: [&str; 2] = ["docker compose", "docker-compose"];
/// The default commit interval of 1 second, at one record in 200 ms.
const UNCOMMITTED_RECORDS: i64 = 5;

/// A Compose project, which is removed with its volumes when it is dropped.
struct Project {
    file: &'static str,
    name: String,
    variables: BTreeMap<&'static str, String>,
    /// Successive calls take turns at the two spellings.
    calls: usize,
    /// By container. Compose deletes a container's log with it, so each is followed as it is written.
    logs: BTreeMap<String, Process>,
    dir: TempDir,
}

impl Project {
    fn new(file: &'static str, image: &str) -> Self {
        let name = unique_name();
        let variables = [("ANABRANCH_NETWORK", name.clone()), ("ANABRANCH_IMAGE", image.to_owned())].into();
        Self { file, name, variables, calls: 0, logs: BTreeMap::new(), dir: TempDir::new().unwrap() }
    }

    fn set(&mut self, variables: &[(&'static str, &str)]) {
        self.variables.extend(variables.iter().map(|(name, value)| (*name, (*value).to_owned())));
    }

    fn compose(&mut self, arguments: &str) -> Command {
        self.calls += 1;
        let mut compose =
            command(&format!("{} {} -p {} {arguments}", SPELLINGS[self.calls % 2], self.file, self.name));
        compose.envs(&self.variables);
        compose
    }

    fn filter(&self) -> String {
        format!("label=com.docker.compose.project={}", self.name)
    }

    /// The ids of a service's running containers.
    fn containers(&self, service: &str) -> Vec<String> {
        let line = format!("docker ps -q -f {} -f label=com.docker.compose.service={service}", self.filter());
        command(&line).run().lines().map(str::to_owned).collect()
    }

    fn scale(&mut self, service: &str, count: usize) {
        self.compose(&format!("up --detach --scale {service}={count}")).run();
        assert_eq!(self.containers(service).len(), count);
        for id in [self.containers(service), self.containers("producer")].concat() {
            if self.logs.get_mut(&id).is_none_or(Process::has_ended) {
                let mut follow = command(&format!("docker logs --follow --timestamps {id}"));
                self.logs.insert(id.clone(), Process::spawn(&mut follow, &self.dir.path().join(id)));
            }
        }
    }

    fn log(&self) -> Log {
        Log(self.logs.values().map(Process::output).collect())
    }

    /// Waits until `more` further records have been sent, and they and all before them have been handled.
    async fn loses_nothing(&self, more: i64) {
        let wanted = self.log().sent() + more;
        until("records to be sent", async || self.log().sent(), |sent| *sent >= wanted).await;
        until("them to be handled", async || self.log().missing(wanted), Vec::is_empty).await;
    }

    async fn is_healthy(&mut self) {
        self.compose("exec -T broker-1 anabranch cluster wait --timeout-ms 120000").run();
        let healthy = async || command(&format!("docker ps -q -f health=healthy -f {}", self.filter())).run();
        until("ten healthy servers", healthy, |ids| ids.lines().count() == 10).await;
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        explain_failure(&self.filter());
        let _ = self.compose("down --volumes --remove-orphans --timeout 0").attempt("");
    }
}

async fn connect(address: &str) -> Client {
    until("a broker", async || Client::connect(address).await, Result::is_ok).await.unwrap()
}

/// Waits until the group is stable with members that own this many partitions each, most first.
async fn stable(client: &Client, group: &str, assigned_counts: &[usize]) -> GroupDescription {
    let is_stable = |found: &Option<(GroupState, Vec<usize>)>| {
        *found == Some((GroupState::Stable, assigned_counts.to_vec()))
    };
    let mut last = None;
    let describe = async || {
        let group = last.insert(client.describe_group(group).await.ok()?);
        let owned = |id: &str| group.partitions.iter().filter(|row| row.member_id == id).count();
        let mut found: Vec<_> = group.members.iter().map(|member| owned(&member.member_id)).collect();
        found.sort_unstable_by(|a, b| b.cmp(a));
        Some((group.state(), found))
    };
    until(&format!("assignments of {assigned_counts:?}"), describe, is_stable).await;
    last.unwrap()
}

async fn lags(client: &Client) -> Vec<i64> {
    let rows = client.describe_group("demo").await.unwrap().partitions;
    rows.iter().map(|row| row.log_end_offset.unwrap() - row.committed_offset.unwrap_or(0)).collect()
}

/// The member with the most partitions works, and yet its lag grows by more than a late commit could explain.
async fn falls_behind(client: &Client, group: &GroupDescription) {
    let busiest = group.members.iter().max_by_key(|member| member.assignment[0].partitions.len()).unwrap();
    let observe = async || {
        let rows = client.describe_group("demo").await.unwrap().partitions;
        let own = || rows.iter().filter(|row| row.member_id == busiest.member_id);
        let committed: i64 = own().filter_map(|row| row.committed_offset).sum();
        (own().filter_map(|row| row.log_end_offset).sum::<i64>() - committed, committed)
    };
    let (lag, committed) = observe().await;
    until("lag to grow", observe, |now| now.0 > lag + UNCOMMITTED_RECORDS + 2 && now.1 > committed).await;
}

fn kcat(arguments: &str) -> Command {
    let mut kcat = command(&format!("target/clients/kcat/usr/bin/kcat {arguments}"));
    kcat.env("LD_LIBRARY_PATH", "target/clients/kcat/lib");
    kcat
}

/// Writes to every partition of a new topic, which has a leader on each broker, and reads it all back.
pub(crate) fn kafka_client_works(address: &str, partitions: usize) {
    for partition in 0..partitions {
        kcat(&format!("-b {address} -P -t kafka -p {partition}")).feed(&format!("record-{partition}\n"));
    }
    let read = kcat(&format!("-b {address} -G kcat -X auto.offset.reset=earliest -e kafka")).run();
    let expected = (0..partitions).map(|partition| format!("record-{partition}"));
    assert_eq!(BTreeSet::from_iter(read.lines().map(str::to_owned)), expected.collect());
}

pub(crate) fn inspect(ids: &[String]) -> Vec<Value> {
    serde_json::from_str(&command("docker inspect").args(ids).run()).unwrap()
}

/// A second of the demonstration is 100 ms here.
#[tokio::test]
async fn the_demo_scales_out_and_loses_nothing() {
    // No image has this name yet, as in a fresh clone.
    let image = format!("{}:local", unique_name());
    let mut project = Project::new("", &image);
    project.set(&[("ANABRANCH_BUILD", "prebuilt"), ("ANABRANCH_RUN_IMAGE", *BASE_IMAGE), ("RATE", "10")]);
    project.set(&[("MESSAGE_PROCESSING_TIME", "0"), ("LANES", "false")]);
    project.scale("consumer", 1);
    let _image = Tag(image);
    project.is_healthy().await;
    assert_locked_down(&project);
    let client = connect("localhost:9092").await;
    project.loses_nothing(10).await;
    until("no lag", async || lags(&client).await, |lags| lags.iter().all(|lag| *lag <= 1)).await;
    console_shows("127.0.0.1:9080", "/group?name=demo", "numbers-2").await;

    scales_to_the_partitions(&mut project, &client).await;
    scales_past_them_on_lanes(&mut project, &client).await;
    survives_kills(&mut project, &client).await;

    project.compose("exec -T broker-2 anabranch topics --create --topic kafka --partitions 3").run();
    let topic = client.describe_topic("kafka").await.unwrap();
    assert_eq!(BTreeSet::from_iter(topic.partitions.iter().map(|one| one.leader)).len(), 3);
    kafka_client_works("localhost:9092", 3);

    project.compose("down").run();
    let sent = project.log().sent();
    let repeated = project.log().repeated();
    project.scale("consumer", 12);
    project.loses_nothing(20).await;
    assert_eq!(project.log().repeated(), repeated, "the group's offsets are kept");
    // kcat sees a partition's end only in a fetch that finds nothing new.
    project.compose("stop producer").run();
    let stored = kcat("-b localhost:9092 -C -t numbers -e").run();
    let stored: BTreeSet<i64> = stored.lines().map(|line| line.parse().unwrap()).collect();
    assert!((0..sent).all(|number| stored.contains(&number)));
}

#[tokio::test]
async fn twelve_consumers_all_work_with_the_demos_own_settings() {
    let mut project = Project::new("", *IMAGE);
    project.scale("consumer", 12);
    all_have_lanes(&connect("localhost:9092").await, 12).await;
    let workers = async || BTreeSet::from_iter(project.log().handled().iter().map(|one| one.host)).len();
    until("all twelve to work", workers, |count| *count == 12).await;
    project.loses_nothing(1).await;
}

/// Removes an image's name when it is dropped.
struct Tag(String);

impl Drop for Tag {
    fn drop(&mut self) {
        let _ = command("docker rmi --force").arg(&self.0).attempt("");
    }
}

fn assert_locked_down(project: &Project) {
    let ids = command(&format!("docker ps -q -f {}", project.filter())).run();
    let mut published = BTreeSet::new();
    for container in inspect(&Vec::from_iter(ids.lines().map(str::to_owned))) {
        assert_eq!(container["Config"]["User"], "65532:65532");
        let bindings =
            container["HostConfig"]["PortBindings"].as_object().into_iter().flat_map(|all| all.values());
        let address = |one: &Value| {
            format!("{}:{}", one["HostIp"].as_str().unwrap(), one["HostPort"].as_str().unwrap())
        };
        published.extend(bindings.flat_map(|port| port.as_array().unwrap()).map(address));
    }
    assert_eq!(
        Vec::from_iter(published),
        [8081, 9080, 9092, 9093, 9094].map(|port| format!("127.0.0.1:{port}"))
    );
}

async fn scales_to_the_partitions(project: &mut Project, client: &Client) {
    project.set(&[("MESSAGE_PROCESSING_TIME", "200")]);
    for assigned_counts in [&[3][..], &[2, 1]] {
        project.scale("consumer", assigned_counts.len());
        falls_behind(client, &stable(client, "demo", assigned_counts).await).await;
    }
    project.scale("consumer", 3);
    stable(client, "demo", &[1, 1, 1]).await;
    let drained = |lags: &Vec<i64>| lags.iter().all(|lag| *lag < UNCOMMITTED_RECORDS);
    until("lag to drain", async || lags(client).await, drained).await;

    project.scale("consumer", 4);
    stable(client, "demo", &[1, 1, 1, 0]).await;
    let says_why = async || project.log().0.matches("is idle: 4 members share 3 partitions").count();
    until("the fourth to say why it is idle", says_why, |count| *count == 1).await;

    // They have left by the time that their containers are gone, with no timeout to wait for.
    project.scale("consumer", 2);
    let group = client.describe_group("demo").await.unwrap();
    assert!(
        group.members.len() == 2 && group.last_rebalance.as_ref().unwrap().cause.ends_with(" left"),
        "{group:?}"
    );
    stable(client, "demo", &[2, 1]).await;
}

async fn all_have_lanes(client: &Client, members: usize) {
    let have_lanes = async || {
        let group =
            client.describe_group("demo").await.ok().filter(|group| group.state() == GroupState::Stable)?;
        Some(Vec::from_iter(group.members.iter().map(|member| !member.lanes.is_empty())))
    };
    until(&format!("lanes for {members} members"), have_lanes, |have| *have == Some(vec![true; members]))
        .await;
}

async fn scales_past_them_on_lanes(project: &mut Project, client: &Client) {
    // Compose takes an empty variable for one that is not set.
    project.set(&[("LANES", ""), ("KEYS", "100"), ("RATE", "20")]);
    project.scale("consumer", 12);
    all_have_lanes(client, 12).await;
    let since = project.log().sent();
    let workers = async || {
        let log = project.log();
        BTreeSet::from_iter(log.handled().iter().filter(|one| one.number >= since).map(|one| one.host)).len()
    };
    until("all twelve to work", workers, |count| *count == 12).await;
    project.loses_nothing(150).await;
    assert_eq!(project.log().assert_keys_in_order(), 100);
    assert_eq!(project.log().repeated(), [0; 0]);
}

async fn survives_kills(project: &mut Project, client: &Client) {
    command("docker kill").arg(&project.containers("consumer")[0]).run();
    all_have_lanes(client, 11).await;
    project.loses_nothing(20).await;

    project.compose("kill broker-1").run();
    project.loses_nothing(60).await;
    project.log().assert_keys_in_order();
    project.scale("consumer", 12);
    project.is_healthy().await;
}

#[tokio::test]
async fn the_cluster_alone_serves_another_project_as_soon_as_it_is_up() {
    let ports = [(); 3].map(|()| Port::free());
    let numbers = ports.each_ref().map(|port| port.number().to_string());
    let mut cluster = Project::new("-f deploy/compose/cluster.yml", *IMAGE);
    cluster
        .variables
        .extend(["ANABRANCH_PORT_1", "ANABRANCH_PORT_2", "ANABRANCH_PORT_3"].into_iter().zip(numbers));
    let console = Port::free();
    let registry = Port::free();
    cluster.set(&[("ANABRANCH_CONSOLE_PORT", &console.number().to_string())]);
    cluster.set(&[("ANABRANCH_REGISTRY_PORT", &registry.number().to_string())]);
    cluster.compose("up --wait").run();
    cluster.compose("exec -T metadata-1 anabranch topics --create --topic numbers --partitions 3 --replication-factor 3").run();
    cluster.compose("exec -T coordinator anabranch produce --topic numbers").feed("0\n1\n2\n");
    console_shows(&console.to_string(), "/topics/numbers/records", "Read 3 of 3").await;
    assert!(command(&register_with_curl(&format!("http://{registry}"), "")).run().contains(r#""id":1"#));
    let shown = cluster
        .compose("exec -T broker-1 anabranch schemas show --id 1 --registry http://registry:8081")
        .run();
    assert_eq!(shown, "\"int\"\n");

    let client = Client::connect(ports[0].to_string()).await.unwrap();
    let brokers = client.describe_cluster().await.unwrap().brokers;
    assert!(
        brokers.iter().map(|broker| broker.address.clone()).eq(ports.iter().map(Port::to_string)),
        "{brokers:?}"
    );

    let mut app = Project::new("-f deploy/compose/consumers.yml", *IMAGE);
    app.set(&[("ANABRANCH_NETWORK", &cluster.name)]);
    for assigned_counts in [&[1, 1, 1][..], &[3]] {
        app.scale("worker", assigned_counts.len());
        stable(&client, "workers", assigned_counts).await;
    }
    until("the records", async || app.log().missing(3), Vec::is_empty).await;

    outlasts_stale_names(&mut cluster).await;
}

/// A new coordinator is told that the metadata nodes are at a broker's address, until its hosts file is emptied.
async fn outlasts_stale_names(cluster: &mut Project) {
    let broker = &inspect(&cluster.containers("broker-1"))[0]["NetworkSettings"]["Networks"][&cluster.name];
    let hosts = cluster.dir.path().join("hosts");
    let stale = format!("{} metadata-1 metadata-2 metadata-3\n", broker["IPAddress"].as_str().unwrap());
    std::fs::write(&hosts, stale).unwrap();
    let volume = format!("--volume={}:/etc/hosts", hosts.display());
    let id = cluster.compose("run --detach").args([&volume, "coordinator"]).run();
    let log = async || {
        let output = command(&format!("docker logs {id}")).output().unwrap();
        String::from_utf8([output.stderr, output.stdout].concat()).unwrap()
    };
    until("the wrong server to be named", &log, |log| log.contains("it is no metadata node")).await;
    std::fs::write(&hosts, "").unwrap();
    until("the right one to be found", &log, |log| log.contains("coordinator is ready")).await;
}

#[tokio::test]
async fn the_quorum_grows_to_five_nodes_and_shrinks_again() {
    let mut cluster = Project::new("-f deploy/compose/cluster.yml", *IMAGE);
    cluster.compose("up --wait").run();
    cluster.file = "-f deploy/compose/cluster.yml -f deploy/compose/five-metadata-nodes.yml";
    for id in (1..=5).rev() {
        cluster.compose(&format!("up --wait metadata-{id}")).run();
    }
    cluster.compose("exec -T broker-1 anabranch cluster add-metadata 4 5").run();
    cluster.compose("kill metadata-1 metadata-2").run();
    cluster.compose("exec -T broker-1 anabranch topics --create --topic orders").run();
    cluster.compose("up --wait metadata-1 metadata-2").run();
    cluster.compose("exec -T broker-1 anabranch cluster remove-metadata 4 5").run();
    cluster.compose("rm --stop --force metadata-4 metadata-5").run();
    cluster.is_healthy().await;
}

#[tokio::test]
async fn the_secured_cluster_serves_its_administrator_and_no_stranger() {
    let mut cluster = Project::new("-f deploy/compose/cluster.yml -f deploy/compose/secured.yml", *IMAGE);
    let secrets = cluster.dir.path().join("secrets").display().to_string();
    command("deploy/make-secrets.sh").arg(&secrets).run();
    cluster.set(&[("ANABRANCH_SECRETS", &secrets)]);
    cluster.compose("up --wait").run();
    cluster.compose("exec -T broker-1 anabranch produce --topic orders").feed("apples\n");
    let consume = "anabranch consume --topic orders --group billing --from-beginning --max-messages 1";
    assert_eq!(cluster.compose(&format!("exec -T broker-2 {consume}")).run(), "apples\n");
    let refusal = cluster.compose(&format!("exec -T coordinator {consume}")).attempt("").unwrap_err();
    assert!(refusal.contains("TLS"), "{refusal}");
    console_shows("127.0.0.1:9080", "/topics", "location: /login").await;

    for (line, input) in registry_user(secrets.as_ref()) {
        cluster.compose(&format!("exec -T broker-1 {line}")).feed(&input);
    }
    let register = |flags: &str| {
        let flags = format!("--cacert {secrets}/anabranch-tls/ca.crt {flags}");
        command(&register_with_curl("https://localhost:8081", &flags)).run()
    };
    assert!(register("").contains(r#""error_code":401"#));
    let admin = std::fs::read_to_string(format!("{secrets}/anabranch-admin/password")).unwrap();
    assert!(register(&format!("--user admin:{admin}")).contains(r#""id":1"#));
}

#[tokio::test]
async fn a_cluster_whose_volumes_are_deleted_is_restored_from_its_bucket() {
    let files =
        "-f deploy/compose/cluster.yml -f deploy/compose/bucket.yml -f crates/e2e/tests/deploy/minio.yml";
    let mut cluster = Project::new(files, *IMAGE);
    let [data, credentials] =
        ["minio", "bucket.env"].map(|name| cluster.dir.path().join(name).display().to_string());
    std::fs::create_dir_all(format!("{data}/bucket")).unwrap();
    let variables = "AWS_ENDPOINT_URL=http://minio:9000\nAWS_ALLOW_HTTP=true\nAWS_REGION=us-east-1\n\
        AWS_ACCESS_KEY_ID=anabranch-test\nAWS_SECRET_ACCESS_KEY=not-a-secret\n";
    std::fs::write(&credentials, variables).unwrap();
    cluster.set(&[("MINIO_DATA", &data), ("ANABRANCH_BUCKET_ENV", &credentials)]);
    cluster.compose("up --detach").run();
    cluster.is_healthy().await;
    let set = "configs --alter --broker-defaults --add-config remote.storage.url=s3://bucket/prefix";
    let set = async || cluster.compose(&format!("exec -T broker-1 anabranch {set}")).attempt("");
    until("MinIO to serve", set, Result::is_ok).await.unwrap();
    cluster.compose("exec -T broker-1 anabranch produce --topic orders").feed("apples\n");
    cluster.compose("exec -T broker-1 anabranch cluster flush").run();
    cluster.compose("down --volumes --timeout 0").run();

    cluster.compose("up --detach minio").run();
    for id in 1..=3 {
        let restore = format!("run --rm -T metadata-{id} cluster restore s3://bucket/prefix --id {id}");
        until("MinIO to serve", async || cluster.compose(&restore).attempt(""), Result::is_ok).await.unwrap();
    }
    cluster.compose("up --detach").run();
    let finish = async || cluster.compose("exec -T broker-1 anabranch cluster finish-restore").attempt("");
    until("the restore", finish, Result::is_ok).await.unwrap();
    cluster.is_healthy().await;
    let consume = "exec -T broker-2 anabranch consume --topic orders --from-beginning --max-messages 1";
    assert_eq!(cluster.compose(consume).run(), "apples\n");
}
