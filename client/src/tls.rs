//! Reads certificates and keys, and builds the TLS settings of a client.

use std::sync::{Arc, LazyLock};

use reachgate_core::document::Files;
use reachgate_core::yaml::{Diagnostic, Node, Source};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};

/// Reads `{ca, cert, key}`.
pub fn read_client(node: &Node, files: &Files<'_>) -> Result<Arc<ClientConfig>, Diagnostic> {
    let fields = node.fields(&["ca", "cert", "key"])?;
    let roots =
        fields.read("ca", |node| read_authorities(node, files))?.unwrap_or_else(system_roots);
    let identity = match fields.get("cert").or(fields.get("key")) {
        Some(_) => Some((
            read_certificates(fields.require("cert")?, files)?,
            read_private_key(fields.require("key")?, files)?,
        )),
        None => None,
    };
    client_config(roots, identity).map(Arc::new).map_err(|error| key_mismatch_error(node, &error))
}

/// A client that trusts the system's certificate authorities and presents no certificate.
pub fn default_client() -> Result<ClientConfig, rustls::Error> {
    client_config(system_roots(), None)
}

type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

fn client_config(
    roots: Arc<RootCertStore>,
    identity: Option<Identity>,
) -> Result<ClientConfig, rustls::Error> {
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    match identity {
        Some((chain, key)) => builder.with_client_auth_cert(chain, key),
        None => Ok(builder.with_no_client_auth()),
    }
}

pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

fn system_roots() -> Arc<RootCertStore> {
    static ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        Arc::new(roots)
    });
    Arc::clone(&ROOTS)
}

pub fn read_authorities(node: &Node, files: &Files<'_>) -> Result<Arc<RootCertStore>, Diagnostic> {
    let mut roots = RootCertStore::empty();
    for certificate in read_certificates(node, files)? {
        roots.add(certificate).map_err(|error| {
            node.diagnostic(format!("this is not a valid CA certificate: {error}"))
        })?;
    }
    Ok(Arc::new(roots))
}

pub fn read_certificates(
    node: &Node,
    files: &Files<'_>,
) -> Result<Vec<CertificateDer<'static>>, Diagnostic> {
    let pem = read_pem(node, files)?;
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.text().as_bytes()).collect();
    found.ok().filter(|found| !found.is_empty()).ok_or_else(|| {
        node.diagnostic("this file holds no certificate")
            .help("it must be PEM: `BEGIN CERTIFICATE`")
    })
}

pub fn read_private_key(
    node: &Node,
    files: &Files<'_>,
) -> Result<PrivateKeyDer<'static>, Diagnostic> {
    PrivateKeyDer::from_pem_slice(read_pem(node, files)?.text().as_bytes()).map_err(|_| {
        node.diagnostic("this file holds no private key")
            .help("it must be PEM, without a passphrase")
    })
}

pub fn read_pem(node: &Node, files: &Files<'_>) -> Result<Arc<Source>, Diagnostic> {
    // The usual error would quote the key.
    if node.text()?.contains("-----BEGIN") {
        return Err(node
            .diagnostic("this takes the path of a file, not its content")
            .without_excerpt());
    }
    Source::read(&files.locate(node)?)
        .map_err(|diagnostic| diagnostic.help("it must be a PEM file that this user may read"))
}

pub fn key_mismatch_error(node: &Node, error: &rustls::Error) -> Diagnostic {
    node.diagnostic(format!("this certificate and key cannot be used together: {error}"))
}
