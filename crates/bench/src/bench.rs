//! What every row works with: the subjects, whose turn it is, progress, and the row's figures.

use std::fmt::Display;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::report::{Figure, Measure, Section};
use crate::rows::Row;
use crate::servers::Shape;
use crate::subject::{Pairing, Subject};
use crate::{Options, Result};

/// The JVM's compilers share the cores with the load, and take several runs to finish.
pub(crate) const JVM_WARM_UP_RUNS: u32 = 5;
/// A quick run does this many times less.
const QUICK_DIVISOR: u64 = 50;

pub(crate) struct Bench {
    pub(crate) options: Options,
    pub(crate) subjects: Vec<Subject>,
    pub(crate) section: Section,
    began: Instant,
    place: String,
    names: u32,
}

/// Gives a run that will write `bytes` the same start as every other: nothing left to write back, and memory that has
/// just been used. A virtual machine's other memory can be several times slower to touch, by what ran long before.
pub(crate) fn clear_the_way(bytes: u64) {
    const BLOCK_BYTES: u64 = 64 << 20;
    const MOST_BYTES: u64 = 2 << 30;
    rustix::fs::sync();
    let blocks = (bytes + bytes / 4).min(MOST_BYTES) / BLOCK_BYTES;
    std::hint::black_box((0..blocks).map(|_| vec![1_u8; BLOCK_BYTES as usize]).collect::<Vec<_>>());
}

/// One run of one subject.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Turn {
    pub(crate) subject: usize,
    /// Otherwise it only warms the subject up.
    pub(crate) counts: bool,
}

impl Turn {
    pub(crate) fn remark(self) -> &'static str {
        if self.counts { "" } else { " (warming up)" }
    }
}

fn kafka_version(options: &Options) -> Result<String> {
    let libs = options.kafka_dir.join("libs");
    let missing = || format!("Kafka's jars are not in {}; run `make bench`", libs.display());
    let names = std::fs::read_dir(&libs).map_err(|_| missing())?.flatten().map(|entry| entry.file_name());
    let mut versions = names.filter_map(|name| {
        Some(name.to_str()?.strip_prefix("kafka_2.13-")?.strip_suffix(".jar")?.to_owned())
    });
    Ok(versions.next().ok_or_else(missing)?)
}

impl Bench {
    pub(crate) fn new(options: Options) -> Result<Self> {
        let section = Section::new(kafka_version(&options)?, options.quick);
        std::fs::create_dir_all(&options.dir)?;
        let dir = std::path::absolute(&options.dir)?;
        let subjects = (Pairing::ALL.into_iter())
            .filter(|pairing| options.system.is_none_or(|only| only == pairing.server))
            .map(|pairing| Subject::new(pairing, &options.kafka_dir, &dir))
            .collect::<Result<_>>()?;
        Ok(Self { options, subjects, section, began: Instant::now(), place: String::new(), names: 0 })
    }

    /// A row has servers of its own, so that it measures the same whether or not others ran before it.
    pub(crate) fn run(&mut self, row: &Row, place: &str) -> Result<Section> {
        let started = Instant::now();
        self.place = format!("{}, {place}", row.name);
        self.tell(row.about);
        (row.run)(self).map_err(|error| format!("the row {} failed: {error}", row.name))?;
        (0..self.subjects.len()).for_each(|index| self.release(index));
        Ok(self.section.finish(row.name, started.elapsed()))
    }

    pub(crate) fn tell(&self, news: impl Display) {
        let seconds = self.began.elapsed().as_secs();
        eprintln!("[{:2}:{:02} {}] {news}", seconds / 60, seconds % 60, self.place);
    }

    /// A topic's or a group's name that has not been used.
    pub(crate) fn name(&mut self, stem: &str) -> String {
        self.names += 1;
        format!("{stem}-{}", self.names)
    }

    pub(crate) fn pause(&self, time: Duration) {
        if !self.options.quick {
            sleep(time);
        }
    }

    pub(crate) fn scaled(&self, amount: u64) -> u64 {
        self.either(amount, amount / QUICK_DIVISOR)
    }

    pub(crate) fn either<T>(&self, full: T, quick: T) -> T {
        if self.options.quick { quick } else { full }
    }

    pub(crate) fn runs(&self) -> usize {
        self.either(self.options.runs as usize, 1)
    }

    pub(crate) fn those(&self, is_wanted: impl Fn(Pairing) -> bool) -> Vec<usize> {
        (0..self.subjects.len()).filter(|index| is_wanted(self.subjects[*index].pairing)).collect()
    }

    /// Gives running servers to the subjects that are wanted, and returns those.
    pub(crate) fn serve(&mut self, shape: Shape, is_wanted: impl Fn(Pairing) -> bool) -> Result<Vec<usize>> {
        let wanted = self.those(is_wanted);
        for &index in &wanted {
            if self.subjects[index].shape() != Some(shape) {
                self.subjects[index].replace_servers(shape)?;
            }
        }
        Ok(wanted)
    }

    /// Stops a subject's servers. A quick run keeps them, since starting Kafka is most of its time.
    pub(crate) fn release(&mut self, subject: usize) {
        if !self.options.quick {
            self.subjects[subject].stop();
        }
    }

    /// Each run's order, in which the subjects take turns at going first.
    pub(crate) fn turns(&self, subjects: &[usize]) -> Vec<usize> {
        let count = subjects.len();
        (0..self.runs()).flat_map(|run| (0..count).map(move |step| subjects[(run + step) % count])).collect()
    }

    /// The same, after one run of each subject that is not counted, or `jvm_runs` of one that has a JVM.
    pub(crate) fn warmed_turns(&self, subjects: &[usize], jvm_runs: u32) -> Vec<Turn> {
        let warm_ups = subjects.iter().flat_map(|&subject| {
            let runs = if self.subjects[subject].pairing.has_jvm() { jvm_runs } else { 1 };
            std::iter::repeat_n(Turn { subject, counts: false }, self.either(runs as usize, 0))
        });
        warm_ups
            .chain(self.turns(subjects).into_iter().map(|subject| Turn { subject, counts: true }))
            .collect()
    }

    /// Adds a run's value to its server's figure.
    pub(crate) fn record(
        &mut self,
        measure: Measure,
        case: &str,
        pairing: Pairing,
        value: f64,
    ) -> &mut Figure {
        self.section.line(measure, case).of(pairing.server).add(value)
    }

    /// Adds it to the first measure if the server had its own client, and to the second if that was Kafka's.
    pub(crate) fn record_by_client(
        &mut self,
        [own, java]: [Measure; 2],
        case: &str,
        pairing: Pairing,
        value: f64,
    ) {
        if pairing.is_native() {
            self.record(own, case, pairing, value);
        }
        if pairing.has_jvm() {
            self.record(java, case, pairing, value);
        }
    }
}
