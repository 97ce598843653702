//! A coordinator's read of an internal topic, from which it rebuilds its state.

use anabranch_api::internal::{ReadRequest, ReadResponse};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_record::Offset;

use super::{AbortedBatches, Effort, ReadParams, ReadSource};
use crate::Replicas;

const MAX_READ_BYTES: usize = 16 << 20;

impl Replicas {
    /// Reads whole batches below the high watermark. An offset below the log start offset reads from there.
    pub fn read(&self, request: ReadRequest) -> Result<ReadResponse> {
        let source = ReadSource::open_for_coordinator(self, request.partition.try_into()?)?;
        let log = &source.partition.log;
        let result = loop {
            let params = ReadParams {
                offset: Offset(request.offset).max(log.log_start_offset()),
                max_bytes: usize::try_from(request.max_bytes).unwrap_or(0).min(MAX_READ_BYTES),
                min_one_batch: true,
                aborted_batches: AbortedBatches::Listed,
                zero_copy: false,
            };
            let was_deleted_meanwhile = || params.offset < log.log_start_offset();
            match source.read(params, &mut Effort::blocking(0)) {
                Err(error) if error.code() == ErrorCode::OffsetOutOfRange && was_deleted_meanwhile() => {}
                result => break result?,
            }
        };
        if self.holds_answers(source.partition.id) {
            return Err(Error::new(ErrorCode::Unavailable, "a restore point is being taken"));
        }
        Ok(ReadResponse {
            batches: result.batches.expect_memory(),
            next_offset: result.next_offset.0,
            high_watermark: result.offsets.high_watermark.0,
        })
    }
}
