//! A URL, parsed once into everything that a request needs.

use std::fmt;
use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderValue, Uri};
use percent_encoding::percent_decode_str;
use url::{Position, Url};

use super::Refusal;

/// A host with its spelling removed: `0x7f.1` is an address, and `Example.COM.` is `example.com`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Host {
    Name(String),
    Address(IpAddr),
}

impl Host {
    pub fn parse(text: &str) -> Option<Self> {
        if let Ok(address) = text.parse::<IpAddr>() {
            return Some(Self::Address(address.to_canonical()));
        }
        Some(match url::Host::parse(text).ok()? {
            url::Host::Domain(name) => Self::Name(name.trim_end_matches('.').to_owned()),
            url::Host::Ipv4(address) => Self::Address(address.into()),
            url::Host::Ipv6(address) => Self::Address(address.to_canonical()),
        })
    }
}

/// Where a socket goes. This much of a URL is safe to show.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub tls: bool,
    pub host: Host,
    pub port: u16,
}

impl Origin {
    pub fn of(uri: &Uri) -> Option<Self> {
        let tls = match uri.scheme_str()? {
            "https" => true,
            "http" => false,
            _ => return None,
        };
        let port = uri.port_u16().unwrap_or(if tls { 443 } else { 80 });
        (port != 0).then_some(Self { tls, host: Host::parse(uri.host()?)?, port })
    }

    /// `host:port`
    pub fn authority(&self) -> String {
        match &self.host {
            Host::Name(name) => format!("{name}:{}", self.port),
            Host::Address(address) => std::net::SocketAddr::new(*address, self.port).to_string(),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", if self.tls { "https" } else { "http" }, self.authority())
    }
}

/// Has no `Debug` on purpose: a path or query may hold a secret.
#[derive(Clone)]
pub struct Target {
    url: Url,
    /// The URL without credentials and fragment.
    pub uri: Uri,
    pub origin: Origin,
    /// The URL's user name and password, as an `Authorization` value.
    pub credentials: Option<HeaderValue>,
}

impl Target {
    pub fn parse(text: &str) -> Result<Self, Refusal> {
        Self::resolve(None, text)
    }

    /// The target that a redirect or an `endpoint` event means by `reference`.
    pub fn join(&self, reference: &str) -> Result<Self, Refusal> {
        Self::resolve(Some(&self.url), reference)
    }

    fn resolve(base: Option<&Url>, text: &str) -> Result<Self, Refusal> {
        let invalid = |why: &dyn fmt::Display| Refusal(format!("the URL is not valid: {why}"));
        // Parsers disagree about these, so the host that someone approved might not be the one dialled.
        if text.contains(|c: char| c == '\\' || c.is_control()) {
            return Err(invalid(&"it holds a backslash or a control character"));
        }
        let url = Url::options().base_url(base).parse(text).map_err(|error| match error {
            url::ParseError::RelativeUrlWithoutBase => invalid(&"it must start with http:// or https://"),
            error => invalid(&error),
        })?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err(invalid(&"it must start with http:// or https://"));
        }
        let bare = format!("{}://{}", url.scheme(), &url[Position::BeforeHost..Position::AfterQuery]);
        let uri = Uri::try_from(bare).map_err(|error| invalid(&error))?;
        let origin = Origin::of(&uri).ok_or_else(|| invalid(&"it has no usable host and port"))?;
        Ok(Self { credentials: basic_credentials(&url), url, uri, origin })
    }
}

fn basic_credentials(url: &Url) -> Option<HeaderValue> {
    if url.username().is_empty() && url.password().is_none() {
        return None;
    }
    let pair = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    let encoded = BASE64_STANDARD.encode(percent_decode_str(&pair).collect::<Vec<u8>>());
    let mut value = HeaderValue::try_from(format!("Basic {encoded}")).ok()?;
    value.set_sensitive(true);
    Some(value)
}
