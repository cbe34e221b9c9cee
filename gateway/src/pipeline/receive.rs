//! The first steps: who is calling, and what the request says.

use std::sync::OnceLock;
use std::time::Instant;

use bytes::Bytes;
use http::request;

use super::{Run, address, body, split_path};
use crate::chain::carrier::Presented;
use crate::chain::token;
use crate::config::{Endpoint, Protocol};
use crate::forward::Body;
use crate::identity::Caller;
use crate::protocol::{self, Decoded, Form, Incoming, Skim};
use crate::refusal::{Code, Refusal};
use crate::server::Peer;

impl Run<'_> {
    /// A body that cannot be read is refused later, once its chain is known.
    pub(super) async fn receive(
        &mut self,
        peer: &Peer,
        head: &request::Parts,
        body: Body,
    ) -> Result<(Caller, Result<Bytes, Refusal>), Refusal> {
        let caller = match self.identify(peer, head).await {
            Ok(caller) => caller,
            Err(refusal) => {
                let skim = Box::pin(body::discard(body, &self.config.limits)).await;
                self.learn_form(head, || skim);
                Box::pin(self.place_in_task(head)).await;
                return Err(refusal);
            }
        };
        let reading = Instant::now();
        let read = body::read(body, &self.config.limits, &self.gateway.bodies).await;
        self.waited = reading.elapsed();
        let bytes = read.map_err(|(refusal, skim)| {
            self.learn_form(head, || skim);
            refusal
        });
        let room = body::check_header_size(head, &self.config.limits).and_then(|()| {
            let limit = self.config.limits.connections;
            let crowded = || format!("all {limit} connections are in use");
            if peer.is_crowded { Err(Refusal::new(Code::Unavailable, crowded())) } else { Ok(()) }
        });
        if let (Err(_), Ok(bytes)) = (&room, &bytes) {
            self.learn_form(head, || Skim::of(bytes));
        }
        room.map(|()| (caller, bytes))
    }

    fn learn_form(&mut self, head: &request::Parts, skim: impl FnOnce() -> Skim) {
        let (agent, path) = split_path(head);
        self.form = match self.config.endpoint(&agent).map(|endpoint| endpoint.protocol) {
            None | Some(Protocol::Http) => Form::PLAIN,
            Some(protocol) => Form::of(protocol, path, skim()),
        };
    }

    /// A caller whose credential has expired still shows a good token, and its task should show why it failed.
    async fn place_in_task(&mut self, head: &request::Parts) -> Option<()> {
        let id = token::verify(
            &self.gateway.keys.chain,
            Presented::read(&head.headers).ok()?.tokens.first()?,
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

    pub(super) async fn identify(
        &mut self,
        peer: &Peer,
        head: &request::Parts,
    ) -> Result<Caller, Refusal> {
        address::check(&self.config, head)?;
        let credentials = &self.config.credentials;
        let names = peer
            .certificate
            .as_ref()
            .zip(self.config.tls.as_ref())
            .map(|(shown, tls)| shown.names(tls));
        let mut caller = credentials.identify(&head.headers, names.transpose()?).await?;
        self.record.caller = Some(String::from(&*caller.agent));
        self.record.chain = vec![String::from(&*caller.agent)];
        // Further down a chain, the user is the chain's, whatever the caller says.
        if self.config.agents.get(&caller.agent).is_some_and(|agent| agent.starts_tasks)
            && let Some(user) = credentials.subject(&caller.agent, &head.headers).await?
        {
            caller.user = user;
        }
        Ok(caller)
    }

    pub(super) async fn decode(
        &mut self,
        endpoint: &Endpoint,
        head: &request::Parts,
        body: Result<Bytes, Refusal>,
    ) -> Result<Decoded, Refusal> {
        let (body, parsed) = (body?, OnceLock::new());
        let decoded = self.decode_whole(endpoint, head, body.clone(), &parsed).await;
        // A second pass over the body is only for one that could not be read.
        let parsed = parsed.into_inner().filter(|_| decoded.is_ok());
        self.learn_form(head, || parsed.unwrap_or_else(|| Skim::of(&body)));
        decoded
    }

    async fn decode_whole(
        &self,
        endpoint: &Endpoint,
        head: &request::Parts,
        body: Bytes,
        skim: &OnceLock<Skim>,
    ) -> Result<Decoded, Refusal> {
        let (path, keys) = (split_path(head).1, &self.gateway.keys);
        let declared_paths = match protocol::needs_declared_paths(endpoint, path) {
            true => {
                self.gateway
                    .store
                    .read(|state, now| state.declared_paths(endpoint, keys, now))
                    .await?
            }
            false => Vec::new(),
        };
        protocol::decode(&Incoming {
            endpoint,
            limits: &self.config.limits,
            public_url: &|| address::public_url(&self.config, head, endpoint),
            declared_paths: &declared_paths,
            keys,
            verb: &head.method,
            path,
            query: head.uri.query().filter(|query| !query.is_empty()),
            headers: &head.headers,
            body,
            skim,
        })
    }
}
