//! `tls`: the certificates of the gateway's own ports.

use std::sync::Arc;

use reachgate_client::tls::{
    key_mismatch_error, provider, read_authorities, read_certificates, read_private_key,
};
use reachgate_core::document::Files;
use reachgate_core::yaml::{Diagnostic, Node};
use rustls::ServerConfig;
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;

/// The TLS settings of a listener.
#[derive(Clone)]
pub(crate) struct ServerTls {
    pub(crate) config: Arc<ServerConfig>,
    pub(crate) verifier: Arc<dyn ClientCertVerifier>,
}

/// Reads `{cert, key, client_ca}`.
pub(crate) fn read_server(node: &Node, files: &Files<'_>) -> Result<ServerTls, Diagnostic> {
    let fields = node.fields(&["cert", "key", "client_ca"])?;
    let verifier = match fields.read("client_ca", |node| read_authorities(node, files))? {
        // A certificate is optional, since other agents may use tokens on the same port.
        Some(roots) => WebPkiClientVerifier::builder_with_provider(roots, provider())
            .allow_unauthenticated()
            .build()
            .map_err(|error| node.diagnostic(format!("`client_ca` cannot be used: {error}")))?,
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let chain = read_certificates(fields.require("cert")?, files)?;
    let key = read_private_key(fields.require("key")?, files)?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| {
            builder.with_client_cert_verifier(Arc::clone(&verifier)).with_single_cert(chain, key)
        })
        .map_err(|error| key_mismatch_error(node, &error))?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(ServerTls { config: Arc::new(config), verifier })
}
