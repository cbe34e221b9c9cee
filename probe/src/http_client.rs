//! Makes one HTTP exchange on a new connection, timing each phase and giving it a timeout.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use reachgate_client::error::root_cause;
use reachgate_core::text::{self, pluralize};
use reachgate_gateway::probe_history::Timings;
use regex::Regex;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, lookup_host};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use crate::failure::Failure;
use crate::stream::StreamParser;

const MAX_REPLY_BYTES: usize = 16 << 20;

/// The time limit of each phase of a request.
#[derive(Clone, Copy)]
pub(super) struct Timeouts {
    pub(super) dns: Duration,
    pub(super) tcp: Duration,
    pub(super) tls: Duration,
    pub(super) first_byte: Duration,
    /// The limit on the whole request, from the probe's `timeout`.
    pub(super) total: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        let [dns, tcp, tls, first_byte, total] = [3, 5, 5, 10, 30].map(Duration::from_secs);
        Self { dns, tcp, tls, first_byte, total }
    }
}

/// An HTTP client for one request of a probe, with its timeouts and TLS settings.
pub(super) struct HttpClient<'a> {
    pub(super) timeouts: Timeouts,
    pub(super) deadline: Instant,
    pub(super) tls: &'a Arc<rustls::ClientConfig>,
    pub(super) final_event: Option<&'a Regex>,
}

/// The part of a reply that has arrived so far, and the time that each phase took.
#[derive(Default)]
pub(super) struct Exchange {
    pub(super) timings: Timings,
    pub(super) status: Option<StatusCode>,
    pub(super) headers: HeaderMap,
    pub(super) body: Vec<u8>,
    pub(super) stream: Option<StreamParser>,
}

impl Exchange {
    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub(super) fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).trim_start_matches('\u{feff}').to_owned()
    }
}

