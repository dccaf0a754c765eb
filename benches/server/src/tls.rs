//! TLS under a certificate authority made for this one run.

use std::{fs, path::Path, sync::Arc};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, crypto::ring, pki_types::PrivateKeyDer},
};

use crate::Outcome;

/// Writes the authority's certificate to `ca_file`, for clients to trust. Neither key leaves memory.
pub fn acceptor(ca_file: &Path) -> Outcome<TlsAcceptor> {
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, "bench-server test CA");
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    fs::write(ca_file, authority.pem())?;

    let key = KeyPair::generate()?;
    let mut leaf = CertificateParams::new(["localhost".into(), "127.0.0.1".into()])?;
    leaf.use_authority_key_identifier_extension = true;
    let chain = vec![leaf.signed_by(&key, &authority)?.into()];
    let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds quickly, and no handshake is timed")]
    let config = ServerConfig::builder_with_provider(ring::default_provider().into());
    Ok(Arc::new(config.with_safe_default_protocol_versions()?.with_no_client_auth().with_single_cert(chain, key)?)
        .into())
}
