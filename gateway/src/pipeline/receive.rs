//! The first steps: who is calling, and what the request says.

use std::cell::OnceCell;
use std::sync::Arc;

use bytes::Bytes;

use super::{Errand, Run, address, body, split_path};
use crate::call::Call;
use crate::chain::carrier::Presented;
use crate::chain::token;
use crate::config::Endpoint;
use crate::decide::Case;
use crate::forward::Body;
use crate::identity::Caller;
use crate::protocol::{self, Decoded, Form, Incoming, Skim};
use crate::refusal::{Code, Refusal};
use crate::server::Peer;
use crate::store::Outage;
use crate::text::quoted;

impl Run<'_> {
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
                self.learn_form(|| skim);
                Box::pin(self.place_in_task()).await;
                return Err(refusal);
            }
        };
        let read =
            body::read(body, &self.config.limits, &self.gateway.bodies, &mut self.waited).await;
        let bytes = read.map_err(|(refusal, skim)| {
            self.learn_form(|| skim);
            refusal
        });
        let room = body::check_header_size(self.head, &self.config.limits).and_then(|()| {
            let limit = self.config.limits.connections;
            let crowded = || format!("all {limit} connections to the gateway are in use");
            if peer.is_crowded { Err(Refusal::new(Code::Unavailable, crowded())) } else { Ok(()) }
        });
        if let (Err(_), Ok(bytes)) = (&room, &bytes) {
            self.learn_form(|| Skim::of(bytes));
        }
        room.map(|()| (caller, bytes))
    }

    fn learn_form(&mut self, skim: impl FnOnce() -> Skim) {
        let (agent, path) = split_path(self.head);
        let endpoint = self.config.endpoint(&agent);
        self.form =
            endpoint.map_or(Form::PLAIN, |endpoint| Form::of(endpoint.protocol, path, skim));
    }

    /// Links the refusal of an unidentified caller to its task. A caller whose credential has
    /// expired still has a valid chain token, and the task should show why the call failed.
    async fn place_in_task(&mut self) -> Option<()> {
        let id = token::verify(
            &self.gateway.keys.chain,
            Presented::read(&self.head.headers).ok()?.tokens.first()?,
        )?;
        let task = self
            .gateway
            .store
            .read(|state, now| Some(state.open_call(id, now)?.chain.task.clone()))
            .await
            .ok()??;
        (self.record.task, self.record.parent) =
            (Some(self.config.scrubber.name(&task)), Some(id.to_string()));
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
            .map(|(shown, tls)| shown.names(tls));
        let mut caller = credentials.identify(&head.headers, names.transpose()?).await?;
        self.record.caller = Some(String::from(&*caller.agent));
        // Further down a chain, the user is the chain's, whatever the caller says.
        if self.config.agents.get(&caller.agent).is_some_and(|agent| agent.starts_tasks)
            && let Some(user) = credentials.subject(&caller.agent, &head.headers).await?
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

    pub(super) async fn declared_paths(&self, endpoint: &Endpoint) -> Result<Vec<String>, Outage> {
        if !protocol::needs_declared_paths(endpoint, split_path(self.head).1) {
            return Ok(Vec::new());
        }
        let keys = &self.gateway.keys;
        self.gateway.store.read(|state, now| state.declared_paths(endpoint, keys, now)).await
    }

    /// Decodes the request. One that cannot be read still gives a `CallRequest`, with its refusal
    /// in place of the `UpstreamRequest`.
    pub(super) fn open_case(
        &mut self,
        caller: Caller,
        endpoint: Arc<Endpoint>,
        body: &Result<Bytes, Refusal>,
        declared_paths: Result<Vec<String>, Outage>,
    ) -> Result<(Box<Case>, Result<Errand, Refusal>), Refusal> {
        let body = body.as_ref().map_err(Refusal::clone);
        let (call, errand) = match body.and_then(|it| self.decode(&endpoint, it, declared_paths)) {
            Ok(Decoded { call, outbound, exchange }) => (call, Ok((outbound, exchange))),
            Err(refusal) => (Call::unreadable(), Err(refusal)),
        };
        let mut presented = Presented::read(&self.head.headers)?;
        // A call that was held goes on in the same task.
        presented.task = presented.task.or(self.task.as_deref().map(str::to_owned));
        let (config, keys) = (Arc::clone(&self.config), Arc::clone(&self.gateway.keys));
        Ok((
            Box::new(Case { config, keys, id: self.id, caller, endpoint, presented, call }),
            errand,
        ))
    }

    fn decode(
        &mut self,
        endpoint: &Endpoint,
        body: &Bytes,
        declared_paths: Result<Vec<String>, Outage>,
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
                skim: &parsed,
            })
        });
        // The body is scanned a second time only if it could not be decoded.
        let parsed = parsed.into_inner().filter(|_| decoded.is_ok());
        self.form = Form::of(endpoint.protocol, path, || parsed.unwrap_or_else(|| Skim::of(body)));
        decoded.inspect(|decoded| self.form.set_exchange(&decoded.exchange))
    }
}
