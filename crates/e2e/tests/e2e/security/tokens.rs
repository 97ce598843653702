//! Tokens on open connections and streams, and in our SDK and CLI. `compat::single_sign_on` has a real provider.

use std::process::Command;
use std::time::Duration;

use anabranch_api::v1::record_service_client::RecordServiceClient;
use anabranch_api::v1::security_service_client::SecurityServiceClient;
use anabranch_api::v1::{
    ConsumeRequest, ConsumeResponse, DescribeCallerRequest, Subscription, consume_request,
};
use anabranch_client::{Client, ClientCredentials, Error, ErrorCode};
use anabranch_testkit::{Issuer, Node, Wire, eventually, within_deadline};
use futures_util::{StreamExt, stream};
use kafka_protocol::messages::{MetadataRequest, SaslHandshakeRequest};
use tonic::Streaming;
use tonic::transport::Channel;

use super::{Secured, fails, log_in_with_token};
use crate::support::*;

/// It is long enough for a login on a busy machine, and short enough to wait for.
const SHORT: Duration = Duration::from_secs(8);
const LONG: Duration = Duration::from_secs(3600);

async fn start(lifetime: Duration) -> (Issuer, Secured) {
    let issuer = Issuer::start(lifetime).await;
    let secured = Secured::plaintext(cluster(), &issuer.broker_flags()).await;
    secured.let_work("Group:staff").await;
    (issuer, secured)
}

fn credentials(issuer: &Issuer) -> ClientCredentials {
    ClientCredentials::at_issuer(&issuer.url, "billing", Issuer::SECRET)
}

async fn until_expired(secured: &Secured, token: &str) {
    let client = secured.admin.with_token(token).unwrap();
    let expired = |outcome: &Result<_, Error>| {
        outcome.as_ref().is_err_and(|error| error.message().contains("has expired"))
    };
    fails(
        eventually("the expiry", async || client.describe_caller().await, expired).await,
        ErrorCode::Unauthenticated,
        "",
    );
}

#[tokio::test]
async fn a_kafka_connection_ends_with_its_token_unless_it_authenticates_again() {
    let (issuer, secured) = start(LONG).await;
    let address = secured.cluster.broker_address(1);
    let token = issuer.token("ann", &["staff"], SHORT);
    let mut wires = Vec::new();
    for _ in 0..4 {
        let mut wire = Wire::connect(&address).await;
        let lifetime_ms = log_in_with_token(&mut wire, &token).await.session_lifetime_ms;
        assert!((1..=SHORT.as_millis() as i64).contains(&lifetime_ms), "{lifetime_ms}");
        wires.push(wire);
    }
    let [idle, renewed, late, changed] = &mut wires[..] else { unreachable!() };
    let everything = MetadataRequest::default().with_topics(None);
    assert_eq!(log_in_with_token(renewed, &issuer.token("ann", &["staff"], LONG)).await.error_code, 0);
    let refusal = log_in_with_token(changed, &issuer.token("bob", &["staff"], LONG)).await;
    assert!(refusal.error_message.unwrap().contains("cannot change its user"));

    until_expired(&secured, &token).await;
    super::audit::until_recorded(&secured.admin, &["unauthenticated User:ann Login  the token has expired"])
        .await;
    idle.send(9, &everything).await;
    assert!(idle.receive_raw().await.is_none());
    assert_eq!(renewed.call(9, &everything).await.topics.len(), 1);
    // As Java does, after a pause. The groups are the new token's.
    assert_eq!(log_in_with_token(late, &issuer.token("ann", &[], LONG)).await.error_code, 0);
    assert_eq!(late.call(9, &everything).await.topics.len(), 0);
}

fn bearing<T>(token: &str, message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
    request
}

async fn consume(channel: &Channel, token: &str, group: &str) -> Streaming<ConsumeResponse> {
    let start = consume_request::Start {
        group: group.into(),
        subscription: Some(Subscription { topics: vec![TOPIC.into()], ..Default::default() }),
        start_from: anabranch_api::v1::StartFrom::Earliest.into(),
        ..Default::default()
    };
    let first = ConsumeRequest { request: Some(consume_request::Request::Start(start)) };
    let requests = stream::iter([first]).chain(stream::pending());
    RecordServiceClient::new(channel.clone()).consume(bearing(token, requests)).await.unwrap().into_inner()
}

async fn next_records(responses: &mut Streaming<ConsumeResponse>) -> Result<(), Error> {
    while within_deadline("a response", responses.message()).await?.unwrap().records.is_empty() {}
    Ok(())
}

#[tokio::test]
async fn a_grpc_stream_ends_with_its_token_unless_its_holder_shows_a_newer_one_on_that_connection() {
    let (issuer, secured) = start(LONG).await;
    let [renewing, other] =
        [(); 2].map(|()| anabranch_transport::channel(&secured.cluster.broker_address(1)).unwrap());
    let show = async |channel: &Channel, user, groups| {
        let request = bearing(&issuer.token(user, groups, LONG), DescribeCallerRequest {});
        SecurityServiceClient::new(channel.clone()).describe_caller(request).await.unwrap().into_inner()
    };
    let token = issuer.token("ann", &["staff"], SHORT);
    let mut renewed = consume(&renewing, &token, "renewed").await;
    assert_eq!(show(&renewing, "ann", &["staff"]).await.groups, ["Group:staff"]);
    let mut ended = consume(&other, &token, "ended").await;
    show(&other, "bob", &["staff"]).await;
    show(&other, "ann", &[]).await;

    fails(next_records(&mut ended).await, ErrorCode::TokenExpired, "has expired");
    let members = async || secured.admin.describe_group("ended").await.map_or(0, |group| group.members.len());
    eventually("the member's end", members, |count| *count == 0).await;
    send(&secured.admin, 0..1, 2).await;
    next_records(&mut renewed).await.unwrap();
}

