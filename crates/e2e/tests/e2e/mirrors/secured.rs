//! A source with TLS, logins and ACLs.

use std::fs;

use anabranch_client::AclOperation::{Describe, DescribeConfigs, Read};
use anabranch_client::{AclSelection, NewAcl, ScramMechanism};
use anabranch_testkit::Authority;

use super::*;
use crate::operating::{cli, refused};
use crate::security::{PASSWORD, Secured, ann_may, trusting};

#[tokio::test]
async fn a_wrong_address_password_or_right_is_named_and_no_secret_is_shown() {
    let (mut source, mut ours) = tokio::join!(
        Secured::over_tls(cluster(), &[]),
        site().service_flags(&["--log-level", "debug"]).start()
    );
    let here = ours.client().await;
    send(&source.admin, 0..10, 2).await;
    let create = async |from: MirrorSource| {
        here.create_mirror(MIRROR, from, MirrorSettings::new().topics(TOPIC).groups("g").acls(true)).await
    };
    let is_refused =
        async |from, cause: &str| fails(create(from).await, ErrorCode::MirrorSourceFailed, cause);
    let plaintext = MirrorSource::new(source.cluster.bootstrap());
    let encrypted = plaintext.clone().tls(trusting(&source.authority));
    let unused = anabranch_testkit::Port::free();
    is_refused(MirrorSource::new(unused.to_string()), &format!("the source at {unused}")).await;
    is_refused(plaintext.clone(), "if it needs TLS").await;
    is_refused(plaintext.tls(trusting(&Authority::new("other"))), "not signed by a trusted authority").await;
    is_refused(encrypted.clone(), "if it needs SASL").await;
    is_refused(encrypted.clone().credentials("ann", "wrong"), "refuses the user or the password").await;
    let ann = encrypted.scram_credentials(ScramMechanism::Sha512, "ann", PASSWORD);
    for (right, lack) in [
        (ann_may(Describe).topic(TOPIC), "lacks Describe on topic \"orders\""),
        (ann_may(DescribeConfigs).topic(TOPIC), "lacks DescribeConfigs on topic \"orders\""),
        (ann_may(Read).topic(TOPIC), "lacks Read on topic \"orders\""),
        (ann_may(Describe).group("g"), "lacks Describe on group \"g\""),
        (ann_may(Describe), "lacks Describe on the cluster"),
    ] {
        is_refused(ann.clone(), lack).await;
        source.admin.create_acls([right]).await.unwrap();
    }
    create(ann).await.unwrap();
    is_copied(&source.admin, &here, TOPIC).await;

    source.admin.set_password("ann", "a new secret").await.unwrap();
    source.cluster.restart(Node::Broker(1)).await;
    has_problem(&here, "refuses the user or the password").await;
    let properties = format!(
        "bootstrap.servers={}
        security.protocol=SASL_SSL
        ssl.truststore.type=PEM
        ssl.truststore.location={}
        sasl.mechanism=PLAIN
        sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required \\
            username=\"ann\" password=\"a new secret\";",
        source.cluster.bootstrap(),
        source.authority.certificate
    );
    fs::write(ours.dir().join("wrong"), properties.replace("a new", "no")).unwrap();
    fs::write(ours.dir().join("right"), properties).unwrap();
    refused(&ours, "mirror alter old --source-config wrong", "refuses the user or the password").await;
    cli(&ours, "mirror alter old --source-config right").await.unwrap();
    send(&source.admin, 10..20, 2).await;
    is_copied(&source.admin, &here, TOPIC).await;

    let mut shown =
        format!("{:?}", (here.list_mirrors().await, here.mirror_status_by_partition(MIRROR).await));
    for node in ours.nodes() {
        shown += &(ours.metrics(node).await + &ours.process(node).output());
    }
    assert!(shown.contains("SASL_SSL") && !shown.contains(PASSWORD) && !shown.contains("a new secret"));
}

#[tokio::test]
async fn a_client_certificate_logs_in_and_the_acls_of_what_is_copied_follow() {
    let people = Authority::new("people");
    let flags = ["--tls-client-ca", &people.certificate, "--tls-client-auth", "requested"];
    let (source, ours) = tokio::join!(Secured::over_tls(cluster(), &flags), site().start());
    let here = ours.client().await;
    let may = |operation| NewAcl::allow("User:CN=mirror", operation);
    let rights =
        [may(Read).topic("*"), may(DescribeConfigs).topic("*"), may(Describe).group("*"), may(Describe)];
    let others = [
        ann_may(Read).topic(TOPIC),
        ann_may(Read).topic("other"),
        ann_may(Read).group("g"),
        ann_may(Read).group("h").prefixed(),
    ];
    source.admin.create_acls(rights.into_iter().chain(others)).await.unwrap();
    here.create_acls([ann_may(Read).group("g")]).await.unwrap();

    let issued = people.issue("mirror");
    let tls = trusting(&source.authority)
        .identity_pem(fs::read(&issued.certificate).unwrap(), fs::read(&issued.key).unwrap());
    let from = MirrorSource::new(source.cluster.bootstrap()).tls(tls);
    here.create_mirror(MIRROR, from, MirrorSettings::new().topics(TOPIC).groups("g").acls(true))
        .await
        .unwrap();
    let ann_has = async |wanted: &[&str]| {
        let resources = async || {
            let acls = here.list_acls(AclSelection::all().principal("User:ann")).await.unwrap();
            let mut names = Vec::from_iter(acls.into_iter().map(|acl| acl.resource_name));
            names.sort();
            names
        };
        eventually("the ACLs", resources, |found| found == wanted).await;
    };
    ann_has(&["g", TOPIC]).await;
    assert_eq!(here.list_acls(AclSelection::exactly(may(Describe))).await.unwrap(), []);
    source.admin.delete_acls([AclSelection::all().principal("User:ann")]).await.unwrap();
    ann_has(&["g"]).await;
}
