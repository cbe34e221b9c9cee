//! The first steps: who is calling, and what the request says.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::sync::Arc;

use bytes::Bytes;
use reachgate_core::call::Caller;
use reachgate_core::catalog::{Endpoint, Protocol};
use reachgate_core::chain::headers::ChainHeaders;
use reachgate_core::id::Name;
use reachgate_core::protocol::{self, Address, Decoded, EnvelopeScanner, ErrorFormat, Incoming};
use reachgate_core::refusal::{Code, Refusal};
use reachgate_core::text::quoted;

use super::{RequestHandler, address, decision_api, mcp_endpoint, request_body, split_path};
use crate::body::Body;
use crate::engine::Engine;
use crate::settings::{Deployment, UpstreamSettings};

impl RequestHandler<'_> {
    /// Identifies the caller and reads the body. A body that cannot be read is refused later, once
    /// its chain is known.
    pub(super) async fn receive(
        &mut self,
        body: Body,
    ) -> Result<(Caller, Result<Bytes, Refusal>), Refusal> {
        if let Some((caller, body)) = self.received.take() {
            self.pending.record.caller = Some(String::from(&*caller.agent));
            let upstream = self.upstream_name();
            if !self.take_share(&caller, &upstream) {
                self.detect_error_format(|| EnvelopeScanner::scan(&body));
                return Err(too_many_requests(&caller));
            }
            return Ok((caller, Ok(body)));
        }
        let caller = match self.identify().await {
            Ok(caller) => caller,
            Err(refusal) => {
                Box::pin(self.inspect_unidentified(body)).await;
                return Err(refusal);
            }
        };
        let upstream = self.upstream_name();
        if !self.take_share(&caller, &upstream) {
            let _refusal = Arc::clone(&self.peer.refusals);
            let scanner =
                Box::pin(request_body::discard(body, self.pending.deployment.limits())).await;
            self.detect_error_format(|| scanner);
            return Err(too_many_requests(&caller));
        }
        let memory = self.gateway.body_memory.share(&caller.agent, &upstream);
        let mut limits = Cow::Borrowed(self.pending.deployment.limits());
        if decision_api::carries_a_result(self.head) {
            limits.to_mut().body_size = limits.reply_size;
        }
        let body = request_body::read(body, &limits, memory, &mut self.body_wait).await;
        let body = body.map_err(|(refusal, scanner)| {
            self.detect_error_format(|| scanner);
            refusal
        });
        if let Err(refusal) = self.check_limits() {
            if let Ok(bytes) = &body {
                self.detect_error_format(|| EnvelopeScanner::scan(bytes));
            }
            return Err(refusal);
        }
        Ok((caller, body))
    }

    /// It is empty if the path names no agent.
    fn upstream_name(&self) -> Name {
        let endpoint = self.pending.deployment.policy.endpoint(&split_path(self.head).0);
        endpoint.map(|endpoint| endpoint.agent.clone()).unwrap_or_default()
    }

    /// Counts the request against `limits.connections`. Returns false if it has no room there.
    fn take_share(&mut self, caller: &Caller, upstream: &Name) -> bool {
        let share = self.share.insert(self.gateway.requests.share(&caller.agent, upstream));
        share.grow_to(1, self.pending.deployment.limits().connections)
    }

    pub(super) async fn identify(&mut self) -> Result<Caller, Refusal> {
        let (head, Deployment { policy, settings }) = (self.head, &*self.pending.deployment);
        address::check(settings, head)?;
        let certificate = self.peer.certificate.as_ref().zip(settings.tls.as_ref());
        let names = certificate.map(|(certificate, tls)| certificate.names(tls)).transpose()?;
        let mut caller = settings.credentials.authenticate(&head.headers, names).await?;
        self.pending.record.caller = Some(String::from(&*caller.agent));
        self.peer.caller.get_or_init(|| caller.agent.clone());
        // Further down a chain, the user is the chain's, whatever the caller says.
        if policy.is_origin(&caller.agent)
            && let Some(user) =
                settings.credentials.verify_subject(&caller.agent, &head.headers).await?
        {
            caller.user = user;
        }
        Ok(caller)
    }

    /// The agent that the request's path names.
    pub(super) fn find_agent(&self) -> Result<(Arc<Endpoint>, Arc<UpstreamSettings>), Refusal> {
        let (agent, _) = split_path(self.head);
        let Deployment { policy, settings } = &*self.pending.deployment;
        match (policy.endpoint(&agent), settings.upstreams.get(&*agent)) {
            (Some(endpoint), Some(upstream)) => Ok((Arc::clone(endpoint), Arc::clone(upstream))),
            (Some(_), None) => Err(Refusal::not_allowed(format!(
                "`{agent}` runs in another agent's process, which asks for its calls at {}",
                decision_api::PATH
            ))),
            _ => Err(Refusal::not_allowed(format!("there is no agent {} to call", quoted(&agent)))),
        }
    }

    /// Decodes the request in the agent's protocol, and notes how to format a refusal of it.
    pub(super) async fn decode(
        &mut self,
        endpoint: &Endpoint,
        address: &Address,
        body: &Result<Bytes, Refusal>,
    ) -> Result<Decoded, Refusal> {
        let (head, path, body) =
            (self.head, split_path(self.head).1, body.as_ref().map_err(Refusal::clone)?);
        let Deployment { policy, settings } = &*self.pending.deployment;
        let Engine { store, keys, .. } = &*self.gateway.engine;
        let declared_paths = if protocol::needs_declared_paths(endpoint, path) {
            store
                .read(|state, now| state.declared_paths(&endpoint.agent, &address.url, keys, now))
                .await
        } else {
            Ok(Vec::new())
        };
        let scanner = OnceCell::new();
        let decoded = declared_paths.map_err(Refusal::from).and_then(|declared_paths| {
            protocol::decode(&Incoming {
                endpoint,
                address,
                limits: &policy.limits,
                is_observing: policy.is_observing(),
                public_url: &|| address::public_url(settings, head, endpoint),
                declared_paths: &declared_paths,
                keys,
                verb: &head.method,
                path,
                query: head.uri.query().filter(|query| !query.is_empty()),
                headers: &head.headers,
                body: body.clone(),
                scanner: &scanner,
            })
        });
        // The body is scanned a second time only if it could not be decoded.
        let scanner = scanner.into_inner().filter(|_| decoded.is_ok());
        self.error_format = ErrorFormat::for_request(endpoint.protocol, path, || {
            scanner.unwrap_or_else(|| EnvelopeScanner::scan(body))
        });
        decoded.inspect(|decoded| self.error_format.set_exchange(&decoded.exchange))
    }

    pub(super) fn chain_headers(&self) -> Result<ChainHeaders, Refusal> {
        let mut headers = ChainHeaders::read(&self.head.headers)?;
        // A call that was held goes on in the same task.
        headers.task = headers.task.or(self.pending.task.as_deref().map(str::to_owned));
        Ok(headers)
    }

    fn check_limits(&self) -> Result<(), Refusal> {
        let limits = self.pending.deployment.limits();
        request_body::check_header_size(self.head, limits)?;
        if self.peer.is_over_limit {
            let cause = format!("all {} connections to the gateway are in use", limits.connections);
            return Err(Refusal::new(Code::Unavailable, cause));
        }
        Ok(())
    }

    /// Learns from the request of an unidentified caller how to format its refusal, and which task
    /// to record that under.
    async fn inspect_unidentified(&mut self, body: Body) {
        let scanner = request_body::discard(body, self.pending.deployment.limits()).await;
        self.detect_error_format(|| scanner);
        let tokens = ChainHeaders::read(&self.head.headers).unwrap_or_default().tokens;
        if let Some(token) = tokens.first() {
            self.gateway.engine.link_to_task(&mut self.pending, token).await;
        }
    }

    pub(super) fn detect_error_format(&mut self, scan: impl FnOnce() -> EnvelopeScanner) {
        let (agent, path) = split_path(self.head);
        self.error_format = match self.pending.deployment.policy.endpoint(&agent) {
            Some(endpoint) => ErrorFormat::for_request(endpoint.protocol, path, scan),
            None if mcp_endpoint::is_for_it(self.head) => {
                ErrorFormat::for_request(Protocol::Mcp, "", scan)
            }
            None => ErrorFormat::PLAIN,
        };
    }
}

fn too_many_requests(caller: &Caller) -> Refusal {
    let cause = format!("`{}` has too many requests open at once: try again later", caller.agent);
    Refusal { retryable: true, ..Refusal::new(Code::Unavailable, cause) }
}
