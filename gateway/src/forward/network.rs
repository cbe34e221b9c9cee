//! The real upstream: pooled HTTP and HTTPS connections.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};

use super::{Dispatch, Failure, Sending, Upstream};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Uvicorn and Node close an idle connection after 5 s. A call that races with that would be of
/// unknown outcome, so we let go first.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Network(Client<HttpsConnector<HttpConnector>, Full<Bytes>>);

impl Network {
    /// Trusts the system's certificate authorities.
    pub fn new() -> io::Result<Self> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let tls = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
        // hyper repeats a request only if no byte of it was written, so none is sent twice.
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(POOL_IDLE_TIMEOUT)
            .build(connector.enable_all_versions().wrap_connector(tcp));
        Ok(Self(client))
    }
}

impl Upstream for Network {
    fn send(&self, dispatch: Dispatch) -> Sending<'_> {
        Box::pin(async {
            match self.0.request(dispatch.request).await {
                Ok(response) => Ok(response.map(|body| body.map_err(Into::into).boxed_unsync())),
                Err(error) => Err(Failure { sent: !error.is_connect(), cause: root_cause(&error) }),
            }
        })
    }
}

pub(super) fn root_cause(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| (*error).source());
    causes.last().unwrap_or(error).to_string()
}
