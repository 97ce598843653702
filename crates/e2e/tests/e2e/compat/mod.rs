//! Unmodified Kafka clients and tools. `crates/e2e/clients/README.md` says how to run these and add to them.

/// Makes a test of each case for each of its clients, named as in `case::client`.
macro_rules! cases {
    ($($case:ident: $($client:ident)+;)+) => {$(
        mod $case {$(
            #[tokio::test]
            async fn $client() {
                super::$case($crate::compat::libraries::Client::$client()).await;
            }
        )+}
    )+};
}

mod admin;
mod connect;
mod crossing;
pub(crate) mod driver;
mod first_day;
mod franz_go;
mod group_lanes;
mod groups;
mod lanes;
pub(crate) mod libraries;
mod mirror_maker;
mod mirrors;
mod program;
mod queues;
pub(crate) mod record;
mod same_output;
mod security;
mod serializers;
mod single_sign_on;
mod slow_consumer;
mod stage;
mod streams;
mod tools;
mod transactions;
mod zones;
