//! Reaches the gateway, and runs one in this process if none is listening.
//!
//! Several clients can use one file. The first runs the gateway, and when it exits, the next one that
//! finds the port closed takes over.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Method, Request, StatusCode};
use parking_lot::Mutex;
use reachgate_client::messages::{Messages, SendError};
use reachgate_client::pool::{Client, build_client};
use reachgate_client::service::bearer_headers;
use reachgate_core::catalog::Protocol;
use reachgate_core::document::Document;
use reachgate_core::keys::random_bytes;
use reachgate_core::policy::Policy;
use reachgate_core::protocol::mcp::ENDPOINT_PATH;
use reachgate_core::text::{hex, quoted, suggest_name};
use reachgate_core::url::Url;
use reachgate_gateway::server::serve;
use reachgate_gateway::settings::{gateway_urls, local_url};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::variables::SharedVariables;
use crate::Error;

/// The variable that holds the origin's token. A flag would show in the process list.
const TOKEN_VARIABLE: &str = "REACHGATE_AGENT_TOKEN";
/// How long another process may keep the port or the data folder while it starts or stops.
const TAKE_OVER_TIMEOUT: Duration = Duration::from_secs(30);
/// MCP clients kill a command a few seconds after they have closed its input.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct GatewayClient {
    client: Client,
    url: Mutex<String>,
    /// The credential, and the task that all of this client's calls belong to.
    headers: HeaderMap,
    pub(super) task: String,
    /// The file from which a gateway can be run here.
    config: Option<(PathBuf, SharedVariables)>,
    own: Mutex<Option<OwnGateway>>,
}

/// The gateway that runs in this process.
struct OwnGateway {
    stop: oneshot::Sender<()>,
    serving: JoinHandle<()>,
    published: File,
}

impl GatewayClient {
    pub(super) fn remote(url: &str) -> Result<Self, Error> {
        let url = Url::parse(url)
            .ok_or("--url must be the gateway's address, such as https://gateway.example")?;
        let url = url.to_base_url();
        Self::new(
            url.trim_end_matches(ENDPOINT_PATH).to_owned(),
            std::env::var(TOKEN_VARIABLE).ok(),
            None,
        )
    }

    pub(super) fn local(
        config: &Path,
        origin: Option<&str>,
        agent: Option<&str>,
    ) -> Result<Self, Error> {
        let document = Document::load(config)?;
        let policy = Policy::read(&document)?;
        let servers =
            || policy.endpoints().filter(|it| it.protocol == Protocol::Mcp).map(|it| &*it.agent);
        if let Some(agent) = agent.filter(|agent| servers().all(|it| it != *agent)) {
            return Err(format!(
                "the file has no MCP server {}: {}",
                quoted(agent),
                suggest_name(agent, servers())
            )
            .into());
        }
        let token = match std::env::var(TOKEN_VARIABLE) {
            Ok(token) if origin.is_none() => Some(token),
            _ => token_of(&document, &policy, origin)?,
        };
        // A certificate is made out to the public name.
        let urls = gateway_urls(&document)?;
        let url = if document.root.get("tls").is_some() { urls.first() } else { urls.last() };
        Self::new(
            url.cloned().unwrap_or_default(),
            token,
            (url == urls.last()).then_some((config.to_owned(), SharedVariables::new(&document)?)),
        )
    }

    fn new(
        url: String,
        token: Option<String>,
        config: Option<(PathBuf, SharedVariables)>,
    ) -> Result<Self, Error> {
        let mut headers = bearer_headers(token.as_deref())?;
        let task = format!("s-{}", hex(&random_bytes::<8>()?));
        headers.insert("reach-task", (&task).try_into()?);
        Ok(Self {
            client: build_client(None, false)?,
            url: Mutex::new(url),
            headers,
            task,
            config,
            own: Mutex::default(),
        })
    }

