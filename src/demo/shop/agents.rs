//! The guide and the inventory agent as A2A servers, either scripted or driven by a model.

use std::sync::Arc;

use axum::routing::post;
use axum::{Json, Router};
use http::HeaderMap;
use serde_json::{Value, json};

use super::model_driver::ModelDriver;
use super::scripted;
use super::wire::{self, ShopClient};

#[derive(Clone, Copy)]
pub(super) enum Role {
    Guide,
    Inventory,
}

pub(super) fn router(role: Role, client: ShopClient, driver: Option<Arc<ModelDriver>>) -> Router {
    let answer = move |headers: HeaderMap, Json(request): Json<Value>| async move {
        let (text, chain) =
            (wire::text_at(&request, "/params/message/parts/0/text"), wire::chain_token(&headers));
        let result = match (role, driver) {
            (Role::Guide, None) => Ok(scripted::answer_as_guide(&client, text, chain).await),
            (Role::Inventory, None) => {
                Ok(scripted::answer_as_inventory(&client, text, chain).await)
            }
            (Role::Guide, Some(driver)) => driver.answer_as_guide(&client, text, chain).await,
            (Role::Inventory, Some(driver)) => {
                driver.answer_as_inventory(&client, text, chain).await
            }
        };
        match result
            .map(|answer| answer.unwrap_or_else(|error| format!("I could not do that. {error}")))
        {
            Ok(answer) => wire::respond(&request, wire::message("ROLE_AGENT", &answer)),
            Err(cause) => Json(
                json!({"jsonrpc": "2.0", "id": request.get("id"), "error": {"code": -32603, "message": cause}}),
            ),
        }
    };
    Router::new().route("/", post(answer))
}
