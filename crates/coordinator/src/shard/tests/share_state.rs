//! What leaders store of a share group's progress, and what fences them.

use anabranch_api::internal::{
    AlterShareOffsetsRequest, DeleteShareOffsetsRequest, LoadShareStateRequest, LoadShareStateResponse,
    ShareSummary, WriteShareStateRequest,
};
use anabranch_api::v1::offset_reset::Target;
use anabranch_api::v1::{DeleteOffsetsRequest, OffsetReset, ResetOffsetsRequest, TopicPartitions};
use bytes::Bytes;

use super::*;

/// A leader's view of one partition of topic `t`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Writer {
    pub(super) id: u64,
    pub(super) partition: PartitionId,
    pub(super) leader_epoch: i32,
}

impl Rig {
    pub(super) fn writer(&self, id: u64, index: i32) -> Writer {
        Writer { id, partition: PartitionId::new(self.image.topic_ids["t"], index), leader_epoch: 0 }
    }

    pub(super) fn load(&mut self, writer: Writer) -> Result<LoadShareStateResponse, ErrorCode> {
        let request = LoadShareStateRequest {
            group: GROUP.into(),
            partition: Some(writer.partition.into()),
            leader_epoch: writer.leader_epoch,
            writer_id: writer.id,
        };
        self.with(|shard, now| shard.load_share_state(&request, now)).map_err(|error| error.code())
    }

