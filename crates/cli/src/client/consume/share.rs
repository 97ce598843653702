//! `anabranch consume --share`, after `kafka-console-share-consumer.sh`.

use std::io::{self, BufWriter};

use anabranch_consumer::{ShareConsumer, ShareRecord};
use tokio_util::sync::CancellationToken;

use super::decoding::Decoding;
use super::format::TextFormat;
use super::{Consume, WRITE_BYTES, print};
use crate::client::failure::{Context, Result, fail};
use crate::client::output::{note, written};
use crate::client::signals;

const DEFAULT_GROUP: &str = "console-share-consumer";
/// Their locks run while they are written out.
const RECORDS_PER_FLUSH: u64 = 500;

pub(super) async fn run(flags: &Consume) -> Result<()> {
    let format = flags.text_format()?;
    let stop = signals::stop_requests()?;
    let mut properties = flags.common.properties()?;
    let group = flags.group(&mut properties)?.unwrap_or(DEFAULT_GROUP.to_owned());
    if flags.from_beginning {
        return fail(format!(
            "where a share group starts is its own config; in place of --from-beginning, first run \
             `anabranch configs --alter --group {group} --add-config share.auto.offset.reset=earliest`"
        ));
    }
    let client = flags.common.connect(properties, DEFAULT_GROUP).await?;
    let mut decoding = Decoding::new(flags.registry.source(&client)?, flags.decoded_parts(format.as_ref()));
    let topic = flags.topic.as_deref().unwrap_or_default();
    flags.check_exists(&client, topic).await?;

    let mut consumer = ShareConsumer::subscribe(&client, group, [topic]).await?;
    let printed = print_records(flags, &mut consumer, format.as_ref(), &mut decoding, &stop).await;
    decoding.report();
    consumer.close().await?;
    note(format_args!("Processed a total of {} messages", printed?));
    Ok(())
}

/// Returns how many it printed. A record that may not have got through is dropped, which releases it.
async fn print_records(
    flags: &Consume,
    consumer: &mut ShareConsumer,
    format: Option<&TextFormat>,
    decoding: &mut Decoding,
    stop: &CancellationToken,
) -> Result<u64> {
    let acknowledge = match (flags.release, flags.reject) {
        (true, _) => ShareRecord::release,
        (_, true) => ShareRecord::reject,
        _ => ShareRecord::accept,
    };
    let limit = flags.limit();
    let mut out = BufWriter::with_capacity(WRITE_BYTES, io::stdout());
    let mut count = 0;
    while count < limit {
        let records = tokio::select! {
            biased;
            () = stop.cancelled() => break,
            records = consumer.recv_batch((limit - count).min(RECORDS_PER_FLUSH) as usize) => records?,
            () = tokio::time::sleep(flags.time_limit()) => break,
        };
        let deliveries = records.iter().map(|record| (&**record, Some(record.delivery_count())));
        written(print(deliveries, format, decoding, &mut out).await)?;
        count += records.len() as u64;
        for record in records {
            acknowledge(record);
        }
        match consumer.flush().await {
            Err(error) if count < limit => {
                note(format_args!("warning: printed records may come again: {error}"))
            }
            outcome => outcome.context("the last records may come again")?,
        }
    }
    Ok(count)
}
