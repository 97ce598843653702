//! An idempotent producer to one partition, which sends each batch until it is acknowledged.

use std::collections::VecDeque;

use anabranch_api::internal::AppendRequest;
use anabranch_cluster::{Image, PartitionId};
use anabranch_record::{
    BatchBuilder, Compression, DELIVER_AT_HEADER, Header, ProducerEpoch, ProducerId, ProducerStamp,
};
use bytes::Bytes;

use crate::checks::Logs;
use crate::net::{Address, Call, Message, Net, leader_of};

const WINDOW: usize = 4;
const RETRY_MS: u64 = 400;

#[derive(Debug)]
pub(crate) struct Producer {
    index: usize,
    partition: PartitionId,
    /// The longest pause between two batches. A slow one's batches get deleted or compacted before its next.
    pace_ms: u64,
    leader: Option<Address>,
    next_sequence: i32,
    /// Oldest first, each with when it was sent last, or nothing once it is acknowledged.
    unacknowledged: VecDeque<(Call, Bytes, Option<u64>)>,
    pub(crate) acknowledged: u64,
    pub(crate) writes: bool,
}

impl Producer {
    pub(crate) fn new(net: &mut Net, index: usize, partition: PartitionId, pace_ms: u64) -> Self {
        net.remind(Address::Producer(index), 0, Message::Tick);
        let unacknowledged = VecDeque::new();
        Self {
            index,
            partition,
            pace_ms,
            leader: None,
            next_sequence: 0,
            unacknowledged,
            acknowledged: 0,
            writes: true,
        }
    }

    pub(crate) fn is_done(&self) -> bool {
        self.unacknowledged.is_empty()
    }

    pub(crate) fn handle(&mut self, net: &mut Net, image: &Image, logs: &Logs, message: Message) {
        match message {
            Message::Tick => self.tick(net, image),
            Message::Appended(call, Ok(offset)) => {
                if let Some((_, batch, sent_ms)) =
                    self.unacknowledged.iter_mut().find(|(sent, ..)| *sent == call)
                {
                    logs.expect_committed(self.partition, offset, batch);
                    self.acknowledged += u64::from(sent_ms.take().is_some());
                }
                while self.unacknowledged.pop_front_if(|(.., sent_ms)| sent_ms.is_none()).is_some() {}
            }
            Message::Appended(_, Err(_)) => {}
            other => unreachable!("a producer got {other:?}"),
        }
    }

    fn tick(&mut self, net: &mut Net, image: &Image) {
        let address = Address::Producer(self.index);
        let after_ms = net.random.u64(1..self.pace_ms);
        net.remind(address, after_ms, Message::Tick);
        // It is slow to hear of a new leader, and goes on with the old one meanwhile.
        if self.leader.is_none() || net.happens(300) {
            self.leader = leader_of(image, self.partition).or(self.leader);
        }
        // A log takes an unknown producer at any sequence, so calls that overtake each other must wait for the first.
        if self.writes && self.unacknowledged.len() < if self.acknowledged == 0 { 1 } else { WINDOW } {
            let batch = self.batch(net);
            self.unacknowledged.push_back((net.unique(), batch, Some(0)));
        }
        for (call, batch, sent_ms) in &mut self.unacknowledged {
            if let Some(leader) = self
                .leader
                .filter(|_| sent_ms.is_some_and(|at_ms| at_ms == 0 || at_ms + RETRY_MS <= net.now_ms))
            {
                *sent_ms = Some(net.now_ms);
                let request = AppendRequest {
                    partition: Some(self.partition.into()),
                    batch: batch.clone(),
                    ..AppendRequest::default()
                };
                net.send(address, leader, Message::Append(*call, request));
            }
        }
    }

    fn batch(&mut self, net: &mut Net) -> Bytes {
        let mut builder = BatchBuilder::with_capacity(0);
        let base_sequence = self.next_sequence;
        for _ in 0..net.random.u8(1..4) {
            let value = net.unique().to_string().repeat(net.random.usize(1..20));
            let value = Some(value.as_bytes()).filter(|_| !net.happens(300));
            let delay = (net.has_queue && net.happens(150)).then(|| Header {
                key: DELIVER_AT_HEADER.into(),
                value: Some((net.wall_ms() + net.random.i64(0..6000)).to_string().into()),
            });
            builder.push(net.wall_ms(), Some(&[net.random.u8(..40)]), value, delay.as_slice());
            self.next_sequence += 1;
        }
        let stamp =
            ProducerStamp { id: ProducerId(self.index as i64), epoch: ProducerEpoch(0), base_sequence };
        builder.finish(Compression::None, Some(stamp))
    }
}
