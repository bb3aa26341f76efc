//! Blocking requests to one bucket, with timeouts and a bounded number of retries.

use std::io::{Error, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{Method, Request};
use object_store::RetryConfig;
use object_store::aws::AmazonS3;
use object_store::client::{HttpError, HttpErrorKind, HttpRequestBody};
use object_store::path::Path as Key;
use object_store::signer::{SignedUrlOptions, Signer};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle, Runtime};

use super::errors::{Connector, ErrorResponse, chain};
use super::settings::Settings;
use crate::waiting::{TICK, is_cancelled};

/// An attempt is allowed time for its bytes at this rate.
const LEAST_BYTES_PER_SECOND: f64 = (256 << 10) as f64;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// No attempt starts later than this after the first, well within the ranks' default timeout.
const MOST_RETRY_TIME: Duration = Duration::from_secs(180);
/// The limit for cleanup, and for a server that has never answered: its address is probably wrong.
pub(super) const FEW_ATTEMPTS: u32 = 3;
const MOST_CLIENTS: usize = 8;

pub(super) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why one attempt failed.
pub(super) type Failure = Box<dyn std::error::Error + Send + Sync>;

pub(super) struct Client {
    pub(super) s3: AmazonS3,
    pub(super) settings: Settings,
    /// Whether the server has been seen to honour a condition.
    pub(super) honours_conditions: AtomicBool,
    has_answered: AtomicBool,
    connector: Connector,
    runtime: Handle,
}

/// The threads that drive one process's connections, and its latest clients.
struct Process {
    id: u32,
    runtime: Runtime,
    clients: Vec<Arc<Client>>,
}

static PROCESS: Mutex<Option<Process>> = Mutex::new(None);

