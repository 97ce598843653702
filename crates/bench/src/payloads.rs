//! The incompressible values that both systems are sent. `kafka/Load.java` makes the same ones.

use anabranch_record::crc32c;

const PAYLOADS: usize = 8192;
/// The value with which a partition is shown to take writes.
pub(crate) const TOUCH: [u8; 100] = [0; 100];

/// Records take these in turn.
pub(crate) fn payloads(size: usize) -> Vec<Vec<u8>> {
    let mut state = 1_u64;
    let mut word = || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        state.to_le_bytes()
    };
    let payload = |_| {
        let mut bytes: Vec<_> = (0..size.div_ceil(8)).flat_map(|_| word()).collect();
        bytes.truncate(size);
        bytes
    };
    (0..PAYLOADS).map(payload).collect()
}

/// The sum of the CRC-32C of each of the first `records` values, which does not depend on their order.
pub(crate) fn checksum(size: usize, records: u64) -> u64 {
    let sums: Vec<_> = payloads(size).iter().map(|payload| u64::from(crc32c(payload))).collect();
    sums.iter().cycle().take(records as usize).sum()
}

/// Lines of `size` letters that do not repeat, for `--payload-file`.
pub(crate) fn lines(size: usize) -> Vec<u8> {
    let line = |payload: Vec<u8>| payload.into_iter().map(|byte| b'A' + byte % 26).chain([b'\n']);
    payloads(size).into_iter().flat_map(line).collect()
}

/// Lines of a key, a tab, and an order in JSON of about 300 bytes. The keys are those of 10,000 customers.
pub(crate) fn keyed_json(records: u64) -> String {
    const STATES: [&str; 4] = ["placed", "paid", "shipped", "delivered"];
    let line = |number: u64| {
        let [customer, product, cents, trace] =
            [1, 2, 3, 4].map(|field| crc32c(&(4 * number + field).to_le_bytes()));
        let customer = customer % 10_000;
        let state = STATES[cents as usize % STATES.len()];
        format!(
            "customer-{customer}\t{{\"order_id\":{number},\"customer_id\":\"customer-{customer}\",\"state\":\"{state}\",\
             \"created_at_ms\":{},\"currency\":\"EUR\",\"items\":[{{\"sku\":\"SKU-{:05}\",\"quantity\":{},\
             \"price_cents\":{}}}],\"shipping\":{{\"method\":\"standard\",\"postcode\":\"{:05}\",\"country\":\"DE\"}},\
             \"trace_id\":\"{trace:08x}{product:08x}\"}}\n",
            1_700_000_000_000 + 3 * number,
            product % 50_000,
            1 + cents % 5,
            cents % 20_000,
            customer * 7,
        )
    };
    (0..records).map(line).collect()
}
