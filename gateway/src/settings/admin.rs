//! The `admin` section: the admin API's listener, its operators, and the webhook that reports held
//! calls and opened breakers.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use reachgate_core::document::{Document, Files};
use reachgate_core::id::Name;
use reachgate_core::keys::sha256;
use reachgate_core::rules::ORIGIN_APPROVER;
use reachgate_core::text::suggest_name;
use reachgate_core::url::{Url, read_service_url};
use reachgate_core::yaml::{Diagnostic, Node};

use super::{auth, local_url, read_address};
use crate::tls::{ServerTls, read_server};

const KEYS: &[&str] = &["listen", "public_url", "tls", "operators", "notify"];
const DEFAULT_MIN_INTERVAL: Duration = Duration::from_secs(10);

/// The settings of the admin API.
pub(crate) struct Admin {
    pub(crate) listen: SocketAddr,
    /// The URL at which operators reach the API, without a trailing slash.
    pub(crate) url: String,
    pub(crate) tls: Option<ServerTls>,
    pub(crate) notify: Option<Webhook>,
    names: Vec<Name>,
    /// Operators by the digest of their token, so that lookup time reveals nothing about a token.
    tokens: HashMap<[u8; 32], Name>,
}

/// Where notifications for operators are posted, and how often at most.
#[derive(Clone)]
pub(crate) struct Webhook {
    pub(crate) url: String,
    pub(crate) min_interval: Duration,
}

impl Admin {
    /// Reads the section. `secrets` must already hold every agent's token, so that reuse is caught.
    pub(super) fn read(
        node: &Node,
        files: &Files<'_>,
        secrets: &mut Vec<String>,
    ) -> Result<Self, Diagnostic> {
        let fields = node.fields(KEYS)?;
        let (mut names, mut tokens) = (Vec::new(), HashMap::new());
        for (key, operator) in fields.get("operators").map_or(Ok(&[][..]), Node::entries)? {
            let name = Name::from(key.name.as_str());
            let token_node =
                operator.fields(&["token"]).and_then(|operator| operator.require("token"));
            for (item, token) in token_node
                .and_then(|token_node| auth::read_token_list(token_node, &name))
                .map_err(Diagnostic::without_excerpt)?
            {
                // An agent with an operator's token could approve its own calls.
                if secrets.iter().any(|secret| secret == token) {
                    let diagnostic = item
                        .diagnostic(format!("the token of `{name}` is used elsewhere in the file"));
                    return Err(diagnostic
                        .help("give each operator a token of their own")
                        .without_excerpt());
                }
                secrets.push(token.to_owned());
                tokens.insert(sha256(token), name.clone());
            }
            names.push(name);
        }
        Ok(Self {
            listen: read_listen(node)?,
            url: Self::read_url(node)?,
            tls: fields.read("tls", |node| read_server(node, files))?,
            notify: fields.read("notify", |node| read_webhook(node, secrets))?,
            names,
            tokens,
        })
    }

    /// Reads only the API's URL, which needs no secret.
    fn read_url(node: &Node) -> Result<String, Diagnostic> {
        if let Some(url) = node.get("public_url") {
            return Ok(Url::read(url)?.to_base_url());
        }
        Ok(local_url(read_listen(node)?, node.get("tls").is_some()))
    }

    /// Checks that each approver in `rules` is an operator. This is not done without an `admin`
    /// section, because the operators may then be on another replica.
    pub(super) fn check_approvers(&self, rules: &[Node]) -> Result<(), Diagnostic> {
        for node in rules.iter().flat_map(|rule| rule.unchecked_fields().list("approvers")) {
            let name = node.text()?;
            let is_operator = self.operators().any(|operator| &**operator == name);
            if name == ORIGIN_APPROVER && is_operator {
                return Err(node
                    .diagnostic("`origin` here means the origin of the held call, but an operator has that name too")
                    .help("give the operator another name"));
            }
            if name != ORIGIN_APPROVER && !is_operator {
                let diagnostic = node.diagnostic(format!("`{name}` is not in `admin.operators`"));
                return Err(diagnostic.help(suggest_name(name, self.operators())));
            }
        }
        Ok(())
    }

    pub(crate) fn operators(&self) -> impl Iterator<Item = &Name> {
        self.names.iter()
    }

    /// The operator who owns `token`.
    pub(crate) fn find_operator(&self, token: &str) -> Option<&Name> {
        self.tokens.get(&sha256(token))
    }
}

/// Reads the admin API's URL alone, so that an operator needs no other secret than their own.
pub fn admin_url(document: &Document) -> Result<String, Diagnostic> {
    let Some(mut admin) = document.root.get("admin").cloned() else {
        let message =
            format!("{} has no `admin` section, so the admin API is off", document.path.display());
        let help =
            "add `admin: {listen: 127.0.0.1:8401, operators: {NAME: {token: ...}}}` and restart it";
        return Err(Diagnostic::new(message).help(help));
    };
    admin.retain(|key, _| ["listen", "public_url", "tls"].contains(&key));
    document.variables.expand(&mut admin)?;
    Admin::read_url(&admin)
}

fn read_listen(admin: &Node) -> Result<SocketAddr, Diagnostic> {
    admin.get("listen").map_or(Ok(([127, 0, 0, 1], 8401).into()), read_address)
}

/// Reads `notify`, which is a URL or `{url, min_interval}`.
fn read_webhook(node: &Node, secrets: &mut Vec<String>) -> Result<Webhook, Diagnostic> {
    let (address, min_interval) = match node.text() {
        Ok(_) => (node, None),
        Err(_) => {
            let fields =
                node.fields(&["url", "min_interval"]).map_err(Diagnostic::without_excerpt)?;
            let interval = fields.read("min_interval", Node::duration_or_zero);
            (fields.require("url")?, interval.map_err(Diagnostic::without_excerpt)?)
        }
    };
    let url = read_service_url(address, secrets)?;
    // The URL is a secret: anyone who knows a chat webhook can post to it.
    secrets.push(url.clone());
    Ok(Webhook { url, min_interval: min_interval.unwrap_or(DEFAULT_MIN_INTERVAL) })
}