    pub(super) fn store(
        &mut self,
        writer: Writer,
        sequence: u64,
        start_offset: i64,
        chunks: &[(i64, &'static str)],
    ) -> Result<(), ErrorCode> {
        let request = WriteShareStateRequest {
            group: GROUP.into(),
            partition: Some(writer.partition.into()),
            writer_id: writer.id,
            sequence,
            summary: Some(ShareSummary { start_offset, in_flight: 2, ..Default::default() }),
            chunks: chunks.iter().map(|(index, chunk)| (*index, Bytes::from(*chunk))).collect(),
        };
        self.with(|shard, now| shard.write_share_state(request, now)).map_err(|error| error.code())
    }

    pub(super) fn alter_start(&mut self, partition: i32, offset: i64) -> Result<(), ErrorCode> {
        let request = AlterShareOffsetsRequest {
            group: GROUP.into(),
            offsets: commit("", 0, "t", partition, offset).offsets,
        };
        let response =
            self.with(|shard, now| shard.alter_share_offsets(&request, now)).map_err(|error| error.code())?;
        response.get_refused(0).map_or(Ok(()), Err)
    }

    fn start_offsets(&self) -> Vec<Option<i64>> {
        self.describe().partitions.iter().map(|row| row.committed_offset).collect()
    }

    /// A group that has no members, and whose writer has stored offset 7 and a chunk in the first of two partitions.
    fn with_progress() -> (Self, Writer) {
        let mut rig = Self::for_share_groups(&[("t", 2)]);
        rig.share_join("a", &["t"]);
        rig.share_leave("a");
        let writer = rig.writer(1, 0);
        assert_eq!(rig.load(writer), Ok(LoadShareStateResponse::default()));
        rig.store(writer, 1, 7, &[(0, "x")]).unwrap();
        (rig, writer)
    }

    /// Resets topic `t`, whose logs hold offsets 0 to 20.
    fn reset_share(&mut self, target: Target) -> Result<(), ErrorCode> {
        let partitions = Some(TopicPartitions { topic: "t".into(), partitions: Vec::new() });
        let resets = vec![OffsetReset { partitions, target: Some(target) }];
        let request = ResetOffsetsRequest { group: GROUP.into(), resets, share: true, ..Default::default() };
        let plan = self.with(|shard, now| shard.plan_reset(&request, now)).map_err(|error| error.code())?;
        let ResetPlan::Inspect(asked) = plan else { panic!("the reset has no request id") };
        let log = PartitionOffsets { end: 20, ..Default::default() };
        let answered = asked.into_iter().map(|inspection| (inspection, log.clone())).collect();
        self.with(|shard, now| shard.reset(&request, answered, now)).map(drop).map_err(|error| error.code())
    }
}

#[test]
fn a_load_returns_what_was_stored_and_fences_the_earlier_writer() {
    let (mut rig, old) = Rig::with_progress();
    rig.store(old, 2, 8, &[(0, ""), (3, "y")]).unwrap();
    rig.fail_over();
    rig.store(old, 3, 9, &[(4, "z")]).unwrap();

    let loaded = rig.load(Writer { id: 2, ..old }).unwrap();
    assert_eq!(loaded.summary.unwrap().start_offset, 9);
    assert_eq!(loaded.chunks, [(3, "y".into()), (4, "z".into())].into());
    assert_eq!(rig.store(old, 4, 10, &[]), Err(ErrorCode::WriterFenced));
}

#[test]
fn a_late_write_changes_nothing_but_still_waits_for_an_append() {
    let (mut rig, writer) = Rig::with_progress();
    let written = rig.log.len();
    assert_eq!(rig.store(writer, 1, 3, &[(0, "")]), Ok(()));
    assert_eq!(rig.log[written..], [Record::probe()]);
    assert_eq!(rig.start_offsets(), [Some(7), None]);
}

#[test]
fn a_leader_epoch_below_the_stored_one_or_the_images_may_not_load() {
    let (mut rig, writer) = Rig::with_progress();
    let in_flight = |rig: &Rig| rig.describe().partitions[0].queue.as_ref().unwrap().in_flight;
    assert_eq!(in_flight(&rig), 2);
    let topic = Arc::make_mut(rig.image.topics.get_mut(&writer.partition.topic).unwrap());
    topic.partitions =
        std::iter::repeat_n(image::Partition { leader_epoch: 1, ..Default::default() }, 2).collect();
    rig.publish();
    assert_eq!(in_flight(&rig), 0, "the locks went with the old leader");
    assert_eq!(rig.load(Writer { id: 2, ..writer }), Err(ErrorCode::WriterFenced));

    assert!(rig.load(Writer { id: 3, leader_epoch: 5, ..writer }).is_ok());
    rig.alter_start(0, 0).unwrap();
    assert_eq!(rig.load(Writer { id: 4, leader_epoch: 4, ..writer }), Err(ErrorCode::WriterFenced));
}

#[test]
fn a_partition_that_is_added_later_begins_at_its_first_record() {
    let (mut rig, _) = Rig::with_progress();
    assert_eq!(rig.load(rig.writer(2, 2)), Err(ErrorCode::CoordinatorLoading));
    rig.put_topic("t", 3);
    assert_eq!(rig.load(rig.writer(2, 1)).unwrap().summary, None);
    assert_eq!(rig.load(rig.writer(2, 2)).unwrap().summary, Some(ShareSummary::default()));
}

#[test]
fn altering_an_offset_needs_an_empty_group_and_fences_the_writer() {
    let (mut rig, writer) = Rig::with_progress();
    rig.share_join("a", &["t"]);
    assert_eq!(rig.alter_start(0, 3), Err(ErrorCode::GroupNotEmpty));
    assert_eq!(rig.reset_share(Target::Offset(3)), Err(ErrorCode::GroupNotEmpty));
    rig.share_leave("a");
    assert_eq!(rig.alter_start(2, 3), Err(ErrorCode::UnknownPartition));
    assert_eq!(rig.alter_start(0, 3), Ok(()));

    assert_eq!(rig.store(writer, 2, 8, &[]), Err(ErrorCode::WriterFenced));
    let summary = Some(ShareSummary { start_offset: 3, end_offset: 3, ..Default::default() });
    assert_eq!(
        rig.load(Writer { id: 2, ..writer }),
        Ok(LoadShareStateResponse { summary, chunks: [].into() })
    );
}

#[test]
fn a_native_reset_moves_or_creates_a_share_group() {
    let (mut rig, writer) = Rig::with_progress();
    rig.reset_share(Target::Current(Default::default())).unwrap();
    assert_eq!(rig.start_offsets(), [Some(7), Some(20)]);
    assert_eq!(rig.store(writer, 2, 7, &[]), Ok(()), "staying in place keeps the state");
    rig.reset_share(Target::ShiftBy(-2)).unwrap();
    assert_eq!(rig.start_offsets(), [Some(5), Some(18)]);
    assert_eq!(rig.reset_share(Target::Skip(5)), Err(ErrorCode::InvalidRequest));

    rig.delete_share_group().unwrap();
    rig.reset_share(Target::Offset(4)).unwrap();
    rig.share_join("a", &["t"]);
    assert_eq!(rig.start_offsets(), [Some(4), Some(4)]);
}

#[test]
fn deleting_one_partitions_offset_leaves_the_others() {
    let (mut rig, writer) = Rig::with_progress();
    rig.alter_start(1, 4).unwrap();
    let topics = vec![TopicPartitions { topic: "t".into(), partitions: vec![0] }];
    rig.with(|shard, now| shard.delete_offsets(&DeleteOffsetsRequest { group: GROUP.into(), topics }, now))
        .unwrap();
    assert_eq!(rig.start_offsets(), [None, Some(4)]);
    assert_eq!(rig.load(Writer { id: 2, ..writer }), Ok(LoadShareStateResponse::default()));
}

#[test]
fn state_goes_with_its_offsets_its_topic_or_its_group() {
    let deletions: [fn(&mut Rig); 4] = [
        |rig| {
            let request = DeleteShareOffsetsRequest { group: GROUP.into(), topics: vec!["t".into()] };
            assert!(
                rig.with(|shard, now| shard.delete_share_offsets(&request, now)).unwrap().refused.is_empty()
            );
        },
        |rig| rig.delete_topic("t"),
        |rig| {
            rig.image.topics.clear();
            rig.image.topic_ids.clear();
            rig.fail_over();
        },
        |rig| rig.delete_share_group().unwrap(),
    ];
    for delete in deletions {
        let (mut rig, writer) = Rig::with_progress();
        delete(&mut rig);
        assert_eq!(rig.store(writer, 2, 8, &[]), Err(ErrorCode::WriterFenced));
        assert!(replay(&rig.log).0.values().all(|group| group.share.is_empty()));
    }
}
