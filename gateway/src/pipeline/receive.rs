//! The first steps: who is calling, and what the request says.

use std::cell::OnceCell;
use std::sync::Arc;

use bytes::Bytes;

use super::{RequestHandler, UpstreamRequest, address, body, split_path};
use crate::call::Call;
use crate::chain::headers::ChainHeaders;
use crate::chain::token;
use crate::config::Endpoint;
use crate::decide::CallRequest;
use crate::forward::Body;
use crate::identity::Caller;
use crate::protocol::{self, Decoded, EnvelopeScanner, ErrorFormat, Incoming};
use crate::refusal::{Code, Refusal};
use crate::server::Peer;
use crate::store::StoreError;
use crate::text::quoted;

impl RequestHandler<'_> {
    /// Identifies the caller and reads the body. A body that cannot be read is refused later, once
    /// its chain is known.
    pub(super) async fn receive(
        &mut self,
        peer: &Peer,
        body: Body,
    ) -> Result<(Caller, Result<Bytes, Refusal>), Refusal> {
        let caller = match self.identify(peer).await {
            Ok(caller) => caller,
            Err(refusal) => {
                let skim = Box::pin(body::discard(body, &self.config.limits)).await;
                self.detect_error_format(|| skim);
                Box::pin(self.link_to_task()).await;
                return Err(refusal);
            }
        };
        let read =
            body::read(body, &self.config.limits, &self.gateway.body_bytes, &mut self.body_wait)
                .await;
        let bytes = read.map_err(|(refusal, skim)| {
            self.detect_error_format(|| skim);
            refusal
        });
        let within_limits =
            body::check_header_size(self.head, &self.config.limits).and_then(|()| {
                let limit = self.config.limits.connections;
                let over_limit_cause =
                    || format!("all {limit} connections to the gateway are in use");
                if peer.is_over_limit {
                    Err(Refusal::new(Code::Unavailable, over_limit_cause()))
                } else {
                    Ok(())
                }
            });
        if let (Err(_), Ok(bytes)) = (&within_limits, &bytes) {
            self.detect_error_format(|| EnvelopeScanner::scan(bytes));
        }
        within_limits.map(|()| (caller, bytes))
    }

    fn detect_error_format(&mut self, skim: impl FnOnce() -> EnvelopeScanner) {
        let (agent, path) = split_path(self.head);
        let endpoint = self.config.endpoint(&agent);
        self.error_format = endpoint.map_or(ErrorFormat::PLAIN, |endpoint| {
            ErrorFormat::for_request(endpoint.protocol, path, skim)
        });
    }

    /// Links the refusal of an unidentified caller to its task. A caller whose credential has
    /// expired still has a valid chain token, and the task should show why the call failed.
    async fn link_to_task(&mut self) -> Option<()> {
        let id = token::verify(
            &self.gateway.keys.chain,
            ChainHeaders::read(&self.head.headers).ok()?.tokens.first()?,
        )?;
        let task = self
            .gateway
            .store
            .read(|state, now| Some(state.open_call(id, now)?.chain.task.clone()))
            .await
            .ok()??;
        (self.record.task, self.record.parent) =
            (Some(self.config.scrubber.scrub_name(&task)), Some(id.to_string()));
        Some(())
    }

    pub(super) async fn identify(&mut self, peer: &Peer) -> Result<Caller, Refusal> {
        let head = self.head;
        address::check(&self.config, head)?;
        let credentials = &self.config.credentials;
        let names = peer
            .certificate
            .as_ref()
            .zip(self.config.tls.as_ref())
            .map(|(certificate, tls)| certificate.names(tls));
        let mut caller = credentials.authenticate(&head.headers, names.transpose()?).await?;
        self.record.caller = Some(String::from(&*caller.agent));
        // Further down a chain, the user is the chain's, whatever the caller says.
        if self.config.agents.get(&caller.agent).is_some_and(|agent| agent.starts_tasks)
            && let Some(user) = credentials.verify_subject(&caller.agent, &head.headers).await?
        {
            caller.user = user;
        }
        Ok(caller)
    }

    pub(super) fn endpoint(&self) -> Result<Arc<Endpoint>, Refusal> {
        let (agent, _) = split_path(self.head);
        self.config.endpoint(&agent).cloned().ok_or_else(|| {
            Refusal::not_allowed(format!("there is no agent {} to call", quoted(&agent)))
        })
    }

    pub(super) async fn declared_paths(
        &self,
        endpoint: &Endpoint,
    ) -> Result<Vec<String>, StoreError> {
        if !protocol::needs_declared_paths(endpoint, split_path(self.head).1) {
            return Ok(Vec::new());
        }
        let keys = &self.gateway.keys;
        self.gateway.store.read(|state, now| state.declared_paths(endpoint, keys, now)).await
    }

    /// Decodes the request. One that cannot be read still gives a `CallRequest`, with its refusal
    /// in place of the `UpstreamRequest`.
    pub(super) fn build_call_request(
        &mut self,
        caller: Caller,
        endpoint: Arc<Endpoint>,
        body: &Result<Bytes, Refusal>,
        declared_paths: Result<Vec<String>, StoreError>,
    ) -> Result<(Box<CallRequest>, Result<UpstreamRequest, Refusal>), Refusal> {
        let body = body.as_ref().map_err(Refusal::clone);
        let (call, upstream_request) =
            match body.and_then(|it| self.decode(&endpoint, it, declared_paths)) {
                Ok(Decoded { call, outbound, exchange }) => (call, Ok((outbound, exchange))),
                Err(refusal) => (Call::unreadable(), Err(refusal)),
            };
        let mut presented = ChainHeaders::read(&self.head.headers)?;
        // A call that was held goes on in the same task.
        presented.task = presented.task.or(self.task.as_deref().map(str::to_owned));
        let (config, keys) = (Arc::clone(&self.config), Arc::clone(&self.gateway.keys));
        Ok((
            Box::new(CallRequest {
                config,
                keys,
                id: self.id,
                caller,
                endpoint,
                chain_headers: presented,
                call,
            }),
            upstream_request,
        ))
    }

    fn decode(
        &mut self,
        endpoint: &Endpoint,
        body: &Bytes,
        declared_paths: Result<Vec<String>, StoreError>,
    ) -> Result<Decoded, Refusal> {
        let (head, path, parsed) = (self.head, split_path(self.head).1, OnceCell::new());
        let decoded = declared_paths.map_err(Refusal::from).and_then(|declared_paths| {
            protocol::decode(&Incoming {
                endpoint,
                limits: &self.config.limits,
                is_observing: self.config.is_observing(),
                public_url: &|| address::public_url(&self.config, head, endpoint),
                declared_paths: &declared_paths,
                keys: &self.gateway.keys,
                verb: &head.method,
                path,
                query: head.uri.query().filter(|query| !query.is_empty()),
                headers: &head.headers,
                body: body.clone(),
                scanner: &parsed,
            })
        });
        // The body is scanned a second time only if it could not be decoded.
        let parsed = parsed.into_inner().filter(|_| decoded.is_ok());
        self.error_format = ErrorFormat::for_request(endpoint.protocol, path, || {
            parsed.unwrap_or_else(|| EnvelopeScanner::scan(body))
        });
        decoded.inspect(|decoded| self.error_format.set_exchange(&decoded.exchange))
    }
}
