//! TLS settings, built on first use and shared: reading the system's roots takes milliseconds.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

use super::{Error, ErrorKind, sse};
use crate::lock::Lock;

/// The operator's bundle, and the variables that replace the system's roots.
type Trust = (Option<Vec<u8>>, [Option<OsString>; 2]);

static CONFIGS: Lock<BTreeMap<Trust, Arc<ClientConfig>>> = Lock::new(BTreeMap::new());

/// Trusts the system's roots (or `SSL_CERT_FILE`) and `ca_bundle`. It reads files, so it blocks.
pub fn config(ca_bundle: Option<&Path>) -> Result<Arc<ClientConfig>, Error> {
    let unusable = |why: &dyn std::fmt::Display| {
        let path = ca_bundle.unwrap_or(Path::new("")).display();
        Error::new(ErrorKind::Unsent, format!("cannot use the CA bundle {path}: {why}"))
    };
    let bundle = ca_bundle.map(std::fs::read).transpose().map_err(|error| unusable(&error))?;
    let trust = (bundle, ["SSL_CERT_FILE", "SSL_CERT_DIR"].map(std::env::var_os));
    if let Some(config) = CONFIGS.lock().get(&trust) {
        return Ok(config.clone());
    }

    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() {
        roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned());
    }
    if let Some(pem) = &trust.0 {
        let pem = pem.strip_prefix(sse::BOM).unwrap_or(pem);
        let (added, _) = roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem).flatten());
        if added == 0 {
            return Err(unusable(&"it holds no PEM certificate"));
        }
    }
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds on every platform without CMake")]
    let config = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .with_safe_default_protocol_versions()
        .expect("ring supports the default versions")
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(CONFIGS.lock().entry(trust).or_insert(Arc::new(config)).clone())
}
