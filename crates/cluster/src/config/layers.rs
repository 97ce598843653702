//! The places that may give a config its value, and which of them wins.

use std::borrow::Cow;
use std::str::FromStr;

use anabranch_api::NodeId;
use anabranch_api::v1::ConfigSource;

use super::Values;
use super::definition::Definition;
use super::table::DEFINITIONS;
use crate::Image;
use crate::image::Topic;

static NONE: Values = Values::new();

#[derive(Clone, Copy, Debug)]
pub(super) struct Layers<'a> {
    /// The topic's or the group's.
    own: &'a Values,
    own_source: ConfigSource,
    broker: &'a Values,
    cluster: &'a Values,
}

/// One place's value for a config.
#[derive(Clone, Copy, Debug)]
pub(super) struct Setting<'a> {
    pub(super) name: &'static str,
    pub(super) value: &'a str,
    pub(super) source: ConfigSource,
    /// How many of the config's units make one of this value's.
    pub(super) scale: i64,
}

impl<'a> Setting<'a> {
    /// The value in the config's own unit. -1, which stands for no limit, stays -1.
    pub(super) fn scaled(&self) -> Cow<'a, str> {
        match self.value.trim().parse::<i64>() {
            Ok(count) if self.scale > 1 && count > 0 => count.saturating_mul(self.scale).to_string().into(),
            _ => self.value.into(),
        }
    }
}

impl<'a> Layers<'a> {
    pub(super) fn of_cluster(image: &'a Image) -> Self {
        Self { own: &NONE, own_source: ConfigSource::Unspecified, broker: &NONE, cluster: &image.settings }
    }

    pub(super) fn of_broker(image: &'a Image, broker: Option<NodeId>) -> Self {
        let broker = broker.and_then(|id| image.broker_configs.get(&id)).map_or(&NONE, |values| values);
        Self { broker, ..Self::of_cluster(image) }
    }

    /// Nothing that is set on the cluster or a broker reaches an internal topic.
    pub(super) fn of_topic(image: &'a Image, broker: Option<NodeId>, topic: &'a Topic) -> Self {
        let layers =
            Self { own: &topic.configs, own_source: ConfigSource::Topic, ..Self::of_broker(image, broker) };
        if topic.internal { Self { broker: &NONE, cluster: &NONE, ..layers } } else { layers }
    }

    pub(super) fn of_group(image: &'a Image, group: &str) -> Self {
        let own = image.group_configs.get(group).map_or(&NONE, |values| values);
        Self { own, own_source: ConfigSource::Group, ..Self::of_cluster(image) }
    }

    /// The one in force comes first. The default is always there, and last.
    pub(super) fn settings(self, definition: &'static Definition) -> impl Iterator<Item = Setting<'a>> {
        let find = |values: &'a Values, source, (name, scale): (&'static str, i64)| {
            Some(Setting { name, value: values.get(name)?, source, scale })
        };
        let spelled_in = move |values, source| {
            definition.spellings().filter_map(move |spelling| find(values, source, spelling))
        };
        let default = Setting {
            name: definition.cluster_name,
            value: definition.default,
            source: ConfigSource::Default,
            scale: 1,
        };
        (find(self.own, self.own_source, (definition.name(), 1)).into_iter())
            .chain(spelled_in(self.broker, ConfigSource::Broker))
            .chain(spelled_in(self.cluster, ConfigSource::Cluster))
            .chain([default])
    }

    fn settings_named(self, name: &str) -> impl Iterator<Item = Setting<'a>> + use<'a> {
        let definition = DEFINITIONS.iter().find(|definition| definition.name() == name);
        self.settings(definition.expect("the config is in the table"))
    }

    pub(super) fn get<T: FromStr>(self, name: &str) -> T {
        let parsed =
            self.settings_named(name).find_map(|one| one.scaled().trim().to_lowercase().parse().ok());
        parsed.expect("the default has the config's type")
    }

    /// The value as it was written.
    pub(super) fn get_text(self, name: &str) -> &'a str {
        self.settings_named(name).next().expect("every config has a default").value
    }

    /// Absent if only the default gives it a value.
    pub(super) fn get_if_set<T: FromStr>(self, name: &str) -> Option<T> {
        self.settings_named(name).any(|one| one.source != ConfigSource::Default).then(|| self.get(name))
    }

    /// A number for which a negative one stands for none.
    pub(super) fn get_optional<T: TryFrom<i64>>(self, name: &str) -> Option<T> {
        Some(self.get::<i64>(name)).filter(|value| *value >= 0).and_then(|value| value.try_into().ok())
    }
}
