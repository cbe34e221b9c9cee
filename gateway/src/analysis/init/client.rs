//! Sends the HTTP requests that ask an agent to describe itself.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::LOCATION;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};

use super::mcp;
use crate::config::{Config, Protocol};
use crate::forward::{Network, ServiceClient};
use crate::gateway::Gateway;
use crate::simulate::EndUser;
use crate::tool_schemas::ToolSchemas;

/// A stdio server may have to be downloaded and started first.
const GATEWAY_TIMEOUT: Duration = Duration::from_secs(30);
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_DOCUMENT_BYTES: usize = 32 << 20;
pub(super) const UNREACHABLE: &str = "it cannot be reached";

/// An HTTP client that reaches an agent directly or through a gateway.
pub(super) struct DiscoveryClient {
    route: Route,
    bearer: Option<String>,
}

enum Route {
    /// Sends straight to the agent, and adds the query string to every request.
    Direct(Box<ServiceClient>, Option<String>),
    Gateway(Arc<Gateway>),
}

impl DiscoveryClient {
    /// A client that contacts only the address that the operator gave, with or without a final
    /// slash.
    pub(super) fn direct(bearer: Option<String>, query: Option<String>) -> Self {
        Self { route: Route::Direct(Box::default(), query), bearer }
    }

    /// Sends a request. It follows a 307 or 308 redirect only to add or remove a final slash.
    pub(super) async fn send(
        &self,
        method: &str,
        url: &str,
        headers: &[(&str, &str)],
        body: String,
    ) -> Result<Response<Bytes>, String> {
        let reply = self.send_once(method, url, headers, body.clone()).await?;
        let other = url.strip_suffix('/').map_or_else(|| format!("{url}/"), str::to_owned);
        let path_of =
            |text: &str| Some(url::Url::parse(url).ok()?.join(text).ok()?.path().to_owned());
        let location = reply.headers().get(LOCATION).and_then(|it| path_of(it.to_str().ok()?));
        let keeps_the_request = matches!(
            reply.status(),
            StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT
        );
        if keeps_the_request && location == path_of(&other) {
            return self.send_once(method, &other, headers, body).await;
        }
        Ok(reply)
    }

    async fn send_once(
        &self,
        method: &str,
        url: &str,
        headers: &[(&str, &str)],
        body: String,
    ) -> Result<Response<Bytes>, String> {
        let mut request = Request::builder().method(method).uri(match &self.route {
            Route::Direct(_, Some(query)) => format!("{url}?{query}"),
            _ => url.to_owned(),
        });
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        if let Some(token) = &self.bearer {
            request = request.header("authorization", format!("Bearer {}", token.trim()));
        }
        let request = request
            .body(body)
            .map_err(|_| "the address or the key is not valid in an HTTP request")?;
        let reply = match &self.route {
            Route::Direct(services, _) => services.send(request, TIMEOUT, MAX_DOCUMENT_BYTES).await,
            Route::Gateway(gateway) => {
                tokio::time::timeout(GATEWAY_TIMEOUT, call_gateway(gateway, request))
                    .await
                    .unwrap_or_else(|_| Err("the server did not answer".to_owned()))
            }
        };
        reply.map_err(|cause| format!("{UNREACHABLE}: {cause}"))
    }
}

async fn call_gateway(
    gateway: &Arc<Gateway>,
    request: Request<String>,
) -> Result<Response<Bytes>, String> {
    let (head, body) = gateway.call(request.map(Bytes::from)).await.into_parts();
    if let Some(code) = head.headers.get("reach-error").and_then(|code| code.to_str().ok()) {
        return Err(code.to_owned());
    }
    let body = Limited::new(body, MAX_DOCUMENT_BYTES).collect().await.map_err(|e| e.to_string())?;
    Ok(Response::from_parts(head, body.to_bytes()))
}

pub(super) fn require_success(reply: Response<Bytes>) -> Result<Response<Bytes>, String> {
    match reply.status() {
        status if status.is_success() => Ok(reply),
        status if status.is_redirection() => {
            Err(format!("it answered {status}: give the address that it redirects to"))
        }
        status => Err(format!("it answered {status}")),
    }
}

impl Gateway {
    /// Lists an MCP server's tools as the holder of `token`, so that the gateway learns their
    /// schemas.
    pub async fn list_tools(self: &Arc<Self>, agent: &str, token: &str) -> Result<(), String> {
        let config = self.config();
        let endpoint = config.endpoint(agent).filter(|it| it.protocol == Protocol::Mcp);
        let path = endpoint.ok_or("it is not an MCP server")?.public_path();
        let client = DiscoveryClient {
            route: Route::Gateway(Arc::clone(self)),
            bearer: Some(token.to_owned()),
        };
        mcp::list_tools(&client, format!("http://localhost{path}")).await
    }
}

impl ToolSchemas {
    /// Fetches the tool schemas of these MCP servers, through a temporary gateway that leaves no
    /// files.
    pub async fn fetch(mut config: Config, agents: &[String]) -> std::io::Result<Self> {
        let folder = tempfile::tempdir()?;
        config.isolate_in(folder.path());
        config.mode = crate::config::Mode::Observe;
        let caller = config.catalog.callers().next().cloned().unwrap_or_default();
        let token = config.issue_token_for(&caller, &EndUser::default())?;
        let gateway = Arc::new(Gateway::open(Arc::new(config), Arc::new(Network::default()))?);
        futures_util::future::join_all(
            agents.iter().map(|agent| gateway.list_tools(agent, &token)),
        )
        .await;
        gateway.upstream.close().await;
        Ok(gateway.tool_schemas.lock().clone())
    }
}
