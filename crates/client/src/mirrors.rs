//! The admin calls on mirrors.

use anabranch_api::v1::mirror_service_client::MirrorServiceClient;
use anabranch_api::{Result, message, v1};
use anabranch_transport::sized;

use crate::routing::unique_id;
use crate::{Client, Mirror, MirrorStatus, PromotionStep, ReturnedGroup, ScramMechanism, Tls};

/// Makes one call on any broker, with retries.
macro_rules! mirror_call {
    ($client:expr, $method:ident, $request:ident { $($fields:tt)* }) => {{
        let request = &message!(v1::$request { $($fields)* });
        let call = |channel| async move {
            sized!(MirrorServiceClient::new(channel)).$method($client.request(request.clone())).await
        };
        $client.call(call).await
    }};
}

/// How the brokers reach the cluster that a mirror copies. They keep all of it, and never give a secret back.
#[derive(Clone, Debug)]
#[must_use]
pub struct MirrorSource(v1::MirrorSource);

impl MirrorSource {
    /// `HOST:PORT`, with commas between several.
    pub fn new(bootstrap_servers: impl Into<String>) -> Self {
        Self(message!(v1::MirrorSource { bootstrap_servers: bootstrap_servers.into() }))
    }

    /// Connects over TLS. The default is plaintext.
    pub fn tls(mut self, tls: Tls) -> Self {
        self.0.tls = Some(tls.into_message());
        self
    }

    /// Logs in with SASL's PLAIN mechanism.
    pub fn credentials(self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.scram_credentials(ScramMechanism::Unspecified, user, password)
    }

    /// Logs in with SCRAM.
    pub fn scram_credentials(
        mut self,
        mechanism: ScramMechanism,
        user: impl Into<String>,
        password: impl Into<String>,
    ) -> Self {
        let scram = mechanism.into();
        self.0.login =
            Some(message!(v1::MirrorLogin { user: user.into(), password: password.into(), scram }));
        self
    }
}

/// What a mirror copies, and how. Patterns are in RE2's syntax, and match whole names.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct MirrorSettings(v1::MirrorSettings);

impl MirrorSettings {
    /// Settings that change nothing. A new mirror needs [`topics`](Self::topics).
    pub fn new() -> Self {
        Self::default()
    }

    /// The topics to copy, those that are created later too.
    pub fn topics(mut self, pattern: impl Into<String>) -> Self {
        self.0.topics = Some(pattern.into());
        self
    }

    /// Those of them to leave out.
    pub fn exclude_topics(mut self, pattern: impl Into<String>) -> Self {
        self.0.exclude_topics = Some(pattern.into());
        self
    }

    /// The groups whose offsets follow the source. The default is all, and the empty pattern is none.
    pub fn groups(mut self, pattern: impl Into<String>) -> Self {
        self.0.groups = Some(pattern.into());
        self
    }

    /// Whether to copy the ACLs on those topics and groups, and on transactional ids. By default they are not.
    pub fn acls(mut self, copies: bool) -> Self {
        self.0.acls = Some(copies);
        self
    }

    /// Caps the rate of the whole mirror. 0, the default, is no limit.
    pub fn max_bytes_per_second(mut self, rate: u64) -> Self {
        self.0.max_bytes_per_second = Some(rate.try_into().unwrap_or(i64::MAX));
        self
    }

    /// For the topics that the mirror creates. The default is the cluster's.
    pub fn replication_factor(mut self, factor: i32) -> Self {
        self.0.replication_factor = Some(factor);
        self
    }
}

/// Which topics of a mirror are to take writes, and what to wait for.
#[derive(Clone, Debug)]
#[must_use]
pub struct Promotion(v1::PromoteMirrorRequest);

impl Promotion {
    /// All of the mirror's topics, once the source has no writer, open transaction or live group on them.
    pub fn of(mirror: impl Into<String>) -> Self {
        Self(message!(v1::PromoteMirrorRequest { name: mirror.into() }))
    }

    /// Only the topics that match.
    pub fn topics(mut self, pattern: impl Into<String>) -> Self {
        self.0.topics = pattern.into();
        self
    }

    /// For a source that is gone: waits for nothing there, and aborts the transactions that are open in the copy.
    pub fn force(mut self, force: bool) -> Self {
        self.0.force = force;
        self
    }