impl HttpClient<'_> {
    /// Sends the request, and fills in `got` as the reply arrives. `work_phase` names the phase of a
    /// request that gets no first byte until the server has done its work.
    pub(super) async fn exchange(
        &self,
        request: Request<Bytes>,
        work_phase: Option<&'static str>,
        exchange: &mut Exchange,
    ) -> Result<(), Failure> {
        // Dropping this closes the connection.
        let mut tasks = JoinSet::new();
        let (mut head, body) = request.into_parts();
        let mut sender = self.connect(&head.uri, &mut exchange.timings, &mut tasks).await?;
        let host = head.uri.authority().and_then(|authority| authority.as_str().parse().ok());
        if let Some(host) = host {
            head.headers.entry("host").or_insert(host);
        }
        head.uri = head.uri.path_and_query().cloned().map(Into::into).unwrap_or_default();

        let (sent, sending) =
            (Instant::now(), sender.send_request(Request::from_parts(head, Full::new(body))));
        let (phase, limit) = work_phase
            .map_or(("first_byte", self.timeouts.first_byte), |phase| (phase, self.timeouts.total));
        let response = self
            .run_phase(
                phase,
                limit,
                "no byte of a reply came",
                sending,
                &mut exchange.timings.first_byte,
            )
            .await?;
        let (head, body) = response
            .map_err(|error| {
                Failure::new(
                    phase,
                    format!("the connection ended before any reply: {}", root_cause(&error)),
                )
            })?
            .into_parts();
        (exchange.status, exchange.headers) = (Some(head.status), head.headers);
        exchange.stream = exchange
            .header("content-type")
            .filter(|_| head.status.is_success())
            .and_then(StreamParser::for_content_type);
        let read = self.read_body(body, work_phase.unwrap_or("reply"), exchange).await;
        exchange.timings.reply = Some(milliseconds(sent.elapsed()));
        read
    }

    async fn connect(
        &self,
        uri: &http::Uri,
        timings: &mut Timings,
        tasks: &mut JoinSet<()>,
    ) -> Result<SendRequest<Full<Bytes>>, Failure> {
        let (host, is_secure) =
            (uri.host().unwrap_or("").trim_matches(['[', ']']), uri.scheme_str() == Some("https"));
        let port = uri.port_u16().unwrap_or(if is_secure { 443 } else { 80 });
        let resolved = self
            .run_phase(
                "dns",
                self.timeouts.dns,
                &format!("`{host}` was not resolved"),
                lookup_host((host, port)),
                &mut timings.dns,
            )
            .await?;
        let addresses: Vec<_> = resolved
            .map_err(|error| Failure::new("dns", format!("`{host}` cannot be resolved: {error}")))?
            .collect();
        let connecting = TcpStream::connect(addresses.as_slice());
        let stream = self
            .run_phase(
                "tcp",
                self.timeouts.tcp,
                &format!("no connection to {host}:{port} was made"),
                connecting,
                &mut timings.tcp,
            )
            .await?;
        let stream = stream.map_err(|error| {
            Failure::new("tcp", format!("cannot connect to {host}:{port}: {error}"))
        })?;
        let _ = stream.set_nodelay(true);
        if !is_secure {
            return http_handshake(stream, tasks).await;
        }
        let name = ServerName::try_from(host.to_owned())
            .map_err(|_| Failure::new("tls", format!("`{host}` is not a valid TLS server name")))?;
        let handshake =
            tokio_rustls::TlsConnector::from(Arc::clone(self.tls)).connect(name, stream);
        let stream = self
            .run_phase(
                "tls",
                self.timeouts.tls,
                &format!("the TLS handshake with {host}:{port} did not finish"),
                handshake,
                &mut timings.tls,
            )
            .await?;
        http_handshake(
            stream.map_err(|error| {
                Failure::new("tls", format!("the TLS handshake with {host}:{port} failed: {error}"))
            })?,
            tasks,
        )
        .await
    }

    /// Runs one phase under its time limit, and stores its duration in `took`.
    async fn run_phase<T>(
        &self,
        phase: &'static str,
        limit: Duration,
        timeout_message: &str,
        work: impl Future<Output = T>,
        elapsed_ms: &mut Option<f64>,
    ) -> Result<T, Failure> {
        let started = Instant::now();
        let result = timeout_at(self.deadline.min(started + limit), work).await;
        *elapsed_ms = Some(milliseconds(started.elapsed()));
        let limit = if self.deadline < started + limit { self.timeouts.total } else { limit };
        result.map_err(|_| {
            Failure::new(
                phase,
                format!("{timeout_message} within {}", text::format_duration(limit)),
            )
        })
    }

    async fn read_body(
        &self,
        mut body: Incoming,
        phase: &'static str,
        exchange: &mut Exchange,
    ) -> Result<(), Failure> {
        let mut last_data_at = Instant::now();
        loop {
            let describe_progress = |exchange: &Exchange| {
                exchange.stream.as_ref().map_or_else(
                    || pluralize(exchange.body.len(), "byte"),
                    StreamParser::describe_progress,
                )
            };
            let what = if exchange.stream.is_some() { "stream" } else { "reply" };
            let data = match timeout_at(self.deadline, body.frame()).await {
                Ok(Some(Ok(frame))) => frame.into_data().unwrap_or_default(),
                Ok(None) => {
                    if let Some(stream) = &mut exchange.stream {
                        stream.finish(self.final_event);
                    }
                    return Ok(());
                }
                Ok(Some(Err(error))) => {
                    return Err(Failure::new(
                        phase,
                        format!(
                            "the {what} was cut ({}) after {}",
                            root_cause(&error),
                            describe_progress(exchange)
                        ),
                    ));
                }
                Err(_) => {
                    let (limit, idle_time) = (
                        text::format_duration(self.timeouts.total),
                        format_duration(last_data_at.elapsed()),
                    );
                    let end = if exchange.stream.is_some() { "final event" } else { "end" };
                    return Err(Failure::new(
                        phase,
                        format!(
                            "the {what} hangs: no {end} within {limit}, and nothing for {idle_time} after {}",
                            describe_progress(exchange)
                        ),
                    ));
                }
            };
            if exchange.body.len() + data.len() > MAX_REPLY_BYTES {
                return Err(Failure::new(
                    phase,
                    format!("the {what} is longer than {} MiB", MAX_REPLY_BYTES >> 20),
                ));
            }
            exchange.body.extend_from_slice(&data);
            last_data_at = Instant::now();
            // A server may keep a stream open after its final event.
            if exchange.stream.as_mut().is_some_and(|stream| stream.feed(&data, self.final_event)) {
                return Ok(());
            }
        }
    }
}

async fn http_handshake(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    tasks: &mut JoinSet<()>,
) -> Result<SendRequest<Full<Bytes>>, Failure> {
    let (sender, connection) = http1::handshake(TokioIo::new(stream))
        .await
        .map_err(|error| Failure::new("tcp", root_cause(&error)))?;
    tasks.spawn(async { drop(connection.await) });
    Ok(sender)
}

pub(super) fn milliseconds(duration: Duration) -> f64 {
    (duration.as_secs_f64() * 1e4).round() / 10.0
}

/// Formats a duration as `1.5 s` or `250 ms`.
pub(super) fn format_duration(duration: Duration) -> String {
    if duration.as_secs() > 0 {
        format!("{:.1} s", duration.as_secs_f64())
    } else {
        format!("{} ms", duration.as_millis())
    }
}
