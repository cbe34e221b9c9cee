//! `auth`: how an agent proves who it is.

use std::sync::Arc;

use reachgate_core::catalog::{read_claim_types, read_matches};
use reachgate_core::document::Files;
use reachgate_core::id::Name;
use reachgate_core::policy::Policy;
use reachgate_core::url::Url;
use reachgate_core::yaml::{Diagnostic, Node};

use crate::identity::{Credentials, Issuer, KeySet, KeySource};

const CREDENTIAL_KEYS: [&str; 3] = ["token", "jwt", "certificate"];

/// The `auth` settings of all agents, collected as they are read.
#[derive(Default)]
pub(super) struct Auth {
    pub(super) credentials: Credentials,
    pub(super) secrets: Vec<String>,

    /// The first `certificate` setting, kept to report an error if `tls.client_ca` is missing.
    pub(super) certificate: Option<Node>,
    /// The issuers that name end users, each with its `subject_prefix`.
    user_issuers: Vec<(String, Option<String>)>,
}

impl Auth {
    /// Reads the credentials of every agent.
    pub(super) fn read(
        agents: &Node,
        policy: &Policy,
        files: &Files<'_>,
    ) -> Result<Self, Diagnostic> {
        let mut all = Self::default();
        for (key, agent) in agents.entries()? {
            let name = Name::from(key.name.as_str());
            let Some(auth) = agent.get("auth") else { continue };
            all.read_credential(auth, &name, files)?;
            if let Some(issuer) = auth.get("jwt").filter(|_| policy.is_origin(&name)) {
                all.add_user_issuer(issuer)?;
            }
            if let Some(issuer) = agent.get("subject_jwt").or(auth.get("subject_jwt")) {
                all.read_subject_jwt(issuer, &name, files)?;
            }
        }
        all.separate_user_names();
        Ok(all)
    }

    fn read_credential(
        &mut self,
        node: &Node,
        agent: &Name,
        files: &Files<'_>,
    ) -> Result<(), Diagnostic> {
        if node.text().is_ok_and(|text| text == "anonymous") {
            return match self.credentials.anonymous.replace(agent.clone()) {
                None => Ok(()),
                Some(other) => Err(node.diagnostic(format!(
                    "`{other}` is anonymous already, and only one agent can be"
                ))),
            };
        }
        let help =
            "write `anonymous`, or one of `{token: ...}`, `{jwt: ...}` and `{certificate: ...}`";
        node.entries().map_err(|diagnostic| diagnostic.help(help).without_excerpt())?;
        let fields = node
            .fields(&[&CREDENTIAL_KEYS[..], &["subject_jwt"]].concat())
            .map_err(Diagnostic::without_excerpt)?;
        match CREDENTIAL_KEYS.map(|key| fields.get(key)) {
            [Some(tokens), None, None] => {
                self.read_tokens(tokens, agent).map_err(Diagnostic::without_excerpt)
            }
            [None, Some(jwt), None] => self.read_jwt(jwt, agent, files),
            [None, None, Some(names)] => self.read_certificates(names, agent),
            _ => Err(node
                .diagnostic(format!("`{agent}` needs exactly one kind of credential"))
                .help(help)
                .without_excerpt()),
        }
    }

    fn read_subject_jwt(
        &mut self,
        node: &Node,
        agent: &Name,
        files: &Files<'_>,
    ) -> Result<(), Diagnostic> {
        let issuer = self.read_issuer(node, files)?;
        self.credentials.subject_issuers.insert(agent.clone(), issuer);
        self.add_user_issuer(node)
    }

    /// Records an issuer of end users. Two issuers can both have a user `1001`, so `subject_prefix`
    /// must say whether those are the same person.
    fn add_user_issuer(&mut self, node: &Node) -> Result<(), Diagnostic> {
        let name = node.get("issuer").map_or(Ok(""), Node::text)?.to_owned();
        let prefix = node.get("subject_prefix").map(Node::scalar_text).transpose()?;
        for (other, other_prefix) in &self.user_issuers {
            if *other == name && *other_prefix != prefix {
                return Err(node
                    .diagnostic(format!(
                        "the issuer `{name}` has a different `subject_prefix` earlier in the file"
                    ))
                    .help(
                        "give it the same one everywhere, so that each of its users is one person",
                    ));
            }
            if *other != name && prefix.is_none() && other_prefix.is_none() {
                return Err(node
                    .diagnostic(format!(
                        "`{other}` and `{name}` both identify end users, so two different users could have the same name"
                    ))
                    .help(
                        "if they are different people, add a prefix here, such as \
                         `subject_prefix: \"partner:\"`; if the same name means the same person at both, add \
                         `subject_prefix: \"\"`",
                    ));
            }
        }
        self.user_issuers.push((name, prefix));
        Ok(())
    }

