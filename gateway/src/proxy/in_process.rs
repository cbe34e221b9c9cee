//! Calls the proxy from inside the gateway's own process.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::future::{BoxFuture, join_all};
use http::{HeaderValue, Request, Response, request};
use http_body_util::BodyExt;
use reachgate_client::connection::{Connection, Transport};
use reachgate_client::error::ClientError;
use reachgate_client::mcp::list_tools;
use reachgate_core::call::EndUser;
use reachgate_core::policy::Mode;
use reachgate_core::tool_schemas::ToolSchemas;

use crate::body::full_body;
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
        let (head, mut body) = response.into_parts();
        let mut bytes = BytesMut::new();
        // If the reply is cut, the gateway has recorded why.
        while let Some(Ok(frame)) = body.frame().await {
            if let Some(data) = frame.data_ref().filter(|_| bytes.len() < MAX_REPLY_BYTES) {
                bytes.extend_from_slice(data);
            }
        }
        Ok(Response::from_parts(head, bytes.freeze()))
    })
}

/// Fetches the tool schemas of these MCP servers, through a temporary gateway that leaves no files.
pub async fn fetch_tool_schemas(
    mut deployment: Deployment,
    agents: &[String],
) -> io::Result<ToolSchemas> {
    let folder = tempfile::tempdir()?;
    deployment.settings.isolate_in(folder.path());
    deployment.policy = Arc::new(deployment.policy.with_mode(Mode::Observe));
    let caller = deployment.policy.callers().next().unwrap_or_default();
    let token = deployment.settings.issue_token(caller, &EndUser::default())?;
    let gateway =
        Arc::new(Gateway::open(Arc::new(deployment), Arc::new(Network::default()), None)?);
    let client = InProcess(Arc::clone(&gateway));
    join_all(agents.iter().map(|agent| client.learn_tool_schemas(agent, &token))).await;
    gateway.upstream.close().await;
    Ok(gateway.engine.tool_schemas.lock().clone())
}
