//! Calls the proxy from inside the gateway's own process.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use http::{HeaderValue, Request, Response, request};
use reachgate_client::connection::{Connection, FromGateway, Transport};
use reachgate_client::error::ClientError;
use reachgate_client::mcp::list_tools;
use reachgate_core::call::EndUser;
use reachgate_core::policy::Mode;
use reachgate_core::tool_schemas::ToolSchemas;

use crate::body::{full_body, read_up_to};
use crate::gateway::Gateway;
use crate::identity::Peer;
use crate::settings::Deployment;
use crate::upstream::Network;

/// The replies that matter here are small. The rest of a larger one is read and dropped.
const MAX_REPLY_BYTES: usize = 32 << 20;
/// A stdio server may have to be downloaded and started first.
const LIST_TIMEOUT: Duration = Duration::from_secs(30);

/// A transport that takes a request through the same steps as one from the network.
pub struct InProcess(pub Arc<Gateway>);

impl Transport for InProcess {
    fn send(
        &self,
        request: Request<Bytes>,
    ) -> impl Future<Output = Result<Response<Bytes>, ClientError>> {
        let (mut head, body) = request.into_parts();
        head.headers.insert(http::header::HOST, HeaderValue::from_static("localhost"));
        call_proxy(Arc::clone(&self.0), Arc::default(), head, body)
    }
}

impl InProcess {
    /// Lists an MCP server's tools as the holder of `token`, so that the gateway learns their schemas.
    pub async fn learn_tool_schemas(&self, agent: &str, token: &str) {
        let connection = Connection::through_gateway(self, agent, Some(token), None);
        let _ = tokio::time::timeout(LIST_TIMEOUT, list_tools(&connection)).await;
    }
}

/// Handles a request and reads its whole reply. The future is boxed, because the proxy may itself
/// call this.
pub(super) fn call_proxy(
    gateway: Arc<Gateway>,
    peer: Arc<Peer>,
    head: request::Parts,
    body: Bytes,
) -> BoxFuture<'static, Result<Response<Bytes>, ClientError>> {
    Box::pin(async move {
        let (response, _share) = super::handle(gateway, peer, head, full_body(body)).await;
        let (mut head, body) = response.into_parts();
        if head.headers.contains_key("reach-error") {
            head.extensions.insert(FromGateway);
        }
        // If the reply is cut, the gateway has recorded why.
        Ok(Response::from_parts(head, read_up_to(body, MAX_REPLY_BYTES).await))
    })
}

/// Runs `work` with a temporary gateway that hides no tool and leaves no files, and with a token for it.
pub async fn with_temporary_gateway<T>(
    mut deployment: Deployment,
    work: impl AsyncFnOnce(&InProcess, &str) -> T,
) -> io::Result<T> {
    let folder = tempfile::tempdir()?;
    deployment.settings.isolate_in(folder.path());
    deployment.policy = Arc::new(deployment.policy.with_mode(Mode::Observe));
    let caller = deployment.policy.callers().next().unwrap_or_default();
    let token = deployment.settings.issue_token(caller, &EndUser::default())?;
    let client = InProcess(Arc::new(Gateway::open(
        Arc::new(deployment),
        Arc::new(Network::default()),
        None,
    )?));
    let result = work(&client, &token).await;
    client.0.upstream.close().await;
    Ok(result)
}

/// Fetches the tool schemas of these MCP servers.
pub async fn fetch_tool_schemas(
    deployment: Deployment,
    agents: &[String],
) -> io::Result<ToolSchemas> {
    with_temporary_gateway(deployment, async |client, token| {
        join_all(agents.iter().map(|agent| client.learn_tool_schemas(agent, token))).await;
        client.0.engine.tool_schemas.lock().clone()
    })
    .await
}
