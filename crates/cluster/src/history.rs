//! Tells whether an image descends from one that a node has seen, and so whether the metadata has gone back.
//!
//! Versions alone cannot tell: a metadata node that is put back from an older copy uses them again. So each leader
//! adds a random id to the image with its first delta.

use anabranch_api::internal::{ImagePosition, RestoreSource};

use crate::Image;

impl Image {
    pub fn position(&self) -> ImagePosition {
        ImagePosition {
            cluster_id: self.cluster_id().to_owned(),
            version: self.version,
            leadership_id: self.leadership_at(self.version).unwrap_or(0),
        }
    }

    /// Whether this image lacks changes that its cluster had committed at `seen`.
    pub fn has_forgotten(&self, seen: &ImagePosition) -> bool {
        if seen.cluster_id != self.cluster_id() {
            return false;
        }
        let is_of_another_history = seen.leadership_id != 0
            && self.leadership_at(seen.version).is_some_and(|id| id != seen.leadership_id);
        seen.version > self.version || is_of_another_history
    }

    /// The leadership that committed `version`, if the image remembers so far back.
    fn leadership_at(&self, version: u64) -> Option<u64> {
        let leaderships = &self.cluster.as_ref()?.leaderships;
        leaderships.iter().rfind(|one| one.first_version <= version).map(|one| one.id)
    }

    /// During a restore, the backup or copy that it goes by. The first release does not record that.
    pub fn restore_source(&self) -> Option<&RestoreSource> {
        self.cluster.as_ref().filter(|_| self.is_restoring())?.restore_source.as_ref()
    }

    /// Whether a restore is under way that would take this copy of the metadata in place of what it has.
    pub fn is_restoring_older_than(&self, cluster_id: &str, copy_version: u64) -> bool {
        cluster_id == self.cluster_id()
            && self.restore_source().is_some_and(|source| source.version < copy_version)
    }
}

#[cfg(test)]
mod tests {
    use anabranch_api::internal::{ClusterInfo, Leadership};

    use super::*;

    /// Each leadership is its id and its first version.
    fn image(version: u64, leaderships: &[(u64, u64)]) -> Image {
        let leaderships = leaderships.iter().map(|&(id, first_version)| Leadership { id, first_version });
        let cluster =
            ClusterInfo { cluster_id: "c".into(), leaderships: leaderships.collect(), ..Default::default() };
        Image { version, cluster: Some(cluster), ..Image::default() }
    }

    #[test]
    fn an_image_that_went_back_is_noticed_even_after_its_version_has_caught_up() {
        let seen = image(50, &[(7, 1)]).position();
        assert!(image(40, &[(7, 1)]).has_forgotten(&seen));
        assert!(image(60, &[(7, 1), (8, 41)]).has_forgotten(&seen));
        assert!(!image(60, &[(7, 1), (8, 51)]).has_forgotten(&seen));
    }

    #[test]
    fn where_either_side_knows_no_leadership_the_versions_decide() {
        let seen = image(50, &[(7, 1)]).position();
        assert!(!image(60, &[(9, 55)]).has_forgotten(&seen));
        assert!(!image(60, &[(7, 1)]).has_forgotten(&image(50, &[]).position()));
        assert!(image(40, &[]).has_forgotten(&seen));
    }
}
