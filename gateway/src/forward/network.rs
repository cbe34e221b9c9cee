//! The real upstream: pooled HTTP connections, and the programs that the gateway runs.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::{HttpConnector, capture_connection};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use parking_lot::Mutex;

use super::{Dispatch, Failure, Sending, Upstream};
use crate::config::{Endpoint, Link, Name, tls};
use crate::protocol::Bridge;
use crate::table::Table;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Uvicorn and Node close an idle connection after 5 s. A call that races with that would be of
/// unknown outcome, so we let go first.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// Bounds a reply's headers, and what is read ahead of a slow caller.
const READ_BUFFER: usize = 128 << 10;

pub(super) type Client =
    hyper_util::client::legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>;

/// Keeps each agent's connections or processes for as long as its configuration stays the same.
#[derive(Default)]
pub struct Network(Mutex<Table<Name, (Link, Arc<Transport>)>>);

enum Transport {
    Http(Box<Client>),
    Stdio(Arc<Bridge>),
}

impl Network {
    fn transport(&self, endpoint: &Endpoint) -> Result<Arc<Transport>, Failure> {
        let mut known = self.0.lock();
        if let Some((_, transport)) =
            known.get(&endpoint.agent).filter(|(link, _)| link.is_same(&endpoint.link))
        {
            return Ok(Arc::clone(transport));
        }
        let transport = Arc::new(match &endpoint.link {
            Link::Http { tls, http2_only } => Transport::Http(Box::new(
                client(tls.as_deref(), *http2_only).map_err(Failure::unsent)?,
            )),
            Link::Program(program) => {
                Transport::Stdio(Bridge::new(endpoint.agent.clone(), Arc::clone(program)))
            }
        });
        known.insert(endpoint.agent.clone(), (endpoint.link.clone(), Arc::clone(&transport)));
        Ok(transport)
    }
}

impl Upstream for Network {
    fn send(&self, dispatch: Dispatch) -> Sending<'_> {
        Box::pin(async {
            let Dispatch { mut request, passage, .. } = dispatch;
            match &*self.transport(&passage.endpoint)? {
                Transport::Stdio(bridge) => {
                    let (caller, subject) = (&passage.caller, passage.chain.user.subject.as_ref());
                    Box::pin(bridge.send(request, caller, subject, &passage.config)).await
                }
                Transport::Http(client) => {
                    passage
                        .connection
                        .lock()
                        .get_or_insert_with(|| capture_connection(&mut request));
                    match client.request(request.map(Full::new)).await {
                        Ok(response) => {
                            Ok(response.map(|body| body.map_err(Into::into).boxed_unsync()))
                        }
                        Err(error) => {
                            Err(Failure { sent: !error.is_connect(), cause: root_cause(&error) })
                        }
                    }
                }
            }
        })
    }
}

pub(super) fn client(
    tls: Option<&rustls::ClientConfig>,
    http2_only: bool,
) -> Result<Client, String> {
    let tls =
        tls.cloned().map_or_else(tls::default_client, Ok).map_err(|error| error.to_string())?;
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    // hyper repeats a request only if no byte of it was written, so none is sent twice.
    Ok(hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(POOL_IDLE_TIMEOUT)
        .http1_max_buf_size(READ_BUFFER)
        .http2_only(http2_only)
        .build(connector.enable_all_versions().wrap_connector(tcp)))
}

pub(super) fn root_cause(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| (*error).source());
    causes.last().unwrap_or(error).to_string()
}
