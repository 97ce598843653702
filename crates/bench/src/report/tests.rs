use super::*;
use crate::subject::System;

const SPEED: Measure = Measure::new("Speed").at_least(2.0);
const DELAY: Measure = Measure::new("Delay").at_most(0.5);

fn section(row: &str, lines: &[(Measure<'_>, &str, f64, f64)]) -> Section {
    let mut section = Section::new("4".into(), false);
    lines.iter().for_each(|&(measure, case, ours, theirs)| section.line(measure, case).add(ours, theirs));
    section.finish(row, Duration::ZERO)
}

fn ours(results: &Results) -> Vec<f64> {
    results.lines().map(|line| line.ours.median()).collect()
}

#[test]
fn a_line_gives_medians_their_ratio_its_spread_and_a_verdict() {
    let runs = [
        (SPEED, "a", 90.0, 30.0),
        (DELAY, "a", 3.0, 4.0),
        (SPEED, "a", 30.0, 20.0),
        (SPEED, "a", 60.0, 10.0),
    ];
    let mut section = section("start", &runs);
    (0..2).for_each(|_| section.line(SPEED, "a").of(System::Kafka).note_cores(1.0, 0.5));
    section.line(Measure::new("Idle").alone().at_most(1.0), "").ours.add(0.5);
    let tables = section.titled().split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
    for expected in [
        "| Measure | Case | Anabranch | Kafka 4 | Ratio | Target |",
        "| Speed | a | 60.0 (30.0-90.0) | 20.0 (10.0-30.0) c | 3.00x (1.50-6.00) | 2x or more: met |",
        "| 0.75x (0.75-0.75) | 0.5x or less: **missed** |",
        "| Idle | 0.50 (0.50-0.50) | 1 or less: met |",
    ] {
        assert!(tables.contains(expected), "{tables}");
    }
}

#[test]
fn a_later_sitting_replaces_only_what_it_measured() {
    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("results.json");
    let mut results = Results::new();
    results.merge(section("throughput", &[(SPEED, "a", 1.0, 1.0), (SPEED, "b", 2.0, 1.0)]), false);
    results.save(&file).unwrap();

    let mut results = Results::load(&file).unwrap();
    results.merge(section("start", &[(DELAY, "a", 3.0, 1.0)]), false);
    let mut partial = section("throughput", &[(SPEED, "b", 4.0, 1.0)]);
    partial.line(SPEED, "a").ours.add(9.0);
    results.merge(partial, true);
    assert_eq!(ours(&results), [3.0, 1.0, 4.0]);
    results.merge(section("throughput", &[(SPEED, "b", 5.0, 1.0)]), false);
    assert_eq!(ours(&results), [3.0, 5.0]);
    assert!(results.summary().starts_with("1 of 2 targets"));

    std::fs::write(&file, r#"{"format_version": 3}"#).unwrap();
    assert!(Results::load(&file).unwrap_err().to_string().contains("its format is 3"));
}

#[test]
fn publishing_changes_only_the_places_of_measured_rows() {
    let mut results = Results::new();
    results.merge(section("start", &[(SPEED, "a", 1.0, 1.0)]), false);
    let rest = "<!-- end -->\nProse.\n<!-- soak -->\nkept\n<!-- end -->\n";
    let page = results.fill(&format!("Intro.\n<!-- start -->\nstale\n{rest}")).unwrap();
    assert!(
        page.starts_with("Intro.\n<!-- start -->\n\n| Measure")
            && page.ends_with(rest)
            && !page.contains("stale")
    );
    assert_eq!(results.fill(&page).unwrap(), page);
    assert!(results.fill("<!-- start -->\nProse.\n<!-- soak -->\n<!-- end -->").is_err());
}

#[test]
fn the_chart_draws_twice_the_speed_and_half_the_delay_alike() {
    let mut results = Results::new();
    results.merge(
        section("start", &[(SPEED, "a < b", 4.0, 2.0), (DELAY, "c", 1.0, 2.0), (DELAY, "d", 2.0, 1.0)]),
        false,
    );
    let chart = results.chart();
    let bars = chart.lines().filter(|line| line.contains("height=\"10\""));
    let bars: Vec<Vec<_>> =
        bars.map(|bar| bar.split(' ').filter(|word| !word.starts_with("y=")).collect()).collect();
    assert_eq!(bars[0], bars[1]);
    assert!(bars[2][1] == "class=\"missed\"" && bars[2][2] < bars[1][2], "{bars:?}");
    assert!(chart.contains("a &lt; b"));
}
