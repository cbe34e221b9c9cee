//! The warehouse: an MCP server with one tool, which both reads and changes stock.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::routing::post;
use axum::{Json, Router};
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::wire::{respond, text_at};

pub(super) type Stock = Arc<Mutex<BTreeMap<String, u64>>>;

pub(super) fn initial_stock() -> Stock {
    let items = [("SKU-1", 12), ("SKU-2", 0), ("SKU-3", 250)];
    Arc::new(Mutex::new(items.map(|(sku, quantity)| (sku.to_owned(), quantity)).into()))
}

/// Only the gateway holds `key`, so nobody can go around it.
pub(super) fn router(stock: Stock, key: String) -> Router {
    let call_tool = move |headers: HeaderMap, Json(request): Json<Value>| async move {
        if headers.get("authorization").is_none_or(|given| *given != format!("Bearer {key}")) {
            return Err(StatusCode::UNAUTHORIZED);
        }
        let answer =
            stock_tool(&stock, request.pointer("/params/arguments").unwrap_or(&Value::Null));
        let is_error = answer.is_err();
        let content = json!([{"type": "text", "text": answer.unwrap_or_else(|error| error)}]);
        Ok(respond(
            &request,
            json!({"resultType": "complete", "content": content, "isError": is_error}),
        ))
    };
    Router::new().route("/mcp", post(call_tool))
}

fn stock_tool(stock: &Stock, arguments: &Value) -> Result<String, String> {
    let sku = text_at(arguments, "/sku");
    let mut stock = stock.lock();
    let quantity = stock.get_mut(sku).ok_or_else(|| format!("There is no {sku}."))?;
    if text_at(arguments, "/action") == "modify" {
        *quantity = arguments.get("quantity").and_then(Value::as_u64).ok_or("How many?")?;
    }
    Ok(format!("{sku}: {quantity} in stock."))
}
