//! A real S3 server on loopback, with static keys.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardkeep::Options;
use shardkeep_store::{S3Store, Store};
use tempfile::TempDir;

/// As `scripts/s3-server` sets them.
pub const BUCKET: &str = "s3://test.bucket";
pub const KEY_ID: &str = "test-key-id";
pub const SECRET: &str = "test-secret-key";
pub const REGION: &str = "eu-test-1";

pub fn in_bucket(key: &str) -> PathBuf {
    Path::new(BUCKET).join(key)
}

/// It ends when this is dropped.
pub struct Server {
    pub port: u16,
    process: Child,
    folder: TempDir,
}

/// The variables of one client.
#[derive(Clone)]
pub struct Access(BTreeMap<String, String>);

impl Server {
    pub fn start() -> Self {
        let started = Instant::now();
        let mut server = Self::spawn();
        while server.access().with("AWS_MAX_ATTEMPTS", "1").store().list(BUCKET.as_ref()).is_err() {
            assert!(started.elapsed().as_secs() < 120, "the S3 server does not start");
            // Another test may have taken the port.
            if server.process.try_wait().unwrap().is_some() {
                assert!(
                    started.elapsed().as_secs() < 10,
                    "the S3 server fails; run scripts/setup s3"
                );
                server = Self::spawn();
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        server
    }

    fn spawn() -> Self {
        let (port, folder) = (unused_port(), crate::scratch());
        let mut command =
            Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/s3-server"));
        command
            .arg(folder.path())
            .arg(port.to_string())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        Self { port, process: command.spawn().unwrap(), folder }
    }

    pub fn access(&self) -> Access {
        Access::to(self.port)
    }

    /// The keys of all objects below `folder`, from there.
    pub fn keys(&self, folder: &Path) -> Vec<String> {
        let names = self.access().store().list(folder).unwrap_or_default();
        let below = |name: String| match &self.keys(&folder.join(&name))[..] {
            [] => vec![name],
            keys => keys.iter().map(|key| format!("{name}/{key}")).collect(),
        };
        names.into_iter().flat_map(below).collect()
    }

    /// The multipart uploads that are neither complete nor aborted, from the server's own files.
    pub fn open_uploads(&self) -> usize {
        let objects = std::fs::read_dir(self.folder.path().join(".minio.sys/multipart")).unwrap();
        objects.filter_map(|it| std::fs::read_dir(it.ok()?.path()).ok()).flatten().count()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

pub fn unused_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

impl Access {
    /// For the server, or a proxy of it, on this port.
    pub fn to(port: u16) -> Self {
        Self(BTreeMap::new())
            .with("AWS_ENDPOINT_URL", &format!("http://127.0.0.1:{port}"))
            .with("AWS_ACCESS_KEY_ID", KEY_ID)
            .with("AWS_SECRET_ACCESS_KEY", SECRET)
            .with("AWS_REGION", REGION)
    }

    /// An empty value counts as none.
    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.0.insert(name.into(), value.into());
        self
    }

    pub fn store(&self) -> S3Store {
        S3Store::with_variables(self.0.clone())
    }

    pub fn options(&self) -> Options {
        crate::below::options_on(Arc::new(self.store()))
    }

    /// Gives a program these variables, and none of the user's own keys.
    pub fn grant<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        for (name, _) in std::env::vars().filter(|it| it.0.starts_with("AWS_")) {
            command.env_remove(name);
        }
        command
            .envs(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"].map(|it| (it, "/dev/null")))
            .envs(&self.0)
    }
}
