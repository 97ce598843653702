//! Makes authentication the cluster's own. One broker without `--auth` would let anybody do anything through it, so
//! once every live broker has the flag, one that lacks it is refused.

use std::collections::BTreeMap;

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{Authentication, ClusterInfo};
use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_cluster::Image;

use super::operations::refused;
use super::{Draft, restore};

/// The first cluster version that stores whether authentication is required.
const STORED_SINCE_VERSION: u32 = 2;

/// Which brokers run with `--auth`, as they said when they registered and in their heartbeats.
#[derive(Debug, Default)]
pub(super) struct AuthFlags(BTreeMap<NodeId, Report>);

#[derive(Clone, Copy, Debug)]
struct Report {
    epoch: u64,
    authenticates: bool,
}

impl AuthFlags {
    /// Refuses a broker that lacks `--auth` and needs it, and otherwise notes its flag. A node that gives no flag is
    /// a coordinator, part of `dev`, or of the first release.
    pub(super) fn admit(&mut self, image: &Image, id: NodeId, epoch: u64, flag: Option<bool>) -> Result<()> {
        let Some(authenticates) = flag else { return Ok(()) };
        if !authenticates && self.is_required(image, id) {
            let first = if is_stored(image) { "" } else { "`anabranch cluster raise-version 2` and " };
            let message = format!(
                "this cluster requires authentication, and broker {id} runs without --auth; give it --auth, or have \
                 an administrator run {first}`anabranch cluster authentication off`"
            );
            return Err(Error::new(ErrorCode::NodeRefused, message));
        }
        self.0.insert(id, Report { epoch, authenticates });
        Ok(())
    }

    /// Whether `newcomer` needs `--auth`. While nothing can be stored, that goes by the other live brokers.
    fn is_required(&self, image: &Image, newcomer: NodeId) -> bool {
        if is_stored(image) {
            return stored(image) == Authentication::Required;
        }
        // A broker that is live without the flag was let in while that was allowed, and is only sending a heartbeat.
        let is_known = self.of_live_brokers(image).any(|(id, flag)| id == newcomer && flag != Some(true));
        let mut others = self.of_live_brokers(image).filter(|(id, _)| *id != newcomer).peekable();
        !is_known && others.peek().is_some() && others.all(|(_, flag)| flag == Some(true))
    }

    /// Each live broker's flag, where it is known.
    fn of_live_brokers(&self, image: &Image) -> impl Iterator<Item = (NodeId, Option<bool>)> {
        image.brokers.iter().filter(|(_, broker)| broker.live).map(|(id, broker)| {
            let report = self.0.get(id).filter(|report| report.epoch == broker.epoch);
            (*id, report.map(|report| report.authenticates))
        })
    }

    /// Whether some broker is live, and every live one has this flag.
    fn all_have(&self, image: &Image, wanted: bool) -> bool {
        let mut flags = self.of_live_brokers(image).peekable();
        flags.peek().is_some() && flags.all(|(_, flag)| flag == Some(wanted))
    }

    /// Turns authentication on when the brokers' flags call for that. Nothing here turns it off.
    pub(super) fn review(&self, draft: &mut Draft) {
        let image = draft.image();
        // A backup may be older than the day on which it was turned on, so after a restore one broker's word is enough.
        let was_on_before_restore =
            || image.is_restoring() && self.of_live_brokers(image).any(|(_, flag)| flag == Some(true));
        let next = match stored(image) {
            _ if !is_stored(image) => return,
            Authentication::Required => return,
            _ if was_on_before_restore() => Authentication::Required,
            Authentication::Unspecified if self.all_have(image, true) => Authentication::Required,
            Authentication::TurnedOff if self.all_have(image, false) => Authentication::Unspecified,
            _ => return,
        };
        store(draft, next);
        if next == Authentication::Required {
            super::audit::commit_own(draft, "SetAuthentication", vec!["required=true".to_owned()]);
        }
    }

    /// An administrator's command.
    pub(super) fn set_required(&self, draft: &mut Draft, required: bool) -> Result<()> {
        let image = draft.image();
        if !is_stored(image) {
            return Err(refused(format!(
                "this needs cluster version {STORED_SINCE_VERSION}; run `anabranch cluster raise-version {STORED_SINCE_VERSION}` first"
            )));
        }
        if !required {
            restore::check_finished(image)?;
            store(draft, Authentication::TurnedOff);
            return Ok(());
        }
        if let Some((id, _)) = self.of_live_brokers(image).find(|(_, flag)| *flag == Some(false)) {
            return Err(refused(format!("broker {id} runs without --auth; restart it with the flag first")));
        }
        store(draft, Authentication::Required);
        Ok(())
    }
}

fn is_stored(image: &Image) -> bool {
    image.cluster_version() >= STORED_SINCE_VERSION
}

fn stored(image: &Image) -> Authentication {
    image.cluster.as_ref().map_or(Authentication::Unspecified, ClusterInfo::authentication)
}

fn store(draft: &mut Draft, authentication: Authentication) {
    assert!(is_stored(draft.image()), "the first release must be able to read a cluster at version 1");
    let mut cluster = draft.image().cluster.clone().expect("a cluster that has a version is founded");
    cluster.set_authentication(authentication);
    draft.push(Kind::Cluster(cluster));
}