fn with_process<T>(work: impl FnOnce(&mut Process) -> T) -> Result<T> {
    let (mut process, id) = (PROCESS.lock(), std::process::id());
    // A forked child has none of the threads, and must leave its parent's connections alone.
    std::mem::forget(process.take_if(|it| it.id != id));
    if let Some(process) = &mut *process {
        return Ok(work(process));
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(8);
    let mut builder = Builder::new_multi_thread();
    let runtime =
        builder.worker_threads(threads).thread_name("shardkeep-s3").enable_all().build()?;
    Ok(work(process.insert(Process { id, runtime, clients: Vec::new() })))
}

impl Client {
    /// Calls with equal settings share their connections.
    pub(super) fn shared(settings: Settings) -> Result<Arc<Self>> {
        let (known, runtime) = with_process(|process| {
            let known = process.clients.iter().find(|it| it.settings == settings);
            (known.cloned(), process.runtime.handle().clone())
        })?;
        if let Some(known) = known {
            return Ok(known);
        }
        let client = Arc::new(Self::new(settings, runtime)?);
        with_process(|process| {
            process.clients.insert(0, client.clone());
            process.clients.truncate(MOST_CLIENTS);
            client
        })
    }

    fn new(settings: Settings, runtime: Handle) -> Result<Self> {
        let failed = |kind, what: &str, error: object_store::Error| {
            Error::new(kind, settings.redact(&format!("{what}: {}", root_cause(&error))))
        };
        let invalid = |error| failed(ErrorKind::InvalidInput, "the AWS settings are wrong", error);
        let retries = |max_retries| RetryConfig { max_retries, ..RetryConfig::default() };
        let (mut builder, connector) = (settings.builder()?, Connector::default());
        if settings.uses_instance() {
            // Built without our connector, since a credential provider needs to see error responses.
            let own = builder.clone().with_retry(retries(3)).build().map_err(invalid)?;
            let denied = |error| {
                failed(ErrorKind::PermissionDenied, "this instance gave no credentials", error)
            };
            wait(&runtime, settings.timeout, own.credentials().get_credential())?
                .map_err(denied)?;
            builder = builder.with_credentials(own.credentials().clone());
        }
        let builder = builder.with_http_connector(connector.clone()).with_retry(retries(0));
        let (s3, (honours_conditions, has_answered)) =
            (builder.build().map_err(invalid)?, Default::default());
        Ok(Self { s3, settings, honours_conditions, has_answered, connector, runtime })
    }

    /// Makes a request that moves about `bytes`, and retries it after transient failures.
    ///
    /// object_store's own retries would repeat a conditional write silently, and not a broken listing.
    pub(super) fn call<T>(
        &self,
        bytes: usize,
        attempt: impl AsyncFnMut() -> Result<T, Failure>,
    ) -> Result<T> {
        self.call_at_most(self.settings.attempts, bytes, attempt)
    }

    pub(super) fn call_at_most<T>(
        &self,
        attempts: u32,
        bytes: usize,
        mut attempt: impl AsyncFnMut() -> Result<T, Failure>,
    ) -> Result<T> {
        let allowed =
            self.settings.timeout + Duration::from_secs_f64(bytes as f64 / LEAST_BYTES_PER_SECOND);
        let (started, mut pause, mut made) = (Instant::now(), FIRST_PAUSE, 0);
        loop {
            let outcome =
                wait(&self.runtime, allowed, attempt()).unwrap_or_else(|late| Err(late.into()));
            let failure = match outcome {
                Ok(result) => {
                    self.has_answered.store(true, Relaxed);
                    return Ok(result);
                }
                Err(failure) => failure,
            };
            let response = ErrorResponse::cause_of(&*failure);
            let has_answered =
                self.has_answered.fetch_or(response.is_some(), Relaxed) || response.is_some();
            let error =
                response.map_or_else(|| self.explain(&failure), |it| it.explain(&self.settings));
            if response.is_some_and(|it| !it.is_transient()) {
                return Err(error);
            }
            made += 1;
            let most = if has_answered { attempts } else { attempts.min(FEW_ATTEMPTS) };
            if made >= most || started.elapsed() > MOST_RETRY_TIME {
                let why = format!("{error} (attempt {made}, after {:.1?})", started.elapsed());
                return Err(Error::new(error.kind(), why));
            }
            tracing::debug!(target: "shardkeep", attempt = made, "repeating a request: {error}");
            // The jitter keeps ranks that were throttled together from retrying together.
            let until = Instant::now() + pause.mul_f64(0.5 + fastrand::f64() / 2.0);
            while let Some(left) = until.checked_duration_since(Instant::now()) {
                // The first pauses are short, and the cleanup after Ctrl-C needs them.
                if is_cancelled() && made > FEW_ATTEMPTS {
                    return Err(error);
                }
                std::thread::sleep(left.min(TICK));
            }
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    /// Describes a failure without an error response.
    fn explain(&self, failure: &Failure) -> Error {
        let http = chain(&**failure).find_map(|it| it.downcast_ref().map(HttpError::kind));
        let (server, cause) = (self.settings.server(), root_cause(&**failure));
        let (kind, why) = match http {
            Some(HttpErrorKind::Connect) => {
                (ErrorKind::Other, format!("no connection to {server}: {cause}"))
            }
            _ if failure.is::<Error>() || http == Some(HttpErrorKind::Timeout) => {
                (ErrorKind::TimedOut, format!("{server} did not answer in time"))
            }
            _ => (ErrorKind::Other, format!("a request to {server} failed: {cause}")),
        };
        Error::new(kind, self.settings.redact(&why))
    }

    /// One attempt at a request that object_store has no call for. Returns the reply's body.
    pub(super) async fn request(
        &self,
        method: Method,
        key: &Key,
        options: &SignedUrlOptions,
    ) -> Result<Bytes, Failure> {
        let lifetime = Duration::from_secs(900);
        let url = self.s3.signed_url_opts(method.clone(), key, lifetime, options).await?;
        let mut request =
            Request::builder().method(method).uri(url.as_str()).body(HttpRequestBody::empty())?;
        *request.headers_mut() = options.signed_headers.clone();
        let connections = self.connector.0.get().ok_or("the client has no connections")?;
        Ok(connections.execute(request).await?.into_body().bytes().await?)
    }
}

/// Runs `work` on this thread. Unlike tokio's `block_on`, it may be called inside another runtime.
fn wait<T>(runtime: &Handle, allowed: Duration, work: impl Future<Output = T>) -> Result<T> {
    let _inside = runtime.enter();
    Ok(pollster::block_on(tokio::task::unconstrained(tokio::time::timeout(allowed, work)))?)
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    chain(error).last().map(ToString::to_string).unwrap_or_default()
}
