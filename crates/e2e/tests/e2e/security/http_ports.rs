//! TLS on the HTTP ports, and who may see the names in the metrics.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anabranch_client::{AclOperation, Client};
use anabranch_testkit::{Authority, Issuer, Node, eventually, http_get};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{PASSWORD, Secured, ann_may, trusting};
use crate::support::*;

/// The whole response, for a scraper that logs in as `client` does.
async fn scrape(address: &str, authority: &Authority, client: Option<&Client>) -> String {
    let header = client.map(|client| client.request(()).metadata().get("authorization").unwrap().clone());
    let header =
        header.map_or_else(String::new, |header| format!("Authorization: {}\r\n", header.to_str().unwrap()));
    let (socket, host) = anabranch_transport::dial(address).await.unwrap();
    let mut stream = trusting(authority).connector().unwrap().secure(socket, host).await.unwrap();
    stream.write_all(format!("GET /metrics HTTP/1.0\r\n{header}\r\n").as_bytes()).await.unwrap();
    stream.flush().await.unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    response
}

#[tokio::test]
async fn only_a_scraper_with_describe_on_the_cluster_sees_topics_and_groups_and_only_over_tls() {
    let authority = Authority::new("web");
    let certificate = authority.issue("port");
    let issuer = Issuer::start(Duration::from_secs(3600)).await;
    let tls = ["--http-tls-cert", &certificate.certificate, "--http-tls-key", &certificate.key];
    let secured =
        Secured::plaintext(cluster().serving_http().service_flags(&tls), &issuer.broker_flags()).await;
    send(&secured.admin, 0..2, 2).await;
    let _member = Member::join(from_start(&secured.admin, "readers")).await;
    secured.admin.create_acls([ann_may(AclOperation::Describe)]).await.unwrap();
    let token_of =
        |user| secured.admin.with_token(issuer.token(user, &[], Duration::from_secs(3600))).unwrap();

    for (node, name) in [(Node::Broker(1), TOPIC), (Node::Coordinator(1), "readers")] {
        let address = secured.cluster.http_address(node);
        let name = format!("{name:?}");
        for ann in [secured.admin.with_credentials("ann", PASSWORD), token_of("ann")] {
            let shows_all = |all: &String| all.contains(&name) && all.contains("metrics_withheld 0");
            eventually("the names", async || scrape(&address, &authority, Some(&ann)).await, shows_all).await;
        }
        let public = scrape(&address, &authority, None).await;
        assert!(public.contains("metrics_withheld 1") && public.contains("anabranch_ready"), "{public}");
        assert!(!public.contains(TOPIC) && !public.contains("readers"), "{public}");
        let guessing = secured.admin.with_credentials("ann", "guess");
        assert!(scrape(&address, &authority, Some(&guessing)).await.starts_with("HTTP/1.0 401"));
        assert!(scrape(&address, &authority, Some(&token_of("bob"))).await.starts_with("HTTP/1.0 403"));

        assert!(http_get(&address, "/metrics").await.contains("This port needs TLS"));
        assert!(http_get(&address, "/healthz").await.starts_with("HTTP/1.0 200"));
    }

    let metrics = scrape(&secured.cluster.http_address(Node::Metadata(1)), &authority, None).await;
    let expiry_in = |file: &str| {
        let series = format!("anabranch_certificate_expiry_timestamp_seconds{{file=\"{file}\"");
        let line = metrics.lines().find(|line| line.starts_with(&series)).expect(&metrics);
        UNIX_EPOCH + Duration::from_secs_f64(line.rsplit(' ').next().unwrap().parse().unwrap())
    };
    assert!(expiry_in(&certificate.certificate) > SystemTime::now());
    assert!(expiry_in(&secured.services.certificate) > SystemTime::now());
}
