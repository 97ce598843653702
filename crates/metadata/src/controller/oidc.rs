//! Makes single sign-on the cluster's own, so that no one broker's flags decide whose tokens count.

use anabranch_api::internal::OidcSettings;
use anabranch_api::internal::change::Change as Kind;

use super::{Draft, audit};

/// The first cluster version that stores the settings.
const STORED_SINCE_VERSION: u32 = 2;

/// Takes the brokers' `--oidc-*` flags once all have the same. One that is down counts with those that it last had,
/// unless it is drained. So the first to start after an outage changes nothing.
pub(super) fn review(draft: &mut Draft) {
    let image = draft.image();
    let brokers = image.brokers.values().filter(|broker| broker.live || !broker.draining);
    let mut flags = brokers.map(|broker| broker.details.as_ref().and_then(|details| details.oidc.as_ref()));
    let Some(wanted) = flags.next() else { return };
    let is_due = image.cluster_version() >= STORED_SINCE_VERSION
        && wanted != image.security.oidc.as_deref()
        && flags.all(|others| others == wanted);
    if is_due {
        let details = wanted.map_or_else(|| vec!["none".to_owned()], describe);
        draft.push(Kind::Oidc(wanted.cloned().unwrap_or_default()));
        audit::commit_own(draft, "SetOidcProvider", details);
    }
}

fn describe(settings: &OidcSettings) -> Vec<String> {
    vec![
        format!("issuer={}", settings.issuer),
        format!("audience={}", settings.audiences.join(",")),
        format!("jwks-url={}", settings.jwks_url),
        format!("principal-claim={}", settings.principal_claim),
        format!("groups-claim={}", settings.groups_claim),
    ]
}