#[tokio::test]
async fn the_sdk_goes_on_across_expiries_a_withdrawn_key_and_an_outage_of_the_provider() {
    let (issuer, secured) = start(Duration::from_secs(4)).await;
    let client = secured.builder().client_credentials(credentials(&issuer)).connect().await.unwrap();
    assert_eq!(client.describe_caller().await.unwrap().principal, "User:billing");
    let member = Member::join(from_start(&client, "g")).await;
    let writer = producer(&client);
    let write = async |number: i32| {
        let value = number.to_string();
        let record = anabranch_producer::Record::new(TOPIC).value(&value);
        writer.send(record).await.unwrap().await.unwrap();
    };
    let renewals = async |count| {
        let wanted = issuer.tokens_given() + count;
        eventually("new tokens", async || issuer.tokens_given(), |given| *given >= wanted).await;
    };
    write(0).await;
    renewals(2).await;
    write(1).await;

    issuer.replace_key();
    secured.admin.with_token(issuer.token("bob", &[], LONG)).unwrap().describe_caller().await.unwrap();
    client.describe_topic(TOPIC).await.unwrap();
    write(2).await;

    issuer.set_down(true);
    until_expired(&secured, &issuer.token("bob", &[], Duration::from_secs(4))).await;
    tokio::join!(write(3), async { issuer.set_down(false) });
    assert_eq!(sorted_numbers(&received(&[&member], 4).await), [0, 1, 2, 3]);
}

#[tokio::test]
async fn the_provider_is_the_clusters_and_a_refusal_names_its_cause() {
    let issuer = Issuer::start(LONG).await;
    let mut secured = Secured::plaintext(cluster().brokers(2), &issuer.broker_flags()).await;
    let wrong = ClientCredentials::at_issuer(&issuer.url, "billing", "guess");
    fails(
        secured.builder().client_credentials(wrong).connect().await,
        ErrorCode::Unauthenticated,
        "invalid_client",
    );
    let stranger = Issuer::start(LONG).await;
    let connect = |address: String, issuer| {
        Client::builder(address)
            .connect_timeout(anabranch_testkit::DEADLINE)
            .client_credentials(credentials(issuer))
            .connect()
    };
    fails(
        connect(secured.cluster.bootstrap(), &stranger).await,
        ErrorCode::Unauthenticated,
        "the token's issuer is",
    );

    let restart_without_flags = async |secured: &mut Secured, id| {
        let usual = secured.cluster.command(Node::Broker(id));
        let mut command = Command::new(usual.get_program());
        command.args(
            usual.get_args().filter(|word| !issuer.broker_flags()[..4].contains(&word.to_str().unwrap())),
        );
        secured.cluster.process(Node::Broker(id)).terminate().await;
        secured.cluster.spawn_with(Node::Broker(id), &mut command);
        secured.cluster.process(Node::Broker(id)).wait_for_line("is ready").await;
    };
    restart_without_flags(&mut secured, 2).await;
    connect(secured.cluster.broker_address(2), &issuer).await.unwrap();
    restart_without_flags(&mut secured, 1).await;
    fails(
        connect(secured.cluster.broker_address(1), &issuer).await,
        ErrorCode::Unauthenticated,
        "no OIDC provider",
    );
    let handshake = SaslHandshakeRequest::default().with_mechanism("OAUTHBEARER".into());
    let answer = Wire::connect(&secured.cluster.broker_address(1)).await.call(1, &handshake).await;
    assert_eq!((answer.error_code, answer.mechanisms.len()), (33, 3));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_cli_logs_in_by_its_flags_and_by_the_properties_of_java_and_librdkafka() {
    let (issuer, secured) = start(LONG).await;
    let whoami = |flags: &[String]| {
        let mut command = Command::new(binary());
        command.args([
            "users",
            "--whoami",
            "--request-timeout-ms=60000",
            "--bootstrap-server",
            &secured.cluster.bootstrap(),
        ]);
        let output =
            command.args(flags).env("ANABRANCH_OIDC_CLIENT_SECRET", Issuer::SECRET).output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    let properties = |own: &[&str]| {
        let endpoint = format!("sasl.oauthbearer.token.endpoint.url={}/token", issuer.url);
        let shared = ["security.protocol=SASL_PLAINTEXT", "sasl.mechanism=OAUTHBEARER", &endpoint];
        Vec::from_iter(shared.iter().chain(own).map(|property| format!("--command-property={property}")))
    };
    let ways = [
        vec![format!("--oidc-issuer={}", issuer.url), "--oidc-client-id=billing".to_owned()],
        properties(&[
            "sasl.login.callback.handler.class=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginCallbackHandler",
            r#"sasl.jaas.config=OAuthBearerLoginModule required clientId="billing" clientSecret="client-secret";"#,
        ]),
        properties(&["sasl.oauthbearer.client.id=billing", "sasl.oauthbearer.client.secret=client-secret"]),
    ];
    for flags in ways {
        assert_eq!(whoami(&flags), "User:billing\nGroup:staff\n", "{flags:?}");
    }
    assert!(whoami(&properties(&[])).contains("a client's id and secret"));
    assert!(whoami(&["--oidc-client-id=billing".to_owned()]).contains("needs --oidc-issuer"));
}
