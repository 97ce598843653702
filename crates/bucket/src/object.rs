//! Writes ranges of offsets into an object, and decodes its parts.
//!
//! An object is its parts, back to back, and then a trailer by which it can be read with nothing else: a `Manifest` of
//! its own ranges, that part's length and checksum, and `ANBO`.

use anabranch_api::Result;
use anabranch_api::internal::{Aborted, AbortedList, Block, Location, Manifest, RangeIndex, Span};
use anabranch_cluster::PartitionId;
use bytes::{BufMut, Bytes};
use crc_fast::{CrcAlgorithm, Digest};
use prost::Message;

use crate::{FORMAT, check_format, damaged};

const MAGIC: &[u8] = b"ANBO";

/// What one block is to hold.
#[derive(Debug)]
pub struct BlockContent {
    pub base_offset: i64,
    pub end_offset: i64,
    pub max_timestamp: i64,
    /// Whole batches. There are none if compaction has left none of these offsets.
    pub batches: Vec<Bytes>,
    pub aborted: Vec<Aborted>,
}

impl BlockContent {
    pub fn size(&self) -> usize {
        self.batches.iter().map(Bytes::len).sum()
    }
}

/// It copies no batch.
#[derive(Debug)]
pub struct ObjectWriter {
    name: String,
    content: Vec<Bytes>,
    size: u64,
    ranges: Vec<Span>,
}

impl ObjectWriter {
    pub fn new(name: String) -> Self {
        Self { name, content: Vec::new(), size: 0, ranges: Vec::new() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    fn add_part(&mut self, chunks: impl IntoIterator<Item = Bytes>) -> Location {
        let position = self.size;
        let mut checksum = Digest::new(CrcAlgorithm::Crc32Iscsi);
        for chunk in chunks.into_iter().filter(|chunk| !chunk.is_empty()) {
            checksum.update(&chunk);
            self.size += chunk.len() as u64;
            self.content.push(chunk);
        }
        let length = (self.size - position) as u32;
        Location { object: self.name.clone(), position, length, crc32c: checksum.finalize() as u32 }
    }

    pub(crate) fn add_manifest(&mut self, spans: Vec<Span>) -> Location {
        self.add_part([Manifest { format: FORMAT, spans }.encode_to_vec().into()])
    }

    /// Adds consecutive blocks, of which there must be one, and their index.
    pub fn add_range(&mut self, partition: PartitionId, contents: Vec<BlockContent>, now_ms: i64) -> Span {
        let mut blocks = Vec::new();
        for content in contents {
            let batch_bytes = content.size() as u32;
            let BlockContent { base_offset, end_offset, max_timestamp, batches, aborted } = content;
            let aborted = AbortedList { transactions: aborted }.encode_to_vec();
            let location = Some(self.add_part(batches.into_iter().chain([aborted.into()])));
            blocks.push(Block { base_offset, end_offset, max_timestamp, batch_bytes, location });
        }
        let mut span = Span {
            base_offset: blocks[0].base_offset,
            end_offset: blocks[blocks.len() - 1].end_offset,
            max_timestamp: blocks.iter().map(|block| block.max_timestamp).fold(-1, i64::max),
            uploaded_ms: now_ms,
            bytes: blocks.iter().map(|block| u64::from(block.batch_bytes)).sum(),
            ..Span::default()
        };
        let index = RangeIndex {
            format: FORMAT,
            topic_id: partition.topic.to_bytes(),
            partition: partition.index,
            blocks,
        };
        span.location = Some(self.add_part([index.encode_to_vec().into()]));
        self.ranges.push(span.clone());
        span
    }

    /// The object's name and content.
    pub fn finish(mut self) -> (String, Vec<Bytes>) {
        let ranges = std::mem::take(&mut self.ranges);
        let Location { length, crc32c, .. } = self.add_manifest(ranges);
        let mut trailer = Vec::new();
        trailer.put_u32(length);
        trailer.put_u32(crc32c);
        trailer.put_slice(MAGIC);
        self.content.push(trailer.into());
        (self.name, self.content)
    }
}

pub(crate) fn decode<T: Message + Default>(object: &str, part: Bytes) -> Result<T> {
    T::decode(part).map_err(|error| damaged(object, error))
}

/// The blocks of a span at level 0, each with its location, from the part at the span's own location.
pub fn decode_index(location: &Location, part: Bytes) -> Result<Vec<(Block, Location)>> {
    let index: RangeIndex = decode(&location.object, part)?;
    check_format(&location.object, index.format)?;
    let located = |mut block: Block| {
        let own = block.location.take().filter(|own| block.batch_bytes <= own.length);
        Ok((block, own.ok_or_else(|| damaged(&location.object, "its index has a block that is nowhere"))?))
    };
    index.blocks.into_iter().map(located).collect()
}

/// What follows a block's batches.
pub fn decode_aborted(block: &Block, location: &Location, part: &Bytes) -> Result<Vec<Aborted>> {
    Ok(decode::<AbortedList>(&location.object, part.slice(block.batch_bytes as usize..))?.transactions)
}
