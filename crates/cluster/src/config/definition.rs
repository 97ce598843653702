//! What is known of one config: its names, its values, and where it may be set.

use super::kind::Kind;

/// What may have its own value for a cluster config, and under which name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Topic(&'static str),
    Group(&'static str),
    ClusterOnly,
}

/// Another of Kafka's names for a cluster config, and how many of the config's units make one of this name's.
pub(super) type Spelling = (&'static str, i64);

pub(super) struct Definition {
    pub(super) owner: Owner,
    pub(super) cluster_name: &'static str,
    /// Of several names that are set together, the config's own wins, and then the earlier of these.
    pub(super) other_spellings: &'static [Spelling],
    pub(super) default: &'static str,
    pub(super) kind: Kind,
    pub(super) documentation: &'static str,
    /// One broker may have its own value.
    pub(super) is_per_broker: bool,
    /// It is described only where it is set.
    pub(super) is_hidden: bool,
    /// Whether the first release would ignore or misread a value, which then waits for cluster version 2.
    pub(super) is_new: fn(&str) -> bool,
}

pub(super) const fn cluster(cluster_name: &'static str, default: &'static str, kind: Kind) -> Definition {
    Definition {
        owner: Owner::ClusterOnly,
        cluster_name,
        other_spellings: &[],
        default,
        kind,
        documentation: "",
        is_per_broker: false,
        is_hidden: false,
        is_new: |_| false,
    }
}

pub(super) const fn topic(
    name: &'static str,
    cluster_name: &'static str,
    default: &'static str,
    kind: Kind,
) -> Definition {
    Definition { owner: Owner::Topic(name), is_per_broker: true, ..cluster(cluster_name, default, kind) }
}

pub(super) const fn group(
    name: &'static str,
    cluster_name: &'static str,
    default: &'static str,
    kind: Kind,
) -> Definition {
    Definition { owner: Owner::Group(name), ..cluster(cluster_name, default, kind) }
}

/// A broker config that sizes Kafka's threads and buffers, which have no counterpart here.
pub(super) const fn tuning(name: &'static str, default: &'static str, kind: Kind) -> Definition {
    cluster(name, default, kind).per_broker().hidden().inert()
}

impl Definition {
    pub(super) const fn doc(self, documentation: &'static str) -> Self {
        Self { documentation, ..self }
    }

    pub(super) const fn inert(self) -> Self {
        self.doc("It is stored, and has no effect in Anabranch.")
    }

    pub(super) const fn hidden(self) -> Self {
        Self { is_hidden: true, ..self }
    }

    pub(super) const fn per_broker(self) -> Self {
        Self { is_per_broker: true, ..self }
    }

    /// It decides which records every replica keeps, so all brokers must have the same value.
    pub(super) const fn cluster_wide(self) -> Self {
        Self { is_per_broker: false, ..self }
    }

    pub(super) const fn also(self, other_spellings: &'static [Spelling]) -> Self {
        Self { other_spellings, ..self }
    }

    pub(super) const fn new_if(self, is_new: fn(&str) -> bool) -> Self {
        Self { is_new, ..self }
    }

    /// Its name on a topic or a group, or else on the cluster.
    pub(super) fn name(&self) -> &'static str {
        match self.owner {
            Owner::Topic(name) | Owner::Group(name) => name,
            Owner::ClusterOnly => self.cluster_name,
        }
    }

    /// Every name that it has on the cluster or a broker, in order of precedence.
    pub(super) fn spellings(&self) -> impl Iterator<Item = Spelling> + use<> {
        std::iter::once((self.cluster_name, 1)).chain(self.other_spellings.iter().copied())
    }
}
