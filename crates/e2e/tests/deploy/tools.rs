//! Running other programs, waiting, and the images that the tests use.

use std::fmt::Debug;
use std::io::Write;
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anabranch_testkit::in_repository;

/// Containers start slowly on a busy machine, and a backlog takes as long to drain as it took to grow.
const DEADLINE: Duration = Duration::from_secs(180);
const POLL_INTERVAL: Duration = Duration::from_millis(300);

pub(crate) trait Run {
    /// Its standard output, or its standard error if it fails.
    fn attempt(&mut self, input: &str) -> Result<String, String>;

    fn feed(&mut self, input: &str) -> String {
        self.attempt(input).unwrap_or_else(|error| panic!("{error}"))
    }

    fn run(&mut self) -> String {
        self.feed("")
    }
}

impl Run for Command {
    fn attempt(&mut self, input: &str) -> Result<String, String> {
        let spawned = self.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.map_err(|error| format!("cannot run {self:?}: {error}"))?;
        // One that fails before it reads says why on standard error.
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        let output = child.wait_with_output().unwrap();
        let [out, error] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        if output.status.success() { Ok(out) } else { Err(format!("{self:?} failed:\n{out}{error}")) }
    }
}

/// A command that runs at the top of the repository. No word of `line` may hold a space.
pub(crate) fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let program = words.next().unwrap();
    let mut command =
        Command::new(if program.contains('/') { in_repository(program) } else { program.into() });
    command.args(words).current_dir(in_repository(""));
    command
}

/// As `anabranch_testkit::eventually`, for observations that start processes.
pub(crate) async fn until<T: Debug>(
    what: &str,
    mut observe: impl AsyncFnMut() -> T,
    wanted: impl Fn(&T) -> bool,
) -> T {
    let started = Instant::now();
    loop {
        let seen = observe().await;
        if wanted(&seen) {
            println!("{what}: after {:.1?}", started.elapsed());
            return seen;
        }
        assert!(started.elapsed() < DEADLINE, "timed out waiting for {what}; last saw {seen:#?}");
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Waits until a page of the console at `address` has this text, in its headers or its body.
pub(crate) async fn console_shows(address: &str, path: &str, text: &str) {
    let get = || {
        let mut socket = TcpStream::connect(address)?;
        socket.set_read_timeout(Some(DEADLINE))?;
        write!(socket, "GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n")?;
        std::io::read_to_string(socket)
    };
    until(
        "the console",
        async || get().unwrap_or_else(|error| error.to_string()),
        |page| page.contains(text),
    )
    .await;
}

/// Names what a test makes, so that it touches nothing else on the engine.
pub(crate) fn unique_name() -> String {
    format!("anabranch-test-{:08x}", fastrand::u32(..))
}

/// Only the libraries that this machine's binaries need. Like the default base, it has no shell.
pub(crate) static BASE_IMAGE: LazyLock<&str> = LazyLock::new(|| {
    // Every image starts from this one, so the binaries are in place before any is built.
    command("mkdir -p target/prebuilt").run();
    command("strip -o target/prebuilt/anabranch").arg(env!("CARGO_BIN_EXE_e2e-anabranch")).run();
    command("strip -o target/prebuilt/anabranch-demo").arg(env!("CARGO_BIN_EXE_e2e-demo")).run();
    // The default base image has the certificates too, and a bucket's client wants them.
    import("anabranch-test:base", "target/prebuilt/anabranch", "/etc/ssl/certs/ca-certificates.crt", &[])
});

/// What holds a pod's namespaces.
pub(crate) static PAUSE_IMAGE: LazyLock<&str> = LazyLock::new(|| {
    let entrypoint = ["--change", r#"ENTRYPOINT ["/bin/sleep", "infinity"]"#];
    import("anabranch-test:pause", "/bin/sleep", "/bin/sleep", &entrypoint)
});

/// Makes an image of `file` and the libraries that `program` needs.
fn import(image: &'static str, program: &str, file: &str, flags: &[&str]) -> &'static str {
    let linked = command("ldd").arg(program).run();
    let dir = tempfile::tempdir().unwrap();
    let archive = dir.path().join("image.tar");
    command("tar --create --dereference --file")
        .arg(&archive)
        .arg(file)
        .args(linked.split_whitespace().filter(|word| word.starts_with('/')))
        .run();
    command("docker import").args(flags).arg(&archive).arg(image).run();
    image
}

pub(crate) static IMAGE: LazyLock<&str> = LazyLock::new(|| {
    let build = "docker build -f deploy/Dockerfile --target prebuilt -t anabranch-test:prebuilt .";
    command(build).arg(format!("--build-arg=RUN_IMAGE={}", *BASE_IMAGE)).run();
    "anabranch-test:prebuilt"
});

/// Prints the end of each container's log if the test is failing.
pub(crate) fn explain_failure(filter: &str) {
    if !std::thread::panicking() {
        return;
    }
    let list = command("docker ps --all --format {{.Names}}:{{.Status}} --filter").arg(filter).attempt("");
    for (name, status) in list.unwrap_or_default().lines().filter_map(|line| line.split_once(':')) {
        if let Ok(log) = command("docker logs --tail 12").arg(name).output() {
            eprintln!(
                "--- {name}: {status}\n{}",
                String::from_utf8_lossy(&[log.stderr, log.stdout].concat())
            );
        }
    }
}

/// The commands of `docs/use/schemas.md` that create the registry's user, each with its input.
pub(crate) fn registry_user(secrets: &std::path::Path) -> [(&'static str, String); 2] {
    let password = std::fs::read_to_string(secrets.join("anabranch-registry-login/password")).unwrap();
    let allow = "anabranch acls --add --allow-principal User:registry --operation Read --operation Write \
                 --topic __anabranch_schemas";
    [("anabranch users --create registry", password), (allow, String::new())]
}

/// A line of curl that registers a schema. The first has the id 1.
pub(crate) fn register_with_curl(url: &str, flags: &str) -> String {
    format!(r#"curl --noproxy * -sS -m 30 --data {{"schema":"\"int\""}} {url}/subjects/numbers-value/versions {flags}"#).trim_end().to_owned()
}
