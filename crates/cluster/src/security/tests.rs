use anabranch_api::TopicId;
use anabranch_api::internal::{Change, LaneInfo, TopicInfo};
use anabranch_api::v1::{Acl, AlterQuotaRequest, PatternType, Permission, QuotaEntity, ResourceType};

use super::Operation::{All, Describe, Read, Write};
use super::Resource::Topic;
use super::*;
use crate::{Caller, Image, Proof};

/// A name that ends in `+` is a prefix.
fn acl(permission: Permission, principal: &str, operation: Operation, name: &str) -> Acl {
    let pattern = if name.ends_with('+') { PatternType::Prefixed } else { PatternType::Literal };
    Acl {
        resource_type: ResourceType::Topic.into(),
        resource_name: name.trim_end_matches('+').into(),
        pattern_type: pattern.into(),
        principal: format!("User:{principal}"),
        host: "*".into(),
        operation: operation.into(),
        permission: permission.into(),
    }
}

fn allow(operation: Operation, name: &str) -> Kind {
    Kind::AclAdded(acl(Permission::Allow, "ann", operation, name))
}

fn deny(operation: Operation, name: &str) -> Kind {
    Kind::AclAdded(acl(Permission::Deny, "*", operation, name))
}

fn image(kinds: impl IntoIterator<Item = Kind>) -> Image {
    let mut image = Image::default();
    image.load(1, &kinds.into_iter().map(|kind| Change { change: Some(kind) }).collect::<Vec<_>>()).unwrap();
    image
}

fn caller(user: &str, proof: Proof) -> Caller {
    Caller::anonymous([127, 0, 0, 1].into(), b"app").proved(user, proof)
}

fn ann() -> Caller {
    caller("ann", Proof::Certificate)
}

#[test]
fn the_acls_of_a_tokens_groups_apply_and_a_denial_to_any_of_them_wins() {
    let for_group = |permission, group: &str, topic| {
        Kind::AclAdded(Acl { principal: format!("Group:{group}"), ..acl(permission, "", Write, topic) })
    };
    let image = image([
        for_group(Permission::Allow, "billing", "a"),
        for_group(Permission::Allow, "ann", "b"),
        for_group(Permission::Deny, "interns", "a"),
    ]);
    let holder = |user, groups: &[&str]| {
        ann().with_token(user, groups.iter().map(|group| format!("Group:{group}")).collect())
    };
    assert!(image.allows(&holder("ann", &["billing"]), Write, Topic("a")));
    assert!(image.allows_some_write(&holder("ann", &["billing"])));
    assert!(!image.allows(&holder("ann", &["billing", "interns"]), Write, Topic("a")));
    assert!(!image.allows(&holder("billing", &[]), Write, Topic("a")));
    assert!(!image.allows(&holder("ann", &[]), Write, Topic("b")));
    assert!(
        !image.allows(&holder("admin", &[]), Write, Topic("a")),
        "only the password makes the super user"
    );
}

#[test]
fn every_prefix_of_a_name_counts_and_no_other() {
    let names = ["a", "aa", "ab", "aba", "abb", "abë", "abé", "b", "ba", "ë", "éa"];
    for (allowed, denied) in names.iter().flat_map(|a| names.iter().map(move |b| (a, b))) {
        let others = names.iter().map(|name| allow(Write, &format!("{name}+")));
        let image =
            image(others.chain([allow(Read, &format!("{allowed}+")), deny(Read, &format!("{denied}+"))]));
        for name in names {
            let expected = name.starts_with(allowed) && !name.starts_with(denied);
            assert_eq!(image.allows(&ann(), Read, Topic(name)), expected, "{allowed} {denied} {name}");
        }
    }
}

