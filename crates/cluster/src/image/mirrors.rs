//! Mirrors, and the topics that they copy.

use std::sync::Arc;

use anabranch_api::internal::{MirrorInfo, MirrorPhase, TopicMirror};
use anabranch_api::{Error, ErrorCode, Result, TopicId, v1};

use super::{Image, Topic};
use crate::names;
use crate::pattern::Pattern;

const MAX_PATTERN_BYTES: usize = 64 << 10;

/// `MirrorInfo` in `cluster.proto` describes it.
#[derive(Clone, Debug)]
pub struct Mirror {
    pub info: MirrorInfo,
    topics: Pattern,
    excluded_topics: Pattern,
    groups: Pattern,
}

impl PartialEq for Mirror {
    fn eq(&self, other: &Self) -> bool {
        self.info == other.info
    }
}

impl Mirror {
    /// Fills in the settings' defaults, and checks them.
    pub fn new(mut info: MirrorInfo) -> Result<Self> {
        let invalid = |message: &str| Err(Error::new(ErrorCode::InvalidRequest, message));
        if names::check_topic(&info.name).is_err() {
            return invalid("a mirror's name has 1 to 249 of the characters a-z, A-Z, 0-9, '.', '_' and '-'");
        }
        let settings = info.settings.get_or_insert_default();
        settings.groups.get_or_insert_with(|| ".*".to_owned());
        if settings.topics().is_empty() {
            return invalid("a mirror needs a pattern for its topics");
        }
        if settings.topics().len() + settings.exclude_topics().len() + settings.groups().len()
            > MAX_PATTERN_BYTES
        {
            return invalid("a mirror's patterns may have at most 64 KiB in all");
        }
        if settings.max_bytes_per_second() < 0 || settings.replication_factor() < 0 {
            return invalid("neither a mirror's rate nor its replication factor may be negative");
        }
        Ok(Self {
            topics: Pattern::for_topics(settings.topics())?,
            excluded_topics: Pattern::for_topics(settings.exclude_topics())?,
            groups: Pattern::for_ids(settings.groups())?,
            info,
        })
    }

    /// The same mirror, with `source` and those of `changes` that are present.
    pub fn altered(&self, source: Option<v1::MirrorSource>, changes: v1::MirrorSettings) -> Result<Self> {
        let old = self.settings().clone();
        let settings = v1::MirrorSettings {
            topics: changes.topics.or(old.topics),
            exclude_topics: changes.exclude_topics.or(old.exclude_topics),
            groups: changes.groups.or(old.groups),
            acls: changes.acls.or(old.acls),
            max_bytes_per_second: changes.max_bytes_per_second.or(old.max_bytes_per_second),
            replication_factor: changes.replication_factor.or(old.replication_factor),
        };
        let source = source.or_else(|| self.info.source.clone());
        Self::new(MirrorInfo { source, settings: Some(settings), ..self.info.clone() })
    }

    pub fn name(&self) -> &str {
        &self.info.name
    }

    pub fn settings(&self) -> &v1::MirrorSettings {
        self.info.settings.as_ref().expect("the defaults were filled in")
    }

    /// Whether it would copy a topic of this name, if the source had one.
    pub fn takes_topic(&self, name: &str) -> bool {
        !self.info.promoted
            && !names::is_internal_topic(name)
            && self.topics.matches(name)
            && !self.excluded_topics.matches(name)
    }

    pub fn takes_group(&self, group: &str) -> bool {
        names::check_group(group).is_ok() && self.groups.matches(group)
    }
}

impl Topic {
    /// Its link to the source, until it is promoted. It takes no client's writes meanwhile.
    pub fn mirrored(&self) -> Option<&TopicMirror> {
        self.mirror.as_deref().filter(|link| link.phase() != MirrorPhase::Promoted)
    }

    /// Its link to the source, until its promotion begins.
    pub fn followed(&self) -> Option<&TopicMirror> {
        self.mirror.as_deref().filter(|link| link.phase() == MirrorPhase::Unspecified)
    }

    /// Fails if it is mirrored. `action` is a clause such as "takes no writes".
    pub fn refuse_mirrored(&self, action: &str) -> Result<()> {
        self.mirrored().map_or(Ok(()), |link| Err(mirror_refusal(&self.name, link, action)))
    }
}

/// The error for what a mirrored topic does not allow.
pub fn mirror_refusal(topic: &str, link: &TopicMirror, action: &str) -> Error {
    let mirror = &link.mirror;
    let message = format!(
        "topic {topic:?} is copied by the mirror {mirror:?}, and {action} until `anabranch mirror promote {mirror}`"
    );
    Error::new(ErrorCode::NotAllowed, message)
}

impl Image {
    pub fn require_mirror(&self, name: &str) -> Result<&Arc<Mirror>> {
        let unknown = || Error::new(ErrorCode::UnknownMirror, format!("there is no mirror {name:?}"));
        self.mirrors.get(name).ok_or_else(unknown)
    }

    /// The topics that a mirror has created, promoted or not.
    pub fn topics_of_mirror(&self, mirror: &str) -> impl Iterator<Item = &Arc<Topic>> {
        let all = (mirror.to_owned(), TopicId([0; 16]))..=(mirror.to_owned(), TopicId([u8::MAX; 16]));
        self.mirrored_topics.range(all).map(|(_, id)| &self.topics[id])
    }

    /// The mirror from whose source a group gets its offsets for a topic, unless it has read that here.
    pub fn mirror_of_offsets(&self, group: &str, topic: &Topic) -> Option<&Arc<Mirror>> {
        let link = topic.followed().filter(|link| link.stopped.is_empty())?;
        self.mirrors.get(&link.mirror).filter(|mirror| mirror.takes_group(group))
    }

    /// Keeps the index of mirrored topics. Call it with each topic before and after a change.
    pub(super) fn index_mirrored(&mut self, id: TopicId, is_present: bool) {
        let Some(link) = self.topics.get(&id).and_then(|topic| topic.mirror.as_ref()) else { return };
        let key = (link.mirror.clone(), id);
        if is_present {
            self.mirrored_topics.insert(key);
        } else {
            self.mirrored_topics.remove(&key);
        }
    }
}
