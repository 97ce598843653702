//! Access checks as operations make them: on one resource, on the topics in a request, and on a call that outlives
//! the image that it began under.

use anabranch_api::internal::alter_request::Request as Alteration;
use anabranch_api::{Error, Result, TopicId};
use anabranch_cluster::config::LANES_OF;
use anabranch_cluster::security::{Operation, Resource};
use anabranch_cluster::{Caller, Image};

use super::hidden_names::may_describe;
use super::{Gateway, guarded_by};

impl Gateway {
    /// Fails unless the caller may do this, and records a denial. To leave something out of a list, ask
    /// [`allows`](Self::allows).
    pub fn authorize(&self, caller: &Caller, operation: Operation, resource: Resource<'_>) -> Result<()> {
        if caller.is_unchecked() {
            Ok(())
        } else {
            self.authorize_in(&self.broker.image(), caller, operation, resource)
        }
    }

    /// As [`authorize`](Self::authorize), for many checks against one image.
    pub fn authorize_in(
        &self,
        image: &Image,
        caller: &Caller,
        operation: Operation,
        resource: Resource<'_>,
    ) -> Result<()> {
        self.admission.audit_trail.authorize(image, caller, operation, resource)
    }

    pub fn allows(&self, caller: &Caller, operation: Operation, resource: Resource<'_>) -> bool {
        caller.is_unchecked() || self.broker.image().allows(caller, operation, resource)
    }

    pub(super) fn authorize_topics<'a>(
        &self,
        caller: &Caller,
        operation: Operation,
        topics: impl IntoIterator<Item = &'a String>,
    ) -> Result<()> {
        topics.into_iter().try_for_each(|topic| self.authorize(caller, operation, Resource::Topic(topic)))
    }

    /// False for an id that the image lacks, since that has no name to check.
    pub(super) fn denies_topic_id(&self, caller: &Caller, operation: Operation, topic: TopicId) -> bool {
        let image = self.broker.image();
        image
            .topics
            .get(&topic)
            .is_some_and(|topic| !image.allows(caller, operation, Resource::Topic(&topic.name)))
    }

    /// Takes out the items whose topics the caller may not touch, and returns each with its place and the error.
    pub fn take_refused<T>(
        &self,
        caller: &Caller,
        operation: Operation,
        items: &mut Vec<T>,
        topic_of: impl Fn(&T) -> &str,
    ) -> Vec<(usize, T, Error)> {
        let mut refused = Vec::new();
        if caller.is_unchecked() {
            return refused;
        }
        let image = self.broker.image();
        for (place, item) in std::mem::take(items).into_iter().enumerate() {
            match self.authorize_in(&image, caller, operation, Resource::Topic(topic_of(&item))) {
                Ok(()) => items.push(item),
                Err(error) => refused.push((place, item, error)),
            }
        }
        refused
    }

    /// Drops the items about topics that the caller may not know of, and says whether there were any.
    pub(super) fn keep_visible<T>(
        &self,
        caller: &Caller,
        items: &mut Vec<T>,
        topic_of: impl Fn(&T) -> &str,
    ) -> bool {
        let count = items.len();
        if !caller.is_unchecked() {
            let image = self.broker.image();
            items.retain(|item| may_describe(&image, caller, topic_of(item)));
        }
        items.len() < count
    }

    pub(super) fn authorize_alteration(&self, caller: &Caller, alteration: &Alteration) -> Result<()> {
        let (operation, resource) = match alteration {
            Alteration::CreateTopic(request) => {
                let source = request.lanes.as_ref().map(|view| &view.source).into_iter();
                for source in source.chain(request.configs.get(LANES_OF)) {
                    self.authorize(caller, Operation::Describe, Resource::Topic(source.trim()))?;
                }
                if self.allows(caller, Operation::Create, Resource::Cluster) {
                    return Ok(());
                }
                (Operation::Create, Resource::Topic(&request.name))
            }
            Alteration::DeleteTopic(request) => (Operation::Delete, Resource::Topic(&request.name)),
            Alteration::AddPartitions(request) => (Operation::Alter, Resource::Topic(&request.topic)),
            Alteration::AlterConfigs(request) => (Operation::AlterConfigs, guarded_by(&request.resource)),
            Alteration::EditUser(_)
            | Alteration::EditAcls(_)
            | Alteration::SetAuthentication(_)
            | Alteration::EditMirror(_) => (Operation::Alter, Resource::Cluster),
            Alteration::EditQuota(_) => (Operation::AlterConfigs, Resource::Cluster),
        };
        self.authorize(caller, operation, resource)
    }

    /// Resolves with the first error that `check` finds in an image.
    pub(super) fn until_refused<F: Fn(&Image) -> Result<()>>(
        &self,
        check: F,
    ) -> impl Future<Output = Error> + use<F> {
        let broker = self.broker.clone();
        async move {
            loop {
                let image = broker.image_where(|image| check(image).is_err()).await;
                if let Err(error) = image.and_then(|image| check(&image)) {
                    return error;
                }
            }
        }
    }
}
