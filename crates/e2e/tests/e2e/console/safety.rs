//! Who may ask, and what is said when the cluster cannot.

use anabranch_client::{AclOperation, NewAcl, NewTopic};
use anabranch_testkit::{Authority, Node, eventually};

use super::{Visitor, console};
use crate::security::{ADMIN_PASSWORD, PASSWORD, Secured, ann_may};
use crate::servers::{dev, ready_field};
use crate::support::*;

#[tokio::test]
async fn a_request_needs_an_expected_host_and_a_change_the_same_origin() {
    let (cluster, client) = with_topic(1).await;
    let (_console, visitor) = console(&cluster, &["--allowed-host", "console.example"]).await;
    for host in ["other.example", "localhost.other.example", ""] {
        let stranger = visitor.with("Host", host).with("Origin", &format!("http://{host}"));
        stranger.get("/topics").await.says(421, "--allowed-host");
        stranger.post("/create-topic", &[("name", "refused")]).await.says(421, "--allowed-host");
        stranger.get("/readyz").await.says(200, "ready");
    }
    let origins = ["http://other.example", "http://127.0.0.1:1", "null", ""];
    let strangers = origins.map(|origin| visitor.with("Origin", origin)).into_iter();
    for stranger in
        strangers.chain(["cross-site", "same-site"].map(|site| visitor.with("Sec-Fetch-Site", site)))
    {
        for path in ["/create-topic", "/login", "/logout"] {
            stranger.post(path, &[("name", "refused")]).await.says(403, "console's own pages");
        }
    }
    // One proxy passes the Host on, and one puts its own.
    let outside = visitor.with("Origin", "https://console.example");
    for (name, proxied) in
        [("a", outside.with("Host", "console.example")), ("b", outside.with("Sec-Fetch-Site", "same-origin"))]
    {
        assert_eq!(proxied.post("/create-topic", &[("name", name)]).await.status, 303);
    }
    let names = client.list_topics().await.unwrap().into_iter().map(|topic| topic.name);
    assert_eq!(Vec::from_iter(names), ["a", "b", TOPIC]);

    for path in ["/groups", "/topics/orders/records", "/nowhere", "/assets/console.js", "/assets/mark.svg"] {
        let reply = visitor.get(path).await;
        let policy = reply.header("content-security-policy");
        assert!(policy.starts_with("default-src 'none'; script-src 'self';") && !policy.contains("unsafe"));
        assert_eq!(
            (reply.header("x-content-type-options"), reply.header("cache-control")),
            ("nosniff", "no-store")
        );
    }
}

#[tokio::test]
async fn people_log_in_as_themselves_and_never_as_the_consoles_certificate() {
    let people = Authority::new("people");
    let secured = Secured::over_tls(
        cluster(),
        &["--tls-client-ca", &people.certificate, "--tls-client-auth", "requested"],
    )
    .await;
    secured.admin.create_topic(NewTopic::new("payroll")).await.unwrap();
    let anybody = NewAcl::allow("User:*", AclOperation::Describe).topic(TOPIC);
    secured.admin.create_acls([anybody, ann_may(AclOperation::Read).topic(TOPIC)]).await.unwrap();
    let own = people.issue("console");
    let flags = [
        ["--tls-ca", &secured.authority.certificate],
        ["--tls-client-cert", &own.certificate],
        ["--tls-client-key", &own.key],
        ["--log-level", "debug"],
    ];
    let (process, stranger) = console(&secured.cluster, flags.as_flattened()).await;

    assert_eq!(stranger.get("/topics?page=1").await.header("location"), "/login?next=%2Ftopics%3Fpage%3D1");
    assert_eq!(stranger.post("/create-topic", &[("name", "a")]).await.header("location")[..7], *"/login?");
    let refused = stranger.post("/login", &[("user", "ann"), ("password", ADMIN_PASSWORD)]).await;
    assert!(!refused.says(401, "Wrong user name or password").body.contains(ADMIN_PASSWORD));

    stranger
        .post("/login", &[("user", "ann"), ("password", &"x".repeat(20_000))])
        .await
        .says(400, "too long");
    stranger.post("/login", &[("next", &"x".repeat(64 << 10))]).await.says(413, "too large");

    let proxied = stranger.with("Origin", &format!("https://{}", stranger.address));
    let reply =
        proxied.post("/login", &[("user", "ann"), ("password", PASSWORD), ("next", "/cluster")]).await;
    assert!(reply.header("set-cookie").ends_with("; HttpOnly; SameSite=Lax; Secure"));
    assert_eq!(reply.header("location"), "/cluster");

    let ann = stranger.log_in("ann", PASSWORD).await;
    let admin = stranger.log_in("admin", ADMIN_PASSWORD).await;
    admin.get("/topics").await.says(200, "payroll");
    assert!(!ann.get("/topics").await.says(200, TOPIC).text().contains("payroll"));
    ann.get("/topics/orders/records").await.says(200, "No records here");
    ann.get("/topics/payroll/records").await.says(403, "Not allowed");
    ann.get("/cluster").await.says(403, "Not allowed");
    ann.post("/topics/orders/produce", &[("value", "x")]).await.says(403, "ann");
    ann.fill_in("/topics/orders/delete", &[("confirm", TOPIC)]).await.says(403, "ann");

    secured.admin.set_password("ann", "another").await.unwrap();
    assert!(ann.get("/topics").await.header("location").starts_with("/login"));
    admin.post("/logout", &[]).await;
    assert!(admin.get("/topics").await.header("location").starts_with("/login"));
    let cookie = &admin.headers.last().unwrap().1;
    assert!(
        [PASSWORD, ADMIN_PASSWORD, &cookie[cookie.len() - 64..]]
            .iter()
            .all(|secret| !process.output().contains(secret))
    );
}

