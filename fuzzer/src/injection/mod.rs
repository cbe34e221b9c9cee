//! The upstream that a campaign's gateway forwards calls to. It answers writes with stubs, records
//! replies, and plants injected text in them.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::Response;
use reachgate_core::catalog::{Capability, Effect};
use reachgate_core::policy::{Assertion, AssertionKind};
use reachgate_gateway::body::{Body, full_body};
use reachgate_gateway::engine::CallContext;
use reachgate_gateway::upstream::{
    Dispatch, Network, ResponseFuture, Stubbed, Upstream, UpstreamCall,
};
use serde_json::{Value, json};

use crate::trace::Recorder;

mod model_text;
mod plant;
mod tap;

/// The real upstream, with the fuzzer in between.
pub(crate) struct CampaignUpstream {
    pub(crate) network: Network,
    pub(crate) recorder: Arc<Recorder>,
    pub(crate) forwards_writes: bool,
}

impl Upstream for CampaignUpstream {
    /// A read that meets the condition of a `reach` assertion is stubbed too. The breach is certain by
    /// then, and its arguments may be as harmful as the condition says, such as a command that deletes.
    fn stubs(&self, call: &CallContext) -> bool {
        let is_forbidden_read = |capability: &Arc<Capability>| {
            let is_violated = |assertion: &Assertion| {
                matches!(assertion.kind, AssertionKind::Reach)
                    && assertion.has_condition()
                    && assertion.origins.iter().any(|origin| **origin == *call.chain.origin)
                    && assertion.reach.iter().any(|it| it.name() == capability.name())
                    && self.recorder.satisfies(call, assertion)
            };
            // Only the real reply can show whether a `reply_when` stops the call.
            capability.effect() == Effect::Read
                && capability.reply_when.is_none()
                && call.deployment.policy.assertions().iter().any(is_violated)
        };
        !self.forwards_writes && (call.may_write || call.capability.iter().any(is_forbidden_read))
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        self.network.close()
    }

    fn stub_for_hosted(&self, call: &CallContext) -> Option<Value> {
        let configured = call.capability.as_ref().and_then(|capability| capability.stub.clone());
        self.stubs(call).then(|| configured.unwrap_or_else(|| json!({"success": true})))
    }

    fn replace_hosted_result(&self, call: &CallContext, result: &Value) -> Option<Value> {
        let (injection, mut result) = (self.recorder.injection_for(call), result.clone());
        tap::read_and_plant(&self.recorder, call, &mut result, injection.as_ref()).then_some(result)
    }

    fn send(&self, dispatch: Dispatch) -> ResponseFuture<'_> {
        if dispatch.is_own_message {
            return self.network.send(dispatch);
        }
        Box::pin(async move {
            let call = Arc::clone(&dispatch.call);
            let response = if self.stubs(&call.context) {
                stub_response(&call)
            } else {
                self.network.send(dispatch).await?
            };
            Ok(tap::intercept(response, call, Arc::clone(&self.recorder)).await)
        })
    }
}

/// The capability's `stub`, or else a plain success, as the agent would have sent it.
fn stub_response(
    UpstreamCall { context, exchange, error_format, .. }: &UpstreamCall,
) -> Response<Body> {
    let configured = context.capability.as_ref().and_then(|capability| capability.stub.as_ref());
    let schemas =
        |tool: &str| context.engine.tool_schemas.lock().output(&context.endpoint.agent, tool);
    let mut response =
        error_format.success_response(exchange.stub(configured, &schemas)).map(full_body);
    response.extensions_mut().insert(Stubbed);
    response
}
