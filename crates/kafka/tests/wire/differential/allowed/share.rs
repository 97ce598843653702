//! The differences that are about share groups.

use super::*;
use crate::share::consumer::ACCEPT;

fn from_earliest(steps: &[Step]) -> Vec<Step> {
    let create =
        Step::CreateTopic { topic: 0, partitions: 2, factor: 1, configs: vec![], validate_only: false };
    let edits = vec![Edit::Set(("share.auto.offset.reset", "earliest"))];
    [&[create, Step::EditConfigs { resource: Resource::Group(GROUP), edits }], steps].concat()
}

fn consume() -> Step {
    Step::ShareConsume { group: GROUP, at: AT, types: vec![ACCEPT], version: 2 }
}

const DESCRIBE_OFFSETS: Step = Step::DescribeShareOffsets { group: GROUP, at: None, version: 1 };

/// A described partition's start offset, and all its other fields.
fn start_and_rest(shown: &str) -> Option<(i64, &str)> {
    let (start, rest) = shown.strip_prefix('(')?.split_once(',')?;
    Some((start.parse().ok()?, rest))
}

pub(super) const ALLOWED: &[Allowed] = &[
    Allowed {
        name: "share groups have configs for order, backoff and delays",
        reason: "Kafka's share groups have none of those.",
        explains: |one| {
            one.kafka == "absent"
                && ["share.order", "share.retry.", "share.delay."]
                    .iter()
                    .any(|stem| one.field.starts_with(stem))
        },
        diverges: false,
        example: || vec![Step::DescribeConfigs { resource: Resource::Group(GROUP) }],
    },
    Allowed {
        name: "a share group's start offset is up to date",
        reason: "Kafka shows where it was before the last acknowledgement. The lag is the same.",
        explains: |one| {
            let both = start_and_rest(one.kafka).zip(start_and_rest(one.ours));
            matches!(one.step, Step::DescribeShareOffsets { .. })
                && both.is_some_and(|((kafkas, kafkas_rest), (ours, our_rest))| {
                    (0..ours).contains(&kafkas) && kafkas_rest == our_rest
                })
        },
        diverges: false,
        example: || from_earliest(&[consume(), DESCRIBE_OFFSETS]),
    },
    Allowed {
        name: "altering one start offset leaves a topic's other partitions to the reset policy",
        reason: "Kafka omits them, and then takes them for added ones and starts them at offset 0.",
        explains: |one| {
            matches!(one.step, Step::DescribeShareOffsets { .. })
                && one.earlier.iter().any(|(step, _)| matches!(step, Step::AlterShareOffset { .. }))
                && one.ours.starts_with("(-1, -1,")
                && (one.kafka == "absent" || one.kafka.starts_with("(0,"))
        },
        diverges: false,
        example: || {
            let alter = Step::AlterShareOffset { group: GROUP, at: AT, offset: 0 };
            from_earliest(&[alter, DESCRIBE_OFFSETS, consume(), DESCRIBE_OFFSETS])
        },
    },
    Allowed {
        name: "a share group merely has no offset for a negative partition",
        reason: "Kafka fails the whole group with UNKNOWN_SERVER_ERROR.",
        explains: |one| {
            matches!(one.step, Step::DescribeShareOffsets { at: Some(At { partition: ..0, .. }), .. })
                && one.errors_are("-1", "0")
        },
        diverges: false,
        example: || {
            let at = Some(At { topic: 0, partition: -1 });
            from_earliest(&[Step::DescribeShareOffsets { group: GROUP, at, version: 1 }])
        },
    },
    Allowed {
        name: "the start offset of a negative partition is refused as that of an unknown one",
        reason: "Kafka answers UNKNOWN_SERVER_ERROR.",
        explains: |one| {
            matches!(one.step, Step::AlterShareOffset { at: At { partition: ..0, .. }, .. })
                && one.errors_are("-1", "3")
        },
        diverges: true,
        example: || {
            from_earliest(&[Step::AlterShareOffset {
                group: GROUP,
                at: At { topic: 0, partition: -1 },
                offset: 0,
            }])
        },
    },
];
