//! The alerts and the dashboard, as Prometheus reads them. `monitoring` among the other tests checks their metrics.

use anabranch_testkit::in_repository;
use serde_json::{Value, json};

use crate::tools::*;

const PROMTOOL: &str = "target/tools/prometheus/usr/bin/promtool";

#[test]
fn the_alerts_fire_when_they_should() {
    command(&format!("{PROMTOOL} test rules deploy/monitoring/alerts-test.yml")).run();
}

#[test]
fn every_query_of_the_dashboard_parses() {
    let dashboard = std::fs::read_to_string(in_repository("deploy/monitoring/dashboard.json")).unwrap();
    let dashboard: Value = serde_json::from_str(&dashboard.replace("$__rate_interval", "1m")).unwrap();
    let targets =
        dashboard["panels"].as_array().unwrap().iter().filter_map(|panel| panel["targets"].as_array());
    let rule = |(index, target): (usize, &Value)| json!({ "record": format!("query_{index}"), "expr": target["expr"] });
    let rules: Vec<_> = targets.flatten().enumerate().map(rule).collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, json!({ "groups": [{ "name": "dashboard", "rules": rules }] }).to_string())
        .unwrap();
    let verdict = command(&format!("{PROMTOOL} check rules")).arg(file.path()).run();
    assert!(!rules.is_empty() && verdict.contains(&format!("{} rules found", rules.len())), "{verdict}");
}