#[test]
fn to_allow_reading_allows_describing_and_to_deny_it_does_not_deny_that() {
    let image = image([allow(Read, "a"), allow(All, "b"), deny(Read, "b")]);
    let may = |operation, name| image.allows(&ann(), operation, Topic(name));
    assert!(may(Describe, "a") && may(Describe, "b") && may(Write, "b"));
    assert!(!may(Write, "a") && !may(Read, "b") && !may(Describe, "c"));
    assert!(!image.allows(&ann(), Read, Resource::Group("a")));
    assert!(!image.allows(&caller("bob", Proof::Certificate), Read, Topic("a")));
}

#[test]
fn an_acl_for_one_host_binds_no_other() {
    let from = |host: &str| {
        let acl = Acl { host: host.into(), ..acl(Permission::Allow, "ann", Read, "*") };
        image([Kind::AclAdded(acl)]).allows(&ann(), Read, Topic("a"))
    };
    assert!(from("127.0.0.1") && from("::ffff:127.0.0.1") && !from("127.0.0.2"));
}

#[test]
fn a_lane_topic_is_read_by_the_right_to_its_source() {
    let source = TopicInfo { id: TopicId([1; 16]).to_bytes(), name: "a".into(), ..Default::default() };
    let lanes = Some(LaneInfo { source_id: source.id.clone(), lanes_per_partition: 2 });
    let view =
        TopicInfo { id: TopicId([2; 16]).to_bytes(), name: "lanes.a".into(), lanes, ..Default::default() };
    let may_read = |acls: Vec<Kind>| {
        let topics = [Kind::Topic(source.clone()), Kind::Topic(view.clone())];
        image(topics.into_iter().chain(acls)).allows(&ann(), Read, Topic("lanes.a"))
    };
    assert!(may_read(vec![allow(Read, "a")]));
    assert!(!may_read(vec![allow(All, "lanes.a")]));
    assert!(!may_read(vec![allow(All, "*"), deny(Read, "a")]));
    assert!(!may_read(vec![allow(Read, "a"), deny(Read, "lanes.+")]));
}

#[test]
fn a_user_that_is_made_again_does_not_revive_the_old_ones_sessions() {
    let user = UserInfo { name: "ann".into(), created_version: 9, verifiers: vec![Default::default()] };
    let image = image([Kind::User(user), allow(All, "*")]);
    let session = |created_version| caller("ann", Proof::Password { created_version });
    assert!(image.allows(&session(9), Read, Topic("a")));
    assert_eq!(
        image.authorize(&session(4), Read, Topic("a")).unwrap_err().code(),
        ErrorCode::Unauthenticated
    );
}

#[test]
fn the_most_specific_quota_binds_and_all_survives_a_snapshot() {
    let quota = |user: Option<&str>, client_id: Option<&str>, rate: f64| {
        let entity = Some(QuotaEntity { user: user.map(Into::into), client_id: client_id.map(Into::into) });
        let set = [("producer_byte_rate".into(), rate)].into();
        Kind::Quota(
            edit_quota(&Quotas::default(), AlterQuotaRequest { entity, set, ..Default::default() }).unwrap(),
        )
    };
    let removed = Kind::AclRemoved(acl(Permission::Allow, "ann", Read, "b"));
    let quotas =
        [quota(None, Some("app"), 1.0), quota(Some(""), None, 2.0), quota(Some("ann"), Some(""), 3.0)];
    let image = image(quotas.into_iter().chain([allow(Read, "a"), allow(Read, "b"), removed]));
    let rate = |caller: &Caller, direction| image.security.quotas.rate_of(caller, direction);
    assert_eq!(rate(&ann(), Direction::Produce), Some(((Some("ann".into()), Some("app".into())), 3.0)));
    assert_eq!(
        rate(&caller("bob", Proof::Certificate), Direction::Produce),
        Some(((Some("bob".into()), None), 2.0))
    );
    assert_eq!(rate(&ann(), Direction::Fetch), None);

    let mut rebuilt = Image::default();
    rebuilt.load(1, &image.snapshot().collect::<Vec<_>>()).unwrap();
    assert_eq!(rebuilt, image);
}
