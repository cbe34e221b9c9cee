//! The real upstream: pooled HTTP connections, and the programs that the gateway runs.

use std::collections::HashMap;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use parking_lot::Mutex;

use super::{Dispatch, Failure, Sending, Upstream};
use crate::config::{Endpoint, Link, Name, tls};
use crate::protocol::Bridge;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Uvicorn and Node close an idle connection after 5 s. A call that races with that would be of
/// unknown outcome, so we let go first.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// Bounds a reply's headers, and what is read ahead of a slow caller.
const READ_BUFFER: usize = 128 << 10;
const LARGEST_DOCUMENT: usize = 1 << 20;

type Client = hyper_util::client::legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>;

/// Keeps each agent's connections or processes for as long as its configuration stays the same.
#[derive(Default)]
pub struct Network(Mutex<HashMap<Name, (Link, Arc<Transport>)>>);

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
            let Dispatch { request, passage, .. } = dispatch;
            match &*self.transport(&passage.endpoint)? {
                Transport::Stdio(bridge) => {
                    bridge
                        .send(
                            request,
                            &passage.caller,
                            passage.chain.user.subject.as_ref(),
                            &passage.config,
                        )
                        .await
                }
                Transport::Http(client) => match client.request(request.map(Full::new)).await {
                    Ok(response) => {
                        Ok(response.map(|body| body.map_err(Into::into).boxed_unsync()))
                    }
                    Err(error) => {
                        Err(Failure { sent: !error.is_connect(), cause: root_cause(&error) })
                    }
                },
            }
        })
    }
}

fn client(tls: Option<&rustls::ClientConfig>, http2_only: bool) -> Result<Client, String> {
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

/// Gets a small document from an address that the operator gave.
pub(crate) async fn fetch(url: &str) -> Result<Vec<u8>, String> {
    let get = async {
        let uri = url.parse().map_err(|_| "the address is not valid")?;
        let response = client(None, false)?.get(uri).await.map_err(|error| root_cause(&error))?;
        if !response.status().is_success() {
            return Err(format!("the server answered {}", response.status()));
        }
        let (mut body, mut bytes) = (response.into_body(), Vec::new());
        while let Some(frame) = body.frame().await {
            bytes.extend(
                frame.map_err(|error| root_cause(&error))?.data_ref().into_iter().flatten(),
            );
            if bytes.len() > LARGEST_DOCUMENT {
                return Err("the document is too large".to_owned());
            }
        }
        Ok(bytes)
    };
    tokio::time::timeout(CONNECT_TIMEOUT, get)
        .await
        .unwrap_or_else(|_| Err("the server did not answer".to_owned()))
}

pub(super) fn root_cause(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| (*error).source());
    causes.last().unwrap_or(error).to_string()
}