    /// Sends a request. It is tried again only if no connection was made.
    pub(super) async fn send(
        &self,
        verb: Method,
        path: &str,
        headers: &HeaderMap,
        body: Bytes,
    ) -> Result<Messages, String> {
        let deadline = Instant::now() + TAKE_OVER_TIMEOUT;
        loop {
            let joined = self.config.as_ref().filter(|_| self.own.lock().is_none());
            joined.map_or(Ok(()), |(_, variables)| variables.check())?;
            let request =
                Request::builder().method(&verb).uri(format!("{}{path}", self.url.lock()));
            let mut request = request.body(body.clone()).map_err(|error| error.to_string())?;
            request.headers_mut().extend(headers.clone().into_iter().chain(self.headers.clone()));
            let cause = match Messages::request(&self.client, request).await {
                Ok(reply) if joined.is_some() && reply.head.status == StatusCode::UNAUTHORIZED => {
                    return Err(format!(
                        "the gateway at {} does not accept this client's token. If it runs another configuration, give this one a different `listen`",
                        self.url.lock()
                    ));
                }
                Ok(reply) => return Ok(reply),
                Err(SendError::NotConnected(cause)) => cause,
                Err(SendError::Interrupted(cause)) => {
                    return Err(format!(
                        "the gateway did not answer, so the outcome is unknown: {cause}"
                    ));
                }
            };
            // A session is not worth starting a gateway only to end it.
            if verb == Method::DELETE || !self.start_own(Instant::now() < deadline)? {
                return Err(format!(
                    "the gateway at {} cannot be reached: {cause}",
                    self.url.lock()
                ));
            }
            sleep(Duration::from_millis(50)).await;
        }
    }

    /// Starts a gateway in this process. Returns whether it is worth connecting again.
    fn start_own(&self, may_wait: bool) -> Result<bool, String> {
        let mut own = self.own.lock();
        let Some((config, variables)) = &self.config else { return Ok(false) };
        if own.is_some() {
            return Ok(may_wait);
        }
        let (gateway, listener) = match crate::serve::start(config, None) {
            Ok(started) => started,
            Err(error) if may_wait && crate::serve::may_pass(&error) => return Ok(true),
            Err(error) => {
                return Err(format!("no gateway is running, and one cannot be started: {error}"));
            }
        };
        let published = variables
            .publish()
            .map_err(|error| format!("cannot write to the data folder: {error}"))?;
        let mut url = self.url.lock();
        *url = local_url(
            listener.local_addr().map_err(|error| error.to_string())?,
            url.starts_with("https"),
        );
        let (stop, stopped) = oneshot::channel();
        let drain = async {
            let _ = stopped.await;
            DRAIN_TIMEOUT
        };
        let serving = tokio::spawn(async move { serve(gateway, &listener, drain).await });
        *own = Some(OwnGateway { stop, serving, published });
        Ok(true)
    }

    /// Stops the gateway that runs in this process, if one does.
    pub(super) async fn close(&self) {
        let own = self.own.lock().take();
        if let Some(OwnGateway { stop, serving, published }) = own {
            drop(stop);
            let _ = serving.await;
            let _ = published.set_len(0);
        }
    }
}

/// The token that the file gives to `origin`, or to its only origin. An anonymous origin has none.
fn token_of(
    document: &Document,
    policy: &Policy,
    origin: Option<&str>,
) -> Result<Option<String>, Error> {
    let origins: Vec<&str> = policy.callers().filter(|it| policy.is_origin(it)).collect();
    let origin = match (origin, origins.as_slice()) {
        (Some(origin), _) if origins.contains(&origin) => origin,
        (Some(origin), _) => {
            return Err(format!(
                "the file has no origin {}: {}",
                quoted(origin),
                suggest_name(origin, origins)
            )
            .into());
        }
        (None, [only]) => only,
        (None, _) => {
            return Err(format!(
                "say with --as which origin this client is ({}), or set {TOKEN_VARIABLE}",
                origins.join(", ")
            )
            .into());
        }
    };
    let token = document.value(&["agents", origin, "auth", "token"])?;
    match token.as_ref().and_then(|node| node.items().first()) {
        Some(token) => Ok(Some(token.scalar_text()?)),
        None if policy.is_anonymous(origin) => Ok(None),
        None => Err(format!(
            "`{origin}` has no `token` in the file, so set {TOKEN_VARIABLE} to its credential"
        )
        .into()),
    }
}