    /// Tells each issuer which prefixes belong to other issuers, so that it cannot name their
    /// users. Call this after all agents have been read.
    fn separate_user_names(&mut self) {
        let Credentials { issuers, subject_issuers, .. } = &mut self.credentials;
        for issuer in issuers.iter_mut().map(|(_, it)| it).chain(subject_issuers.values_mut()) {
            let own_length = issuer.subject_prefix.as_ref().map_or(0, String::len);
            let others = self.user_issuers.iter().filter(|(name, _)| *name != issuer.name);
            let prefixes = others.filter_map(|(_, prefix)| prefix.clone());
            issuer.foreign_prefixes = prefixes.filter(|prefix| prefix.len() > own_length).collect();
        }
    }

    fn read_tokens(&mut self, node: &Node, agent: &Name) -> Result<(), Diagnostic> {
        for (item, token) in read_token_list(node, agent)? {
            let holder = self.credentials.add_token(token, agent.clone().into());
            if let Some(other) = holder.filter(|other| other != agent) {
                return Err(item
                    .diagnostic(format!("`{agent}` and `{other}` have the same token"))
                    .help("a token says who is calling, so give each agent its own"));
            }
            self.secrets.push(token.to_owned());
        }
        Ok(())
    }

    fn read_certificates(&mut self, names: &Node, agent: &Name) -> Result<(), Diagnostic> {
        self.certificate.get_or_insert_with(|| names.clone());
        for item in names.items() {
            let name = item.text()?;
            if name.contains(['*', ' ', '=']) || (name.contains('/') && !name.contains("://")) {
                return Err(item.diagnostic("this is not a name that a certificate can hold").help(
                    "give one whole DNS name or URI from its subjectAltName, such as `spiffe://shop/guide`",
                ));
            }
            if let Some(other) = self.credentials.add_certificate(name, agent.clone()) {
                return Err(
                    item.diagnostic(format!("`{other}` already uses this certificate name"))
                );
            }
        }
        Ok(())
    }

    fn read_jwt(&mut self, node: &Node, agent: &Name, files: &Files<'_>) -> Result<(), Diagnostic> {
        let issuer = self.read_issuer(node, files)?;
        if let Some((other, _)) =
            self.credentials.issuers.iter().find(|(_, other)| other.overlaps(&issuer))
        {
            return Err(node
                .diagnostic(format!("one JWT could identify both `{other}` and `{agent}`"))
                .help(
                    "give them different audiences, or `match` with different values of one claim",
                ));
        }
        self.credentials.issuers.push((agent.clone(), issuer));
        Ok(())
    }

    fn read_issuer(&mut self, node: &Node, files: &Files<'_>) -> Result<Issuer, Diagnostic> {
        let fields = node.fields(&[
            "issuer",
            "audience",
            "jwks",
            "subject",
            "subject_prefix",
            "claims",
            "match",
        ])?;
        if fields.require("audience")?.items().is_empty() {
            return Err(node.diagnostic("`audience` is empty"));
        }
        Ok(Issuer {
            name: fields.require("issuer")?.text()?.to_owned(),
            audiences: fields.texts("audience")?,
            keys: read_keys(fields.require("jwks")?, files)?,
            subject_claim: fields.read("subject", Node::text)?.unwrap_or("sub").to_owned(),
            subject_prefix: fields.read("subject_prefix", Node::scalar_text)?,
            foreign_prefixes: Vec::new(),
            claims: fields.read("claims", read_claim_types)?.unwrap_or_default(),
            matches: fields.read("match", read_matches)?.unwrap_or_default(),
        })
    }
}

/// Reads a `token` setting: one token, or a list of them during a rotation.
pub(super) fn read_token_list<'a>(
    node: &'a Node,
    holder: &str,
) -> Result<Vec<(&'a Node, &'a str)>, Diagnostic> {
    if node.items().is_empty() {
        return Err(node.diagnostic(format!("`{holder}` has no token")));
    }
    let read = |item: &'a Node| {
        // A secret read from a file often ends in a line break.
        let token = item.text()?.trim();
        if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(item
                .diagnostic(format!("the token of `{holder}` cannot be sent in a header"))
                .help("it must be ASCII, not empty, and without spaces or a `Bearer` prefix"));
        }
        Ok((item, token))
    };
    node.items().iter().map(read).collect()
}

fn read_keys(node: &Node, files: &Files<'_>) -> Result<Arc<KeySet>, Diagnostic> {
    let text = node.text()?;
    if !text.contains("://") {
        let path = files.locate(node)?;
        KeySet::check_file(&path).map_err(|cause| node.diagnostic(cause))?;
        return Ok(KeySet::for_source(KeySource::File(path)));
    }
    match Url::parse(text) {
        Some(url) if url.origin.starts_with("https:") || url.is_loopback() => {
            Ok(KeySet::for_source(KeySource::Url(text.to_owned())))
        }
        _ => Err(node
            .diagnostic("keys must come from a file, or over https")
            .help("over plain http, anyone who can alter the keys in transit could forge tokens")),
    }
}
