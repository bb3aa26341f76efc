//! The settings of an AWS profile, found as AWS's own tools find them.

use std::collections::BTreeMap;
use std::io::{Error, ErrorKind, Result};

use ini::{Ini, ParseOption};

/// By name. A nested setting's name is `outer.inner`.
pub(super) type Section = BTreeMap<String, String>;

/// One profile's sections in the two files. A setting in `credentials` comes first.
#[derive(Default)]
pub(super) struct Profile {
    pub(super) credentials: Option<Section>,
    pub(super) config: Option<Section>,
    /// The section that its setting `services` names.
    pub(super) services: Option<Section>,
}

pub(super) fn invalid(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, why.into())
}

impl Profile {
    pub(super) fn read(
        name: &str,
        credentials: Option<String>,
        config: Option<String>,
    ) -> Result<Self> {
        let (credentials, config) = (load(credentials)?, load(config)?);
        let is_it =
            |words: &[&str]| words == ["profile", name] || name == "default" && words == [name];
        let mut profile = Self {
            credentials: section(&credentials, |words| words.join(" ") == name),
            config: section(&config, is_it),
            services: None,
        };
        if let Some(services) = profile.get("services") {
            let missing = || {
                invalid(format!(
                    "the AWS profile {name} names the services {services}, which have no section"
                ))
            };
            profile.services = Some(
                section(&config, |words| words == ["services", services]).ok_or_else(missing)?,
            );
        }
        Ok(profile)
    }

    pub(super) fn sections(&self) -> impl Iterator<Item = &Section> {
        self.credentials.iter().chain(&self.config)
    }

    pub(super) fn get(&self, setting: &str) -> Option<&str> {
        self.sections().find_map(|it| it.get(setting)).map(String::as_str)
    }

    pub(super) fn endpoint(&self) -> Option<&str> {
        let own = self.services.as_ref().and_then(|it| it.get("s3.endpoint_url"));
        own.map(String::as_str).or(self.get("endpoint_url"))
    }
}

/// The settings of all sections whose heading's words pass `is_wanted`. A later one wins.
fn section(file: &Ini, is_wanted: impl Fn(&[&str]) -> bool) -> Option<Section> {
    let is_wanted = |heading: &str| {
        is_wanted(&Vec::from_iter(
            heading.split_whitespace().map(|it| it.trim_matches(['"', '\''])),
        ))
    };
    let mut found = file.iter().filter(|it| it.0.is_some_and(is_wanted)).peekable();
    found.peek()?;
    let settings = found.flat_map(|it| it.1.iter()).filter(|it| !it.1.is_empty());
    Some(settings.map(|(name, value)| (name.to_lowercase(), value.to_owned())).collect())
}

/// A file that is not there is empty.
fn load(path: Option<String>) -> Result<Ini> {
    let Some(path) = path else { return Ok(Ini::new()) };
    let text = match std::fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        text => text.map_err(|error| invalid(format!("cannot read {path}: {error}")))?,
    };
    let options = ParseOption { enabled_escape: false, ..ParseOption::default() };
    Ini::load_from_str_opt(&flatten(text.trim_start_matches('\u{feff}')), options)
        .map_err(|error| invalid(format!("{path} is malformed near line {}", error.line)))
}

/// AWS nests settings by indenting them below one that has no value. This gives them full names.
fn flatten(text: &str) -> String {
    let mut outer: Option<(usize, &str)> = None;
    let lines = text.lines().map(|line| {
        let (indent, line) = (line.len() - line.trim_start().len(), line.trim());
        match outer {
            _ if line.is_empty() || line.starts_with(['#', ';']) => {}
            Some((depth, name)) if indent > depth => return format!("{name}.{line}\n"),
            _ => {
                outer = line
                    .split_once('=')
                    .filter(|it| it.1.is_empty())
                    .map(|it| (indent, it.0.trim()))
            }
        }
        format!("{line}\n")
    });
    lines.collect()
}
