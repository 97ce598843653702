//! Who is in the quorum, and which changes to it are allowed.
//!
//! `--peers` says where nodes are, and the log says which of them vote. So `--peers` may also name non-members: nodes
//! that have yet to be added, or have been removed.

use std::collections::BTreeSet;

use super::types::Membership;

pub(crate) const SIZES: [usize; 3] = [1, 3, 5];

/// A change of the quorum that an operator asks for.
#[derive(Clone, Debug)]
pub(crate) enum Resize {
    Add(BTreeSet<u64>),
    Remove(BTreeSet<u64>),
}

#[derive(Clone, Debug)]
pub(super) struct Quorum {
    /// Those that it has once any change in progress is done. There are none before the node has joined a cluster.
    pub(super) voters: BTreeSet<u64>,
    /// Voters, and nodes that are catching up to become voters.
    members: BTreeSet<u64>,
    /// The ids in `--peers`.
    listed: BTreeSet<u64>,
}

impl Quorum {
    pub(super) fn new(membership: &Membership, listed: impl IntoIterator<Item = u64>) -> Self {
        Self {
            voters: membership.get_joint_config().last().cloned().unwrap_or_default(),
            members: membership.nodes().map(|(id, _)| *id).collect(),
            listed: listed.into_iter().collect(),
        }
    }

    /// A replacement leaves the membership without the lost node for a moment, and its size then shows that.
    fn is_whole(&self) -> bool {
        SIZES.contains(&self.voters.len())
    }

    /// The nodes in `--peers` that nobody misses.
    pub(super) fn non_members(&self) -> BTreeSet<u64> {
        if self.is_whole() { &self.listed - &self.members } else { BTreeSet::new() }
    }

    /// The other nodes in `--peers`.
    pub(super) fn expected(&self) -> BTreeSet<u64> {
        &self.listed - &self.non_members()
    }

    /// Why node `id` may not be replaced, if it may not.
    pub(super) fn check_replacement(&self, id: u64) -> Result<(), String> {
        match (self.is_whole(), self.voters.contains(&id)) {
            (true, false) => Err(format!(
                "metadata node {id} is not in the quorum, so there is nothing to replace; see `anabranch cluster \
                 add-metadata`"
            )),
            (false, true) => Err(self.half_replaced()),
            _ => Ok(()),
        }
    }

    fn half_replaced(&self) -> String {
        let missing = Vec::from_iter((&self.listed - &self.voters).iter().map(u64::to_string));
        format!("metadata node {} is half replaced; replace that one first", missing.join(" or "))
    }

    /// The voters that `resize` leads to, or why it is refused.
    pub(super) fn after(&self, resize: &Resize) -> Result<BTreeSet<u64>, String> {
        let voters = match resize {
            Resize::Add(_) if !self.is_whole() => return Err(self.half_replaced()),
            Resize::Add(ids) => &self.voters | ids,
            // A node that is listed may have been removed by an earlier try.
            Resize::Remove(ids) => {
                match ids.iter().find(|id| !self.members.contains(id) && !self.listed.contains(id)) {
                    Some(id) => {
                        return Err(format!(
                            "there is no node {id}; the quorum has nodes {}",
                            listing(&self.voters)
                        ));
                    }
                    None => &self.voters - ids,
                }
            }
        };
        if !SIZES.contains(&voters.len()) {
            return Err(format!(
                "the quorum has nodes {}, and would have {} nodes; it must have 1, 3 or 5, so name two nodes at a time",
                listing(&self.voters),
                voters.len()
            ));
        }
        Ok(voters)
    }
}

pub(super) fn listing<'a>(ids: impl IntoIterator<Item = &'a u64>) -> String {
    Vec::from_iter(ids.into_iter().map(u64::to_string)).join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quorum(voters: &[u64], learners: &[u64]) -> Quorum {
        let voters = BTreeSet::from_iter(voters.iter().copied());
        let members = voters.iter().chain(learners).copied().collect();
        Quorum { voters, members, listed: (1..=5).collect() }
    }

    #[test]
    fn a_quorum_only_ever_gets_one_three_or_five_voters() {
        let three = quorum(&[1, 2, 3], &[]);
        assert_eq!(three.after(&Resize::Add([3, 4, 5].into())), Ok((1..=5).collect()));
        assert_eq!(three.after(&Resize::Remove([1, 2, 5].into())), Ok([3].into()));
        assert!(three.after(&Resize::Remove([8, 9].into())).unwrap_err().contains("there is no node 8"));
        for resize in [
            Resize::Add([4].into()),
            Resize::Add([4, 5, 6, 7].into()),
            Resize::Remove([1].into()),
            Resize::Remove([1, 2, 3].into()),
        ] {
            assert!(three.after(&resize).unwrap_err().contains("must have 1, 3 or 5"), "{resize:?}");
        }
    }

    #[test]
    fn a_replacement_brings_in_only_a_voter_or_the_node_that_is_half_replaced() {
        let growing = quorum(&[1, 2, 3], &[4]);
        assert_eq!(growing.non_members(), [5].into());
        assert_eq!(growing.check_replacement(3), Ok(()));
        for id in [4, 5] {
            assert!(growing.check_replacement(id).unwrap_err().contains("not in the quorum"));
        }

        let half_replaced = quorum(&[1, 2, 4, 5], &[]);
        assert!(half_replaced.non_members().is_empty());
        assert_eq!(half_replaced.check_replacement(3), Ok(()));
        assert!(half_replaced.check_replacement(2).unwrap_err().contains("node 3 is half replaced"));
        assert!(half_replaced.after(&Resize::Add([3].into())).unwrap_err().contains("half replaced"));
        assert_eq!(half_replaced.after(&Resize::Remove([3, 5].into())), Ok([1, 2, 4].into()));
    }
}