    /// Does not wait for the groups that still read at the source.
    pub fn ignore_live_groups(mut self, ignore: bool) -> Self {
        self.0.ignore_live_groups = ignore;
        self
    }
}

impl Client {
    /// Starts to copy topics and groups' offsets from another cluster, with the same offsets.
    ///
    /// ```no_run
    /// use anabranch_client::{Client, MirrorSettings, MirrorSource, Promotion};
    ///
    /// # async fn example(client: Client) -> anabranch_client::Result<()> {
    /// let settings = MirrorSettings::new().topics("orders.*");
    /// client.create_mirror("old", MirrorSource::new("kafka:9092"), settings).await?;
    ///
    /// // Later, once the programs that use Kafka have been told to stop:
    /// while let [first, ..] = &client.promote_mirror(Promotion::of("old")).await?.waits_for[..] {
    ///     println!("waiting for {first}");
    ///     tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn create_mirror(
        &self,
        name: &str,
        source: MirrorSource,
        settings: MirrorSettings,
    ) -> Result<Mirror> {
        let name = name.to_owned();
        let source = Some(source.0);
        let settings = Some(settings.0);
        let created = mirror_call!(
            self,
            create_mirror,
            CreateMirrorRequest { name, source, settings, request_id: unique_id() }
        );
        Ok(created?.mirror.unwrap_or_default())
    }

    /// Every mirror, in order of name.
    pub async fn list_mirrors(&self) -> Result<Vec<Mirror>> {
        Ok(mirror_call!(self, list_mirrors, ListMirrorsRequest {})?.mirrors)
    }

    /// How far a mirror's topics and groups have got, and what is wrong.
    pub async fn mirror_status(&self, name: &str) -> Result<MirrorStatus> {
        mirror_call!(self, describe_mirror, DescribeMirrorRequest { name: name.to_owned() })
    }

    /// As [`mirror_status`](Self::mirror_status), with every partition.
    pub async fn mirror_status_by_partition(&self, name: &str) -> Result<MirrorStatus> {
        mirror_call!(
            self,
            describe_mirror,
            DescribeMirrorRequest { name: name.to_owned(), with_partitions: true }
        )
    }

    /// Changes the settings that are given. A `source` replaces the whole of the present one.
    pub async fn alter_mirror(
        &self,
        name: &str,
        source: Option<MirrorSource>,
        settings: MirrorSettings,
    ) -> Result<Mirror> {
        let name = name.to_owned();
        let source = source.map(|source| source.0);
        let altered =
            mirror_call!(self, alter_mirror, AlterMirrorRequest { name, source, settings: Some(settings.0) });
        Ok(altered?.mirror.unwrap_or_default())
    }

    /// Stops copying records, topics, configs and ACLs.
    pub async fn pause_mirror(&self, name: &str) -> Result<()> {
        mirror_call!(self, pause_mirror, PauseMirrorRequest { name: name.to_owned() }).map(drop)
    }

    /// Ends a pause, and tries the stopped topics again.
    pub async fn resume_mirror(&self, name: &str) -> Result<()> {
        mirror_call!(self, resume_mirror, ResumeMirrorRequest { name: name.to_owned() }).map(drop)
    }

    /// Takes one step towards making topics writable. Repeat it until the step waits for nothing.
    pub async fn promote_mirror(&self, promotion: Promotion) -> Result<PromotionStep> {
        let v1::PromoteMirrorRequest { name, topics, force, ignore_live_groups, .. } = promotion.0;
        mirror_call!(self, promote_mirror, PromoteMirrorRequest { name, topics, force, ignore_live_groups })
    }

    /// Writes to the source what a group has committed here, so that it can go on there. It must have no members.
    pub async fn return_group(&self, mirror: &str, group: &str) -> Result<ReturnedGroup> {
        mirror_call!(
            self,
            return_group,
            ReturnGroupRequest { name: mirror.to_owned(), group: group.to_owned() }
        )
    }

    /// Promoted topics stay. The others go too with `delete_topics`, and otherwise prevent it.
    pub async fn delete_mirror(&self, name: &str, delete_topics: bool) -> Result<()> {
        let name = name.to_owned();
        mirror_call!(
            self,
            delete_mirror,
            DeleteMirrorRequest { name, delete_topics, request_id: unique_id() }
        )
        .map(drop)
    }
}
