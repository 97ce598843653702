//! MinIO on loopback, with static keys, as a stand-in for S3.

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;
use tokio::net::TcpStream;

use crate::{Port, Process, eventually, http_get, in_repository};

const BUCKET: &str = "anabranch";
const ACCESS_KEY: &str = "anabranch-test";
const SECRET_KEY: &str = "not-a-secret";

/// It has one bucket, which goes when this is dropped.
#[derive(Debug)]
pub struct Minio {
    pub process: Process,
    port: Port,
    dir: TempDir,
}

impl Minio {
    /// Its data is in a new directory below `parent`.
    pub async fn start(parent: &Path) -> Self {
        let program = in_repository("target/tools/minio/bin/minio");
        assert!(program.is_file(), "MinIO is not installed; run `make target/tools/minio/.done`");
        let dir = TempDir::new_in(parent).expect("a temporary directory can be created");
        std::fs::create_dir_all(dir.path().join("data").join(BUCKET)).expect("the bucket can be created");
        let port = Port::free();
        let address = port.to_string();
        let mut command = Command::new(program);
        command
            .args(["server", "data", "--quiet", "--address", &address, "--certs-dir", "certs"])
            .current_dir(dir.path());
        command.envs([("MINIO_ROOT_USER", ACCESS_KEY), ("MINIO_ROOT_PASSWORD", SECRET_KEY)]);
        command.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off"), ("MINIO_CI_CD", "on")]);
        let process = Process::spawn(&mut command, &dir.path().join("minio.log"));
        eventually(
            "MinIO to listen",
            async || TcpStream::connect(&address).await.is_ok(),
            |listens| *listens,
        )
        .await;
        let health = async || http_get(&address, "/minio/health/cluster").await;
        eventually("MinIO to serve", health, |response| response.starts_with("HTTP/1.0 200")).await;
        Self { process, port, dir }
    }

    pub fn url(&self, prefix: &str) -> String {
        format!("s3://{BUCKET}/{prefix}")
    }

    /// Holds the objects, each as a directory.
    pub fn bucket_dir(&self) -> std::path::PathBuf {
        self.dir.path().join("data").join(BUCKET)
    }

    /// The environment of a process that uses it. With keys there, nothing asks a cloud's metadata address.
    pub fn variables(&self) -> Vec<(String, String)> {
        let endpoint = format!("http://{}", self.port);
        let variables = [
            ("AWS_ENDPOINT_URL", endpoint.as_str()),
            ("AWS_ALLOW_HTTP", "true"),
            ("AWS_ACCESS_KEY_ID", ACCESS_KEY),
            ("AWS_SECRET_ACCESS_KEY", SECRET_KEY),
            ("AWS_REGION", "us-east-1"),
            ("NO_PROXY", "127.0.0.1"),
        ];
        variables.map(|(name, value)| (name.to_owned(), value.to_owned())).into()
    }
}
