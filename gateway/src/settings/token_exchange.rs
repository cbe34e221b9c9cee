//! `token_exchange`: where the gateway trades an end user's token for one that an agent accepts.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use http::HeaderValue;
use reachgate_core::catalog::read_scopes;
use reachgate_core::url::{Url, read_service_url};
use reachgate_core::yaml::{Diagnostic, Node};

const KEYS: &[&str] =
    &["url", "client_id", "client_secret", "audience", "resource", "scopes", "subject_token_type"];
const TOKEN_TYPE_PREFIX: &str = "urn:ietf:params:oauth:token-type:";

pub(crate) struct TokenExchange {
    pub(crate) url: String,
    /// The gateway's own credential at the authorization server.
    pub(crate) authorization: HeaderValue,
    /// The fields that every request has, as a form.
    pub(crate) form: String,
    /// For the requests that use no capability, and for capabilities without `scopes`.
    pub(crate) scopes: Vec<String>,
}

impl TokenExchange {
    pub(super) fn read(node: &Node, secrets: &mut Vec<String>) -> Result<Self, Diagnostic> {
        let fields = node.fields(KEYS)?;
        let url = read_service_url(fields.require("url")?, secrets)?;
        if Url::parse(&url).is_some_and(|it| it.origin.starts_with("http:") && !it.is_loopback()) {
            return Err(fields
                .require("url")?
                .diagnostic("users' tokens go to this address, so it must be https"));
        }
        let (id, secret) = (
            fields.require("client_id")?.scalar_text()?,
            fields.require("client_secret")?.scalar_text()?,
        );
        let encode =
            |text: &str| url::form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
        let basic = STANDARD.encode(format!("{}:{}", encode(&id), encode(&secret)));
        let mut authorization = HeaderValue::try_from(format!("Basic {basic}"))
            .map_err(|_| node.diagnostic("the client's id or secret is not text"))?;
        authorization.set_sensitive(true);
        secrets.extend([secret, basic]);

        let types = ["access_token", "jwt", "id_token"].map(|name| (name, name));
        let token_type =
            fields.read("subject_token_type", |node| node.choice("token type", &types))?;
        let mut form = url::form_urlencoded::Serializer::new(String::new());
        form.append_pair("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange");
        form.append_pair(
            "subject_token_type",
            &format!("{TOKEN_TYPE_PREFIX}{}", token_type.unwrap_or("access_token")),
        );
        form.append_pair("requested_token_type", &format!("{TOKEN_TYPE_PREFIX}access_token"));
        if fields.get("audience").or(fields.get("resource")).is_none() {
            return Err(node
                .diagnostic("`token_exchange` needs an `audience` or a `resource`")
                .help("give the name by which the authorization server knows this agent"));
        }
        for key in ["audience", "resource"] {
            form.extend_pairs(fields.read(key, Node::scalar_text)?.map(|value| (key, value)));
        }
        Ok(Self { url, authorization, form: form.finish(), scopes: read_scopes(fields)? })
    }
}
