//! Builds the bytes of a generated batch.

use std::io::Write;

use anabranch_record::{BatchBuilder, BatchHeader, Compression, HEADER_LEN, Header, ProducerStamp};
use bytes::Bytes;
use lz4_flex::frame::{BlockMode, FrameEncoder, FrameInfo};

use super::side::Side;
use super::step::{Batch, Oddity, Record, Value};

impl Side<'_> {
    fn push(&self, builder: &mut BatchBuilder, record: &Record) {
        let mut noise = fastrand::Rng::with_seed(u64::from(record.key.unwrap_or(9)));
        let value = match record.value {
            Value::Null => None,
            Value::Short(len) => Some(vec![b'v'; len.into()]),
            Value::Repetitive => Some(vec![b'r'; 3000]),
            Value::Noise => Some(std::iter::repeat_with(|| noise.u8(..)).take(3000).collect()),
        };
        let key = record.key.map(|key| vec![b'k'; key.into()]);
        let header =
            |number| Header { key: "h".into(), value: (number != 1).then(|| vec![0xff; number].into()) };
        let headers: Vec<_> = (0..record.headers.into()).map(header).collect();
        builder.push(self.time_of(record.timestamp), key.as_deref(), value.as_deref(), &headers);
    }

    pub(super) fn encode(
        &self,
        batch: &Batch,
        stamp: Option<ProducerStamp>,
        is_transactional: bool,
    ) -> Bytes {
        let mut builder = BatchBuilder::with_capacity(0);
        if is_transactional {
            builder.set_transactional();
        }
        batch.records.iter().for_each(|record| self.push(&mut builder, record));
        let plain = builder.clone().finish(Compression::None, stamp);
        let records = &plain[HEADER_LEN..];
        let honest = builder.finish(batch.codec, stamp);
        let mut header = BatchHeader::parse(&honest).unwrap();
        let mut body = honest[HEADER_LEN..].to_vec();
        match batch.oddity {
            None => return honest,
            Some(Oddity::WrongChecksum) => {
                header.crc ^= 1;
                return [&header.encode()[..], &body].concat().into();
            }
            Some(Oddity::WrongMaxTimestamp) => header.max_timestamp = 5,
            Some(Oddity::OneRecordMissing) => {
                header.record_count += 1;
                header.last_offset_delta += 1;
            }
            Some(Oddity::SameOffsets) => {
                let mut first = BatchBuilder::with_capacity(0);
                self.push(&mut first, &batch.records[0]);
                let first = first.finish(Compression::None, None);
                header.max_timestamp = header.base_timestamp;
                body = frame(batch.codec, &first[HEADER_LEN..].repeat(batch.records.len()));
            }
            Some(Oddity::TwoFrames) => {
                let (first, second) = records.split_at(records.len() / 2);
                body = [frame(batch.codec, first), frame(batch.codec, second)].concat();
            }
            Some(Oddity::LinkedLz4Blocks) => body = lz4(BlockMode::Linked, records),
            Some(Oddity::RawSnappy) => body = snap::raw::Encoder::new().compress_vec(records).unwrap(),
        }
        header.length = (HEADER_LEN - 12 + body.len()) as i32;
        header.update_crc(&body);
        [&header.encode()[..], &body].concat().into()
    }
}

fn lz4(mode: BlockMode, bytes: &[u8]) -> Vec<u8> {
    let mut encoder = FrameEncoder::with_frame_info(FrameInfo::new().block_mode(mode), Vec::new());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn frame(codec: Compression, bytes: &[u8]) -> Vec<u8> {
    match codec {
        Compression::None => bytes.to_vec(),
        Compression::Gzip => {
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
            encoder.write_all(bytes).unwrap();
            encoder.finish().unwrap()
        }
        Compression::Snappy => {
            let block = snap::raw::Encoder::new().compress_vec(bytes).unwrap();
            [&b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01"[..], &(block.len() as u32).to_be_bytes(), &block].concat()
        }
        Compression::Lz4 => lz4(BlockMode::Independent, bytes),
        Compression::Zstd => zstd::bulk::compress(bytes, 3).unwrap(),
    }
}
