//! Which brokers may run without `--auth`, and whose tokens count.

use anabranch_api::internal::{Authentication, Change, OidcSettings};
use anabranch_api::v1::SetAuthenticationRequest;
use prost::Message;

use super::*;

impl Cluster {
    /// Starts a broker, or starts it again, and returns its heartbeat.
    fn start(&mut self, id: i32, authenticates: bool) -> Result<HeartbeatRequest, ErrorCode> {
        let incarnation = self.image.version.to_string();
        let authenticates = Some(authenticates);
        let request = RegisterRequest { authenticates, ..registration(Role::Broker, Some(id), &incarnation) };
        let epoch = self.register(request).map_err(|error| error.code())?.epoch;
        let node = Some(NodeKey { role: Role::Broker.into(), id });
        Ok(HeartbeatRequest { node, epoch, incarnation, authenticates, ..HeartbeatRequest::default() })
    }

    /// Starts a broker with this `--oidc-issuer`, and returns the cluster's.
    fn start_with_issuer(&mut self, id: i32, issuer: Option<&str>) -> Option<String> {
        let mut request = registration(Role::Broker, Some(id), &self.image.version.to_string());
        request.details.as_mut().unwrap().oidc =
            issuer.map(|issuer| OidcSettings { issuer: issuer.into(), ..OidcSettings::default() });
        self.register(request).unwrap();
        self.image.security.oidc.as_ref().map(|settings| settings.issuer.clone())
    }

    fn refuses_open_broker(&mut self, id: i32) -> bool {
        self.start(id, false).is_err_and(|code| code == ErrorCode::NodeRefused)
    }

    fn set_required(&mut self, required: bool) -> Result<(), ErrorCode> {
        let request = Request::SetAuthentication(SetAuthenticationRequest { required, ..Default::default() });
        self.alter(request).map(drop).map_err(|error| error.code())
    }

    fn authentication(&self) -> Authentication {
        self.image.cluster.as_ref().unwrap().authentication()
    }

    pub(super) fn set_cluster_version(&mut self, version: u32) {
        self.image.cluster.as_mut().unwrap().cluster_version = version;
    }
}

#[test]
fn it_turns_on_once_every_live_broker_has_the_flag_and_outlasts_them_all() {
    let mut cluster = Cluster::new(1);
    cluster.start(1, false).unwrap();
    cluster.start(2, true).unwrap();
    assert!(!cluster.refuses_open_broker(1));
    assert_eq!(cluster.set_required(true), Err(ErrorCode::ChangeRefused));

    cluster.start(1, true).unwrap();
    assert!(cluster.refuses_open_broker(3));
    cluster.fail_over();
    cluster.pass(2 * SESSION, &[]);
    assert!(!cluster.is_live(1) && !cluster.is_live(2));
    assert!(cluster.refuses_open_broker(1));
}

#[test]
fn an_administrator_turns_it_off_for_as_long_as_rolling_the_brokers_takes() {
    let mut cluster = Cluster::new(1);
    cluster.start(1, true).unwrap();
    let second = cluster.start(2, true).unwrap();
    cluster.set_required(false).unwrap();
    cluster.start(1, false).unwrap();
    cluster.pass(2 * SESSION, &[&second]);
    assert!(!cluster.refuses_open_broker(1));
    assert!(!cluster.refuses_open_broker(2));

    cluster.start(1, true).unwrap();
    cluster.start(2, true).unwrap();
    assert!(cluster.refuses_open_broker(3));
}

#[test]
fn at_version_1_nothing_is_stored_and_the_live_brokers_decide() {
    let mut cluster = Cluster::new(1);
    cluster.set_cluster_version(1);
    let session = cluster.start(1, true).unwrap();
    assert!(cluster.refuses_open_broker(2));
    assert_eq!(cluster.set_required(false), Err(ErrorCode::ChangeRefused));
    assert_eq!(cluster.authentication(), Authentication::Unspecified);

    cluster.fail_over();
    cluster.set_cluster_version(2);
    cluster.pass(SESSION, &[&session]);
    assert_eq!(cluster.authentication(), Authentication::Required);
}

#[test]
fn a_backup_from_before_it_was_on_does_not_turn_it_off() {
    let mut old = Cluster::new(1);
    old.start(1, false).unwrap();
    let mut cluster = Cluster { image: Image::default(), ..Cluster::new(1) };
    cluster.fail_over();
    let restore = |controller: &mut Controller, draft: &mut Draft| {
        controller.restore(draft, &old.image, 0, 0);
        Ok(())
    };
    cluster.change(restore).unwrap();

    let open = cluster.start(2, false).unwrap();
    cluster.start(1, true).unwrap();
    assert_eq!(cluster.beat(&open).unwrap_err().code(), ErrorCode::NodeRefused);
    assert_eq!(cluster.set_required(false), Err(ErrorCode::ChangeRefused));
}

#[test]
fn a_record_as_version_2_stored_it_still_requires_it() {
    let stored = Change::decode(&b"\x0a\x07\x0a\x01c\x10\x02\x20\x01"[..]).unwrap();
    let mut cluster = Cluster::new(1);
    cluster.image.load(cluster.image.version, &[stored]).unwrap();
    assert!(cluster.refuses_open_broker(1));
}

#[test]
fn the_provider_changes_only_once_every_broker_names_the_same() {
    let mut cluster = Cluster::new(1);
    assert_eq!(cluster.start_with_issuer(1, Some("a")).unwrap(), "a");
    assert_eq!(cluster.start_with_issuer(2, None).unwrap(), "a");
    assert_eq!(cluster.start_with_issuer(2, Some("b")).unwrap(), "a");
    assert_eq!(cluster.start_with_issuer(1, Some("b")).unwrap(), "b");
    assert_eq!(cluster.start_with_issuer(1, None).unwrap(), "b");
    assert_eq!(cluster.start_with_issuer(2, None), None);
}

#[test]
fn a_provider_as_version_2_stored_it_is_read() {
    let stored = b"\xc2\x01\x11\x0a\x01i\x12\x01a\x22\x03sub\x2a\x02gs\x30\x1e";
    let mut image = Image::default();
    image.load(1, &[Change::decode(&stored[..]).unwrap()]).unwrap();
    let expected = OidcSettings {
        issuer: "i".into(),
        audiences: vec!["a".into()],
        principal_claim: "sub".into(),
        groups_claim: "gs".into(),
        clock_skew_seconds: 30,
        ..OidcSettings::default()
    };
    assert_eq!(image.security.oidc.as_deref(), Some(&expected));
}
