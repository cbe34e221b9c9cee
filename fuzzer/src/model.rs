//! A language model behind an OpenAI-compatible endpoint that the user has named.

use std::time::Duration;

use http::Uri;
use http::uri::Authority;
use reachgate_gateway::lab::Poster;
use serde_json::{Map, Value};

/// A small model on a CPU can take this long.
const TIMEOUT: Duration = Duration::from_secs(120);

pub struct Model {
    url: String,
    name: String,
    key: Option<String>,
    poster: Poster,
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
            "a model's URL starts with http:// or https://, as in http://127.0.0.1:8000/v1",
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
            poster: Poster::default(),
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the model's message. `request` lacks only `model`.
    pub(crate) async fn chat(&self, request: Value) -> Result<Value, String> {
        let mut request: Map<String, Value> = serde_json::from_value(request).unwrap_or_default();
        request.insert("model".to_owned(), self.name.clone().into());
        let answer = self
            .poster
            .post(&self.url, self.key.as_deref(), Value::from(request).to_string(), TIMEOUT)
            .await?;
        let mut answer: Value = serde_json::from_slice(&answer).unwrap_or_default();
        answer
            .pointer_mut("/choices/0/message")
            .map(Value::take)
            .ok_or_else(|| "its answer is not a chat completion".to_owned())
    }
}
