//! Client certificates. They are verified again from time to time, because a connection can outlive
//! both a certificate and the authority that signed it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use reachgate_core::refusal::Refusal;
use rustls::pki_types::{CertificateDer, UnixTime};

use super::unauthenticated;
use crate::tls::ServerTls;

const REVERIFY_INTERVAL: Duration = Duration::from_secs(10);

/// The certificate that a caller presented on a connection.
pub(crate) struct Certificate {
    chain: Vec<CertificateDer<'static>>,
    names: Vec<String>,
    /// When it was last verified, and under which configuration.
    verified: Mutex<(Instant, ServerTls)>,
}

impl Certificate {
    /// Wraps a chain that a handshake under `tls` has just verified.
    pub(crate) fn new(chain: &[CertificateDer<'static>], tls: &ServerTls) -> Self {
        let leaf = chain.first().and_then(|leaf| webpki::EndEntityCert::try_from(leaf).ok());
        let names = leaf.iter().flat_map(|leaf| {
            leaf.valid_dns_names().chain(leaf.valid_uri_names().filter(|name| name.contains("://")))
        });
        let names = names.map(str::to_owned).collect();
        Self { chain: chain.to_vec(), names, verified: Mutex::new((Instant::now(), tls.clone())) }
    }

    /// The certificate's DNS and URI names, if it is still valid under `tls`.
    pub(crate) fn names(&self, tls: &ServerTls) -> Result<&[String], Refusal> {
        let mut verified = self.verified.lock();
        if verified.0.elapsed() > REVERIFY_INTERVAL || !Arc::ptr_eq(&verified.1.config, &tls.config)
        {
            let verify =
                |(leaf, rest)| tls.verifier.verify_client_cert(leaf, rest, UnixTime::now()).ok();
            let offers_client_auth = tls.verifier.offer_client_auth();
            let valid = self.chain.split_first().filter(|_| offers_client_auth).and_then(verify);
            valid.ok_or_else(|| {
                unauthenticated("the certificate has expired, or is no longer trusted")
            })?;
            *verified = (Instant::now(), tls.clone());
        }
        Ok(&self.names)
    }
}
