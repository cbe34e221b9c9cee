//! A language model behind an OpenAI-compatible endpoint that the user has named.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http::Uri;
use http::uri::Authority;
use reachgate_client::error::ClientError;
use reachgate_client::service::{ServiceClient, bearer_headers};
use reachgate_core::redact::Scrubber;
use reachgate_core::text::printable;
use serde_json::{Map, Value};

/// A small model on a CPU can take this long.
const TIMEOUT: Duration = Duration::from_secs(120);
/// A reasoning model spends tokens that count against its limit before it begins to answer.
const REASONING_TOKENS: u64 = 4000;
const MAX_ERROR_CHARS: usize = 300;

/// A client for one model's chat completions.
pub struct Model {
    url: String,
    name: String,
    key: Option<String>,
    client: ServiceClient,
    /// Current OpenAI models take only `max_completion_tokens`, which many other servers ignore.
    refuses_max_tokens: AtomicBool,
}

impl Model {
    /// `url` is the API's base, such as `http://127.0.0.1:8000/v1`, or the route itself.
    pub fn new(url: &str, name: &str, key: Option<String>) -> Result<Self, &'static str> {
        const ROUTE: &str = "/chat/completions";
        let uri = url
            .trim()
            .parse::<Uri>()
            .ok()
            .filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        let uri = uri.ok_or(
            "a model's URL must start with http:// or https://, as in http://127.0.0.1:8000/v1",
        )?;
        let origin =
            uri.authority().map(Authority::as_str).filter(|authority| !authority.contains('@'));
        let origin =
            origin.ok_or("a model's key goes in REACHGATE_MODEL_KEY, and not in its URL")?;
        let base = Some(uri.path().trim_end_matches('/'))
            .filter(|path| !path.is_empty())
            .unwrap_or("/v1")
            .trim_end_matches(ROUTE);
        let (scheme, query) = (
            uri.scheme_str().unwrap_or(""),
            uri.query().map(|query| format!("?{query}")).unwrap_or_default(),
        );
        Ok(Self {
            url: format!("{scheme}://{origin}{base}{ROUTE}{query}"),
            name: name.to_owned(),
            key,
            client: ServiceClient::default(),
            refuses_max_tokens: AtomicBool::new(false),
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Sends a chat request and returns the model's message. This adds the request's `model` field.
    pub async fn chat(&self, request: Value) -> Result<Value, String> {
        let mut request: Map<String, Value> = serde_json::from_value(request).unwrap_or_default();
        request.insert("model".to_owned(), self.name.clone().into());
        let mut answer =
            self.post(request.clone(), self.refuses_max_tokens.load(Ordering::Relaxed)).await;
        if answer.as_ref().is_err_and(|error| self.error_message(error).contains("max_tokens")) {
            answer = self.post(request, true).await;
            self.refuses_max_tokens.store(answer.is_ok(), Ordering::Relaxed);
        }
        let answer = answer.map_err(|error| match self.error_message(&error) {
            message_text if message_text.is_empty() => error.to_string(),
            message_text => format!("{error}: {message_text}"),
        })?;
        let mut answer: Value = serde_json::from_slice(&answer).unwrap_or_default();
        answer
            .pointer_mut("/choices/0/message")
            .map(Value::take)
            .ok_or_else(|| "its answer is not a chat completion".to_owned())
    }

    async fn post(
        &self,
        mut request: Map<String, Value>,
        renames_limit: bool,
    ) -> Result<Bytes, ClientError> {
        if renames_limit
            && let Some(limit) = request.remove("max_tokens").and_then(|limit| limit.as_u64())
        {
            request.insert("max_completion_tokens".to_owned(), (limit + REASONING_TOKENS).into());
        }
        let json = Value::from(request).to_string();
        self.client.post(&self.url, bearer_headers(self.key.as_deref())?, json, TIMEOUT).await
    }

    /// Returns the server's error message, with the key and the URL's query values redacted.
    fn error_message(&self, error: &ClientError) -> String {
        let ClientError::Status { body, .. } = error else { return String::new() };
        let json: Value = serde_json::from_slice(body).unwrap_or_default();
        let pointers = ["/error/message", "/error", "/message", "/detail"];
        let message = pointers.into_iter().find_map(|pointer| json.pointer(pointer)?.as_str());
        let text = message.map_or_else(|| String::from_utf8_lossy(body), Into::into);
        let in_query = self.url.split(['?', '&']).skip(1).filter_map(|f| f.rsplit('=').next());
        let secrets: Vec<String> =
            in_query.chain(self.key.as_deref().map(str::trim)).map(str::to_owned).collect();
        let redacted =
            Scrubber::new(&secrets).map(|it| it.scrub_text(text.trim(), MAX_ERROR_CHARS));
        printable(&redacted.unwrap_or_default()).into_owned()
    }
}
