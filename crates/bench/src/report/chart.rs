//! The ratios to Kafka that have a target, as an SVG chart. Every bar points right when Anabranch is the better.

use super::line::{KAFKA, Spread, Target};
use super::{Line, Results};

const WIDTH: f64 = 860.0;
const TOP: f64 = 84.0;
const LINE_HEIGHT: f64 = 18.0;
/// The plot's left and right edges, and the factors that they stand for. One beyond them is drawn at the edge.
const EDGES: [f64; 2] = [330.0, 720.0];
const FACTORS: [f64; 2] = [0.25, 32.0];

/// It has its own background, so that it can be read on a page whose theme is not the system's.
const STYLE: &str = "text{font:12px system-ui,sans-serif;fill:#1f2328}.head{font-weight:600}.title{font-size:15px}\
    .soft{fill:#59636e}.page{fill:#fff}.grid{stroke:#d1d9e0}.mark{stroke:#1f2328}.met{fill:#54aeff}.missed{fill:#fb8f44}\
    @media(prefers-color-scheme:dark){text{fill:#f0f6fc}.soft{fill:#9198a1}.page{fill:#0d1117}.grid{stroke:#3d444d}\
    .mark{stroke:#f0f6fc}.met{fill:#1f6feb}.missed{fill:#bd561d}}";

/// Where a factor is on the logarithmic axis.
fn across(factor: f64) -> f64 {
    let share = (factor / FACTORS[0]).ln() / (FACTORS[1] / FACTORS[0]).ln();
    (EDGES[0] + share.clamp(0.0, 1.0) * (EDGES[1] - EDGES[0])).round()
}

fn text(x: f64, y: f64, attributes: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x=\"{x}\" y=\"{y}\" {attributes}>{words}</text>\n")
}

fn stroke(class: &str, width: u8, path: std::fmt::Arguments<'_>) -> String {
    format!("<path class=\"{class}\" stroke-width=\"{width}\" d=\"{path}\"/>\n")
}

/// A line's label, bar, spread, target and ratio.
fn bar(line: &Line, ratio: Spread, target: Target, y: f64) -> String {
    let (bound, power) = match target {
        Target::AtLeast(bound) => (bound, 1),
        Target::AtMost(bound) => (bound, -1),
    };
    let [level, end, one, other, aim] =
        [1.0, ratio.median, ratio.lowest, ratio.highest, bound].map(|value| across(value.powi(power)));
    let verdict = if line.is_met() == Some(true) { "met" } else { "missed" };
    let left = level.min(end);
    let width = (end - level).abs().max(1.0);
    [
        text(28.0, y + 4.0, "", &line.case),
        format!(
            "<rect class=\"{verdict}\" x=\"{left}\" y=\"{}\" width=\"{width}\" height=\"10\"/>\n",
            y - 5.0
        ),
        stroke("mark", 1, format_args!("M{one} {y}H{other}")),
        stroke("mark", 3, format_args!("M{aim} {}v16", y - 8.0)),
        text(
            EDGES[1] + 62.0,
            y + 4.0,
            "text-anchor=\"end\"",
            &format!("{:.1$}x", ratio.median, ratio.digits()),
        ),
        text(
            EDGES[1] + 72.0,
            y + 4.0,
            if verdict == "met" { "class=\"soft\"" } else { "class=\"head\"" },
            verdict,
        ),
    ]
    .concat()
}

impl Results {
    pub(crate) fn chart(&self) -> String {
        let of_kafka = self.lines().filter(|line| line.columns.1.as_deref() == Some(KAFKA));
        let mut shown: Vec<_> =
            of_kafka.filter_map(|line| Some((line, line.ratio()?, line.target?))).collect();
        let measures: Vec<_> = shown.iter().map(|(line, ..)| &line.measure).collect();
        shown.sort_by_key(|(line, ..)| measures.iter().position(|measure| **measure == line.measure));

        let mut bars = String::new();
        let mut y = TOP;
        for group in shown.chunk_by(|one, other| one.0.measure == other.0.measure) {
            let heading = format!("{}: {}", group[0].0.measure, group[0].0.aim().unwrap_or_default());
            bars += &text(16.0, y + 10.0, "class=\"head\"", &heading);
            y += 6.0 + LINE_HEIGHT;
            for &(line, ratio, target) in group {
                bars += &bar(line, ratio, target, y);
                y += LINE_HEIGHT;
            }
        }
        let grid = [0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0].map(|factor| {
            let x = across(factor);
            let label = if factor == 1.0 { KAFKA.to_owned() } else { factor.to_string() };
            stroke("grid", 1, format_args!("M{x} {}V{}", TOP - 8.0, y - 6.0))
                + &text(x, TOP - 14.0, "class=\"soft\" text-anchor=\"middle\"", &label)
        });
        let title = match self.sections.first() {
            Some(first) if first.quick => "A quick run, whose figures mean nothing".to_owned(),
            Some(first) => {
                format!("Anabranch against Kafka {}, on {} cores", first.kafka_version, first.cores)
            }
            None => "Nothing has been measured".to_owned(),
        };
        let key = "Bars show how many times better Anabranch is. The thick mark is the target, and the thin line the spread.";
        let height = y + 8.0;
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{height}\" viewBox=\"0 0 {WIDTH} {height}\" \
             role=\"img\">\n<style>{STYLE}</style>\n<rect class=\"page\" width=\"100%\" height=\"100%\" rx=\"6\"/>\n{}{}{}{}{bars}</svg>\n",
            text(16.0, 26.0, "class=\"head title\"", &title),
            text(16.0, 45.0, "class=\"soft\"", key),
            text(EDGES[1] + 62.0, TOP - 14.0, "class=\"soft\" text-anchor=\"end\"", "Ratio"),
            grid.concat(),
        )
    }
}
