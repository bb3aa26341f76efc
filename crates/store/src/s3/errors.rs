//! What a server says when it refuses a request, and what that means for the caller.
//!
//! These replies are caught below object_store, whose errors hide the status and quote the body.
//! A reply about a bad signature repeats the request, session token included.

use std::error::Error as AnyError;
use std::fmt;
use std::io::{Error, ErrorKind};
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};
use serde::Deserialize;

use super::settings::Settings;

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct ErrorResponse {
    #[serde(skip)]
    status: u16,
    code: String,
    message: String,
    /// The bucket's region, if the server reports it.
    region: Option<String>,
}

/// An error and its causes.
pub(super) fn chain<'a>(
    error: &'a (dyn AnyError + 'static),
) -> impl Iterator<Item = &'a (dyn AnyError + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

impl ErrorResponse {
    pub(super) fn cause_of<'a>(error: &'a (dyn AnyError + 'static)) -> Option<&'a Self> {
        chain(error).find_map(|cause| cause.downcast_ref())
    }

    /// Whether the same request may succeed later.
    pub(super) fn is_transient(&self) -> bool {
        matches!(self.status, 408 | 409 | 429 | 500 | 502..=504)
            || ["RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"]
                .contains(&&*self.code)
    }

    pub(super) fn explain(&self, settings: &Settings) -> Error {
        let (bucket, server, given) = (&settings.bucket, settings.server(), settings.region());
        let region = self.region.as_deref().filter(|&it| it != given && !it.is_empty());
        let (kind, why) = match (self.status, &*self.code, region) {
            (404, "NoSuchBucket", _) => {
                (ErrorKind::InvalidInput, format!("there is no bucket {bucket} at {server}"))
            }
            (301 | 400, _, Some(region)) => (
                ErrorKind::InvalidInput,
                format!(
                    "the bucket {bucket} is in {region}, not in {given}; set AWS_REGION={region}"
                ),
            ),
            (301, ..) | (_, "AuthorizationHeaderMalformed", _) => (
                ErrorKind::InvalidInput,
                format!("the bucket {bucket} is not in {given}; set AWS_REGION to its region"),
            ),
            (_, "InvalidAccessKeyId", _) => (
                ErrorKind::PermissionDenied,
                format!("{server} does not know the access key; check AWS_ACCESS_KEY_ID"),
            ),
            (_, "SignatureDoesNotMatch", _) => (
                ErrorKind::PermissionDenied,
                format!("{server} refuses the signature; check AWS_SECRET_ACCESS_KEY"),
            ),
            (_, "ExpiredToken" | "InvalidToken" | "InvalidTokenId", _) => (
                ErrorKind::PermissionDenied,
                format!(
                    "{server} refuses the session token, which may have expired; renew AWS_SESSION_TOKEN"
                ),
            ),
            // The reply to a HEAD has no body, and so no code.
            (403, "", _) => (
                ErrorKind::PermissionDenied,
                format!(
                    "{server} answered {self}; check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and the keys' permissions"
                ),
            ),
            (status, code, _) => {
                let kind = match status {
                    401 | 403 => ErrorKind::PermissionDenied,
                    404 => ErrorKind::NotFound,
                    304 | 412 => ErrorKind::AlreadyExists,
                    416 => ErrorKind::UnexpectedEof,
                    507 => ErrorKind::StorageFull,
                    _ if code.contains("Quota") => ErrorKind::QuotaExceeded,
                    _ => ErrorKind::Other,
                };
                (kind, format!("{server} answered {self}"))
            }
        };
        Error::new(kind, settings.redact(&why))
    }
}

impl fmt::Display for ErrorResponse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reason =
            http::StatusCode::from_u16(self.status).ok().and_then(|it| it.canonical_reason());
        let text = match &*self.code {
            "" => reason.unwrap_or_default().to_owned(),
            code => format!("{code}: {}", self.message),
        };
        // Cut between words, because half of a secret would not be found and redacted.
        let fitting = text.split_whitespace().scan(0, |len, word| {
            *len += word.len() + 1;
            (*len <= 300).then(|| word.replace(char::is_control, ""))
        });
        let text = Vec::from_iter(fitting).join(" ");
        write!(f, "{} {text}", self.status)
    }
}

impl AnyError for ErrorResponse {}

/// Connections on which every reply but success is an [`ErrorResponse`].
#[derive(Debug)]
struct Connections(HttpClient);

/// Makes [`Connections`] for object_store, and keeps them for requests that it cannot make.
#[derive(Debug, Clone, Default)]
pub(super) struct Connector(pub(super) Arc<OnceLock<HttpClient>>);

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let client = HttpClient::new(Connections(ReqwestConnector::default().connect(options)?));
        Ok(self.0.get_or_init(|| client).clone())
    }
}

#[async_trait]
impl HttpService for Connections {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let response = self.0.execute(request).await?;
        if response.status().is_success() {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let parsed: ErrorResponse =
            quick_xml::de::from_reader(&body.bytes().await?[..]).unwrap_or_default();
        let header = head.headers.get("x-amz-bucket-region").and_then(|it| it.to_str().ok());
        let region = header.map(str::to_owned).or(parsed.region);
        let response = ErrorResponse { status: head.status.as_u16(), region, ..parsed };
        Err(HttpError::new(HttpErrorKind::Unknown, response))
    }
}
