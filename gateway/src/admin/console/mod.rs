//! The console's files, and the routes that feed its views.

use http::{Response, request};
use serde_json::Value;

use super::{Failure, Visit, no_such_route};
use crate::forward::Body;

/// The files hold no data, so they need no token.
pub(super) fn file(_head: &request::Parts) -> Option<Response<Body>> {
    None
}

impl Visit {
    pub(super) async fn view(&self, _view: &str, _query: &str) -> Result<Value, Failure> {
        Err(no_such_route())
    }
}
