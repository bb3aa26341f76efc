//! The settings for one bucket, from AWS's environment variables and configuration files.

use std::collections::BTreeMap;
use std::io::{Error, ErrorKind, Result};
use std::time::Duration;

use ini::{Ini, Properties};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::signer::Url;
use object_store::{Certificate, ClientOptions};

const KEYS: [&str; 3] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];
/// The first that is set counts.
const ENDPOINTS: [&str; 3] = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];
const REGIONS: [&str; 2] = ["AWS_REGION", "AWS_DEFAULT_REGION"];
const INSTANCE: &str = "SHARDKEEP_INSTANCE_CREDENTIALS";
const TIMEOUT: &str = "SHARDKEEP_S3_TIMEOUT";
const ATTEMPTS: &str = "AWS_MAX_ATTEMPTS";

/// The environment variables that affect a store.
pub(super) fn environment() -> BTreeMap<String, String> {
    let text = std::env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    text.filter(|(name, _)| {
        name.starts_with("AWS_") || [INSTANCE, TIMEOUT, "HOME"].contains(&&**name)
    })
    .collect()
}

/// Checked settings. They hold secrets, so they cannot be printed.
#[derive(Clone, PartialEq)]
pub(super) struct Settings {
    pub(super) bucket: String,
    /// The most attempts at one request.
    pub(super) attempts: u32,
    /// The timeout of one attempt, to which time for its bytes is added.
    pub(super) timeout: Duration,
    variables: BTreeMap<String, String>,
}

pub(super) fn invalid(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, why.into())
}

