//! The real upstream: pooled HTTP connections, and the programs that the gateway runs.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use http::{HeaderName, Request};
use http_body_util::BodyExt;
use hyper_util::client::legacy::connect::capture_connection;
use parking_lot::Mutex;
use reachgate_client::error::{ClientError, root_cause};
use reachgate_client::pool::{Client, build_client, send_with_hyper};
use reachgate_client::proxy;
use reachgate_core::fast_hash::FastMap;
use reachgate_core::id::Name;
use reachgate_core::protocol::Outbound;

use super::plain::Pool;
use super::reply_headers::is_returned;
use super::stdio::StdioBridge;
use super::{Dispatch, ResponseFuture, SendError, SendProgress, Upstream};
use crate::settings::{UpstreamSettings, UpstreamTransport};

/// How long to wait for programs to exit. One that outlasts SIGKILL is not waited for.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// Keeps each agent's connections or processes for as long as its configuration stays the same.
#[derive(Default)]
pub struct Network(Mutex<FastMap<Name, Transports>>);

struct Transports {
    /// The settings that the transports were built from.
    built_from: UpstreamTransport,
    /// The transport for each origin. An agent with a canary has two.
    by_origin: Vec<(String, Transport)>,
}

/// The way in which requests reach an agent.
#[derive(Clone)]
enum Transport {
    Plain(Arc<Pool>),
    /// hyper's client, which is used for TLS, HTTP/2 or a proxy.
    Hyper(Arc<Client>),
    Stdio(Arc<StdioBridge>),
}

impl Transport {
    fn new(
        UpstreamSettings { address, transport, .. }: &UpstreamSettings,
    ) -> Result<Self, ClientError> {
        let origin = &address.url.origin;
        let is_direct = origin.parse().is_ok_and(|url| proxy::for_address(&url).is_none());
        Ok(match transport {
            UpstreamTransport::Http { http2_only: false, .. }
                if origin.starts_with("http:") && is_direct =>
            {
                Self::Plain(Arc::new(Pool::new(origin.clone())))
            }
            UpstreamTransport::Http { tls, http2_only } => {
                Self::Hyper(Arc::new(build_client(tls.as_deref(), *http2_only)?))
            }
            UpstreamTransport::Program(program) => {
                Self::Stdio(StdioBridge::new(address.agent.clone(), Arc::clone(program)))
            }
        })
    }
}

impl Network {
    fn transport(&self, settings: &UpstreamSettings) -> Result<Transport, ClientError> {
        let (mut all, origin) = (self.0.lock(), &settings.address.url.origin);
        let known = all
            .get_mut(&settings.address.agent)
            .filter(|known| known.built_from.is_same(&settings.transport));
        let mut transports = known.iter().flat_map(|known| &known.by_origin);
        if let Some((_, transport)) = transports.find(|(known_origin, _)| known_origin == origin) {
            return Ok(transport.clone());
        }
        let transport = Transport::new(settings)?;
        let mut by_origin = known.map_or_else(Vec::new, |it| std::mem::take(&mut it.by_origin));
        by_origin.push((origin.clone(), transport.clone()));
        all.insert(
            settings.address.agent.clone(),
            Transports { built_from: settings.transport.clone(), by_origin },
        );
        Ok(transport)
    }
}

impl Upstream for Network {
    fn process_counts(&self) -> Vec<(Name, usize)> {
        let count = |(agent, transports): (&Name, &Transports)| match transports.by_origin.first() {
            Some((_, Transport::Stdio(bridge))) => Some((agent.clone(), bridge.process_count())),
            _ => None,
        };
        self.0.lock().iter().filter_map(count).collect()
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        let all = std::mem::take(&mut *self.0.lock());
        let transports = all.into_values().flat_map(|transports| transports.by_origin);
        let closing = join_all(transports.map(|(_, transport)| async {
            if let Transport::Stdio(bridge) = transport {
                bridge.close().await;
            }
        }));
        Box::pin(async { drop(tokio::time::timeout(CLOSE_TIMEOUT, closing).await) })
    }

    fn send(&self, Dispatch { outbound, call, .. }: Dispatch) -> ResponseFuture<'_> {
        match self.transport(&call.settings) {
            Ok(Transport::Plain(pool)) => {
                call.progress.lock().track(|| SendProgress::Unsent);
                let settings = Arc::clone(&call.settings);
                let keep_header = move |name: &HeaderName| is_returned(name, &settings);
                let on_sent = move || *call.progress.lock() = SendProgress::Sent;
                Box::pin(pool.send(outbound, on_sent, keep_header))
            }
            Ok(Transport::Hyper(client)) => Box::pin(async move {
                let mut request = to_http_request(*outbound)?;
                let connection = capture_connection(&mut request);
                call.progress.lock().track(|| SendProgress::Watched(connection.clone()));
                match send_with_hyper(&client, request, connection).await {
                    Ok(response) => {
                        Ok(response.map(|body| body.map_err(Into::into).boxed_unsync()))
                    }
                    Err(error) => {
                        Err(SendError { sent: !error.is_connect(), cause: root_cause(&error) })
                    }
                }
            }),
            Ok(Transport::Stdio(bridge)) => Box::pin(async move {
                let mut request = to_http_request(*outbound)?;
                call.own_request.and_then(|marker| request.extensions_mut().insert(marker));
                bridge.send(request, &call.context).await
            }),
            Err(error) => Box::pin(async move { Err(SendError::unsent(error.to_string())) }),
        }
    }
}

fn to_http_request(outbound: Outbound) -> Result<Request<Bytes>, SendError> {
    let mut request = Request::new(outbound.body);
    *request.method_mut() = outbound.verb;
    *request.uri_mut() =
        outbound.url.parse().map_err(|_| SendError::unsent("the path is not valid"))?;
    *request.headers_mut() = outbound.headers;
    Ok(request)
}