#[tokio::test]
async fn dev_serves_the_console_under_tls_and_auth_unless_clients_need_certificates() {
    let dir = tempfile::tempdir().unwrap();
    let authority = Authority::new("clients");
    let own = authority.issue("broker");
    std::fs::write(dir.path().join("password"), PASSWORD).unwrap();
    let tls = ["--ephemeral", "--tls-cert", &own.certificate, "--tls-key", &own.key, "--topic", "orders:2"];
    let auth = ["--auth", "--admin-password-file", "password", "--brokers", "2"];
    let mut server = dev(dir.path(), &[&tls[..], &auth].concat());
    let stranger = Visitor::of(&mut server).await;
    assert!(stranger.get("/topics").await.header("location").starts_with("/login"));
    let admin = stranger.log_in("admin", PASSWORD).await;
    for address in ready_field(&mut server, "clients").await.split(',') {
        admin.get("/cluster").await.says(200, &format!("Live {address}"));
    }
    for partition in ["0", "1"] {
        admin.post("/topics/orders/produce", &[("value", "apples"), ("partition", partition)]).await;
    }
    assert_eq!(admin.get("/topics/orders/records").await.text().matches("apples").count(), 2);

    let mut server = dev(dir.path(), &[&tls[..], &["--tls-client-ca", &authority.certificate]].concat());
    Visitor::of(&mut server).await.get("/topics").await.says(404, "--tls-client-cert");
}

#[tokio::test]
async fn a_broker_that_is_down_is_named_and_a_cluster_that_is_down_shows_no_figures() {
    let (mut cluster, client) = start_with(cluster().brokers(2), topic(1).replication_factor(2)).await;
    send(&client, 0..7, 1).await;
    let (_console, visitor) = console(&cluster, &["--request-timeout-ms", "2000"]).await;
    let shows = async |path, text| {
        eventually(text, async || visitor.get(path).await.text(), |page| page.contains(text)).await
    };
    shows("/cluster", "Cluster Healthy").await;
    cluster.kill(Node::Broker(2));
    assert!(shows("/cluster", "orders-0 ").await.contains("Live brokers 1 of 2"));
    shows("/topics/orders", "orders-0 Under-replicated").await;

    cluster.kill(Node::Broker(1));
    for path in ["/groups", "/topics"] {
        assert!(!visitor.get(path).await.says(502, "The cluster cannot be reached").text().contains(TOPIC));
    }
    visitor.get("/readyz").await.says(200, "ready");
    cluster.restart(Node::Broker(1)).await;
    shows("/topics", TOPIC).await;
}

#[tokio::test]
async fn the_cluster_page_lists_every_ailing_partition_though_its_bootstrap_broker_died_before_the_first_visit()
 {
    let (mut cluster, _) = start_with(cluster().brokers(3), topic(130).replication_factor(3)).await;
    let (mut process, visitor) = console(&cluster, &["--bootstrap-server", &cluster.broker_address(1)]).await;
    process.wait_for_line("the console has found the cluster").await;
    cluster.kill(Node::Broker(1));
    let first_page = async || visitor.get("/cluster").await.text();
    eventually("the broker is fenced", first_page, |page| page.contains("Live brokers 2 of 3")).await;

    let mut partitions = Vec::new();
    let mut next = Some("/cluster".to_owned());
    while let Some(path) = next {
        let page = visitor.get(&path).await;
        partitions.extend(
            page.all("<a href=\"/topics/", "</a>")
                .into_iter()
                .map(|link| link.split_once('>').unwrap().1.to_owned()),
        );
        next = page.next();
    }
    assert_eq!(partitions[..130], Vec::from_iter((0..130).map(|index| format!("orders-{index}"))));
    assert!(partitions.len() > 130 && partitions[130..].iter().all(|name| name.starts_with("__")));
    visitor.get("/cluster?page=99").await.says(200, partitions.last().unwrap());
}