impl Settings {
    pub(super) fn new(bucket: &str, mut variables: BTreeMap<String, String>) -> Result<Self> {
        variables.retain(|_, value| !value.is_empty());
        let number = |name: &str, default: f64| match variables.get(name).map(|it| it.parse()) {
            None => Ok(default),
            Some(Ok(number)) if number > 0.0 && number < 1e6 => Ok(number),
            Some(_) => Err(invalid(format!("{name} must be a number above 0"))),
        };
        let (attempts, timeout) = (number(ATTEMPTS, 12.0)?.ceil() as u32, number(TIMEOUT, 30.0)?);
        let timeout = Duration::from_secs_f64(timeout);
        let mut settings = Self { bucket: bucket.to_owned(), attempts, timeout, variables };
        settings.add_profile()?;
        settings.check().map(|()| settings)
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str)
    }

    fn is_on(&self, name: &str) -> bool {
        self.get(name).is_some_and(|it| ["1", "true", "yes", "on"].contains(&&*it.to_lowercase()))
    }

    fn has_keys(&self) -> bool {
        KEYS[..2].iter().any(|name| self.get(name).is_some())
    }

    pub(super) fn uses_instance(&self) -> bool {
        !self.has_keys() && self.is_on(INSTANCE)
    }

    /// Whether the server is to be asked for conditional writes.
    pub(super) fn has_conditions(&self) -> bool {
        self.get("AWS_CONDITIONAL_PUT") != Some("disabled")
    }

    pub(super) fn region(&self) -> &str {
        REGIONS.iter().find_map(|name| self.get(name)).unwrap_or("us-east-1")
    }

    fn endpoint(&self) -> Option<&str> {
        ENDPOINTS.iter().find_map(|name| self.get(name))
    }

    /// Names the server in messages.
    pub(super) fn server(&self) -> String {
        self.endpoint().map_or_else(|| format!("AWS in {}", self.region()), str::to_owned)
    }

    /// Takes the secrets out of text that a server or a library wrote.
    pub(super) fn redact(&self, text: &str) -> String {
        let secrets = KEYS.iter().filter_map(|name| self.get(name)).filter(|it| it.len() >= 8);
        secrets.fold(text.to_owned(), |text, secret| text.replace(secret, "(hidden)"))
    }

    /// One section of the file that `variable` names, or else of `name` in its usual place.
    fn section(&self, variable: &str, name: &str, section: &str) -> Result<Option<Properties>> {
        let usual = || Some(format!("{}/.aws/{name}", self.get("HOME")?));
        let Some(path) = self.get(variable).map(str::to_owned).or_else(usual) else {
            return Ok(None);
        };
        match Ini::load_from_file_noescape(&path) {
            Ok(file) => Ok(file.section(Some(section)).cloned()),
            Err(ini::Error::Io(error)) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(ini::Error::Io(error)) => Err(invalid(format!("cannot read {path}: {error}"))),
            Err(ini::Error::Parse(error)) => {
                Err(invalid(format!("{path} is malformed near line {}", error.line)))
            }
        }
    }

    /// Takes the settings that no variable gives from the AWS profile.
    fn add_profile(&mut self) -> Result<()> {
        let name = self.get("AWS_PROFILE").unwrap_or("default");
        let heading = if name == "default" { name.to_owned() } else { format!("profile {name}") };
        let sections = [
            self.section("AWS_SHARED_CREDENTIALS_FILE", "credentials", name),
            self.section("AWS_CONFIG_FILE", "config", &heading),
        ];
        // With keys in the variables, a job does not depend on files that it has not asked for.
        let is_needed = !self.has_keys() || name != "default";
        let mut found = Vec::new();
        for section in sections {
            found.extend(section.or_else(|error| if is_needed { Err(error) } else { Ok(None) })?);
        }
        if found.is_empty() && name != "default" {
            return Err(invalid(format!(
                "AWS_PROFILE is {name}, and AWS's files have no such profile"
            )));
        }
        for section in found {
            let keys = KEYS.iter().filter(|_| !self.has_keys()).map(|it| (*it, it.to_lowercase()));
            let mut wanted = Vec::from_iter(keys);
            if REGIONS.iter().all(|name| self.get(name).is_none()) {
                wanted.push((REGIONS[0], "region".into()));
            }
            wanted.extend(self.endpoint().is_none().then(|| (ENDPOINTS[0], "endpoint_url".into())));
            for (variable, setting) in wanted {
                match section.get(setting).filter(|it| !it.is_empty()) {
                    Some(value) => self.variables.insert(variable.into(), value.into()),
                    None => self.variables.remove(variable),
                };
            }
        }
        Ok(())
    }

    /// Rejects malformed settings, many of which would make object_store panic.
    fn check(&self) -> Result<()> {
        let is_garbled = |name: &&&str| {
            self.get(name).is_some_and(|it| !it.bytes().all(|it| it.is_ascii_graphic()))
        };
        if let Some(name) = KEYS.iter().chain(&ENDPOINTS).find(is_garbled) {
            return Err(invalid(format!(
                "{name} has a space, a line break or a character outside ASCII"
            )));
        }
        if !self.region().bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it)) {
            return Err(invalid("AWS_REGION must be a region's name, such as us-east-1"));
        }
        let is_plain = |text: &str| {
            let is_plain = |url: Url| {
                ["http", "https"].contains(&url.scheme())
                    && url.query().or(url.fragment()).is_none()
            };
            !text.contains('@')
                && text.parse::<http::Uri>().is_ok_and(|it| it.scheme().is_some())
                && Url::parse(text).is_ok_and(is_plain)
        };
        if !self.endpoint().is_none_or(is_plain) {
            return Err(invalid(
                "AWS_ENDPOINT_URL must be like https://HOST:PORT, with no user or password",
            ));
        }
        let why = match KEYS.map(|name| self.get(name).is_some()) {
            [true, true, _] => return Ok(()),
            [true, false, _] => format!("{} is set, but {} is not", KEYS[0], KEYS[1]),
            [false, true, _] => format!("{} is set, but {} is not", KEYS[1], KEYS[0]),
            _ if self.is_on(INSTANCE) || self.is_on("AWS_SKIP_SIGNATURE") => return Ok(()),
            _ => format!(
                "there are no credentials; set {} and {}, or AWS_PROFILE for a profile with keys; \
                 or set {INSTANCE}=1 to use the role of this instance, container or pod",
                KEYS[0], KEYS[1]
            ),
        };
        Err(Error::new(ErrorKind::PermissionDenied, why))
    }

    /// The options of the connections. The caller applies its own timeouts.
    fn client_options(&self) -> Result<ClientOptions> {
        let is_plain_http = self.endpoint().is_some_and(|it| it.starts_with("http://"));
        let options = ClientOptions::new().with_allow_http(is_plain_http).with_timeout_disabled();
        let Some(path) = self.get("AWS_CA_BUNDLE").filter(|_| !is_plain_http) else {
            // Loading the system's certificates takes a while, and fails where there are none.
            return Ok(options.with_no_system_certificates(is_plain_http && !self.uses_instance()));
        };
        let unreadable =
            |error: Error| invalid(format!("cannot read AWS_CA_BUNDLE, {path}: {error}"));
        let bundle = std::fs::read(path)
            .and_then(|pem| Certificate::from_pem_bundle(&pem).map_err(Error::other));
        let certificates = bundle.map_err(unreadable)?;
        Ok(certificates.into_iter().fold(options, ClientOptions::with_root_certificate))
    }

    pub(super) fn builder(&self) -> Result<AmazonS3Builder> {
        let mut builder = AmazonS3Builder::new().with_client_options(self.client_options()?);
        for (name, value) in &self.variables {
            if let Ok(key) = name.to_ascii_lowercase().parse() {
                builder = builder.with_config(key, value);
            }
        }
        if let Some(address) = self.get("AWS_EC2_METADATA_SERVICE_ENDPOINT") {
            builder = builder.with_metadata_endpoint(address.trim_end_matches('/'));
        }
        if let Some(endpoint) = self.endpoint() {
            builder = builder.with_config(AmazonS3ConfigKey::S3Endpoint, endpoint);
        }
        if !self.has_keys() && !self.uses_instance() {
            // Without keys, object_store would turn to the metadata address.
            builder = builder.with_access_key_id("anonymous").with_secret_access_key("anonymous");
        }
        builder = builder.with_bucket_name(&self.bucket).with_region(self.region());
        Ok(builder.with_disable_bulk_delete(true))
    }
}
