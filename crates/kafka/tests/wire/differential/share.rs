//! The steps about share groups.

use anabranch_testkit::wire::requests::batch;

use super::side::{Answer, Side, answer, sorted};
use super::step::{At, Group, ShareApi};
use crate::share::consumer::{self, ShareConsumer};

/// The default. No step sets another that is valid.
const DELIVERY_COUNT_LIMIT: i16 = 5;

impl Side<'_> {
    /// It has a connection and an id of its own, so nothing of an earlier member's is left to it.
    async fn share_consumer(&mut self, group: Group, topic: u8) -> ShareConsumer {
        let id = self.target.name("member");
        ShareConsumer::new(self.target.wire().await, self.group_id(group), &id, self.topic(topic))
    }

    pub(super) async fn share_consume(&mut self, group: Group, at: At, types: &[i8], version: i16) -> Answer {
        let mut member = self.share_consumer(group, at.topic).await;
        member.partition = at.partition;
        member.version = version;
        let joined = member.beat().await;
        if joined.error_code != 0 {
            return answer! { "error": joined.error_code };
        }
        let count = self.wire.call(12, &member.topic.metadata()).await.topics[0].partitions.len();
        member.beat_until(|assigned| assigned.len() == count).await;

        let last = member.topic.write(&mut self.wire, at.partition, batch(&["a", "b"])).await.base_offset + 1;
        // Both send a last attempt alone. Only Kafka would send the member more before it has acknowledged that one.
        let acquired =
            member.acquire_until(|offset, count| offset == last || count == DELIVERY_COUNT_LIMIT).await;
        let acquired = sorted(acquired);
        let batches =
            acquired.iter().zip(types.chunks(1).cycle()).map(|((offset, _), kind)| (*offset, *offset, kind));
        let acknowledged = member.acknowledge(&Vec::from_iter(batches)).await;
        let described = consumer::describe(&mut self.wire, &member.group).await;
        let members = described.members.iter().map(|one| (&one.client_id, &one.client_host, &one.rack_id));
        answer! {
            "error": 0,
            "interval": joined.heartbeat_interval_ms,
            "acquired": acquired,
            "acknowledged": acknowledged,
            "described": (&described.group_state, sorted(members)),
            "closed": member.close_session().await,
            "left": member.leave().await.error_code,
        }
    }

    pub(super) async fn share_session(&mut self, group: Group, requests: &[(ShareApi, i32)]) -> Answer {
        let mut member = self.share_consumer(group, 0).await;
        let mut codes = Vec::new();
        for &(api, epoch) in requests {
            member.session_epoch = epoch;
            codes.push(match api {
                ShareApi::Fetch => {
                    let request = member.fetch_request(&[]).with_topics(Vec::new()).with_max_wait_ms(0);
                    member.send_fetch(&request).await.error_code
                }
                ShareApi::Acknowledge => {
                    member.send_acknowledge(&member.acknowledge_request(&[]).with_topics(Vec::new())).await
                }
            });
        }
        answer! { "error": 0, "codes": codes }
    }

    pub(super) async fn describe_share_group(&mut self, group: Group) -> Answer {
        let group = self.group_id(group);
        let group = consumer::describe(&mut self.wire, &group).await;
        answer! { "error": group.error_code, "state": (group.group_state, group.assignor_name, group.members.len()) }
    }

    pub(super) async fn describe_share_offsets(
        &mut self,
        group: Group,
        at: Option<At>,
        version: i16,
    ) -> Answer {
        let asked = at.map(|at| (self.topic(at.topic), at.partition));
        let asked = asked.as_ref().map(|(topic, index)| (topic, *index));
        let request = consumer::describe_offsets_request(&self.group_id(group), asked);
        let group = self.wire.call(version, &request).await.groups.remove(0);
        let mut answer = answer! { "error": group.error_code };
        for topic in &group.topics {
            let name = topic.topic_name.strip_prefix(&format!("{}-", self.names.prefix)).unwrap();
            for one in &topic.partitions {
                let shown =
                    (one.start_offset, one.lag, one.leader_epoch, one.error_code, topic.topic_id.is_nil());
                answer.insert(format!("{name}-{}", one.partition_index), format!("{shown:?}"));
            }
        }
        answer
    }

    pub(super) async fn alter_share_offset(&mut self, group: Group, at: At, offset: i64) -> Answer {
        let group = self.group_id(group);
        let topic = self.topic(at.topic);
        answer! { "error": consumer::alter_offset(&mut self.wire, &group, &topic, at.partition, offset).await }
    }

    pub(super) async fn delete_share_offsets(&mut self, group: Group, topic: u8) -> Answer {
        let group = self.group_id(group);
        let topic = self.topic(topic);
        answer! { "error": consumer::delete_offsets(&mut self.wire, &group, &topic).await }
    }
}
