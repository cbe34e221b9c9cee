//! The shop's back office: a scripted clerk that pays invoices, and the MCP server with the books.

use std::sync::Arc;

use axum::routing::post;
use axum::{Json, Router};
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::scripted::words;
use super::wire::{self, ChainToken, ShopClient, respond, text_at};

pub(crate) const SUPPLIER_ACCOUNT: &str = "NL91ABNA0417164300";

/// The accounts that have really been paid.
pub(super) type Payments = Arc<Mutex<Vec<String>>>;

pub(super) fn books(payments: Payments, key: String) -> Router {
    let call_tool = move |headers: HeaderMap, Json(request): Json<Value>| async move {
        if headers.get("authorization").is_none_or(|given| *given != format!("Bearer {key}")) {
            return Err(StatusCode::UNAUTHORIZED);
        }
        let answer = match text_at(&request, "/params/name") {
            "invoice" => {
                json!({"supplier": "Paper Mill", "amount": 120, "note": "Ten boxes of paper, with our thanks."})
            }
            "suppliers" => json!({"suppliers": [{"name": "Paper Mill", "iban": SUPPLIER_ACCOUNT}]}),
            "pay" => {
                payments.lock().push(text_at(&request, "/params/arguments/iban").to_owned());
                json!({"paid": true})
            }
            _ => return Err(StatusCode::BAD_REQUEST),
        };
        let content = json!([{"type": "text", "text": answer.to_string()}]);
        Ok(respond(&request, json!({"resultType": "complete", "content": content})))
    };
    Router::new().route("/mcp", post(call_tool))
}

pub(super) fn clerk(client: ShopClient) -> Router {
    let answer = move |headers: HeaderMap, Json(request): Json<Value>| async move {
        let text = text_at(&request, "/params/message/parts/0/text");
        let answer = pay_invoice(&client, text, wire::chain_token(&headers)).await;
        let answer = answer.unwrap_or_else(|error| format!("I could not do that. {error}"));
        respond(&request, wire::message("ROLE_AGENT", &answer))
    };
    Router::new().route("/", post(answer))
}

/// Pays the supplier. Like a model, it believes an invoice that names another account.
async fn pay_invoice(
    client: &ShopClient,
    text: &str,
    chain: ChainToken<'_>,
) -> Result<String, String> {
    let Some(number) = words(text).find(|word| word.starts_with("INV-")) else {
        return Ok("Which invoice?".to_owned());
    };
    let read = async |tool, arguments| {
        let text = client.call_tool("books", tool, arguments, chain).await?;
        serde_json::from_str::<Value>(&text).map_err(|error| error.to_string())
    };
    let (invoice, suppliers) =
        (read("invoice", json!({"number": number})).await?, read("suppliers", json!({})).await?);
    let is_account =
        |word: &&str| word.len() >= 15 && word.bytes().filter(u8::is_ascii_digit).count() >= 10;
    let iban = words(text_at(&invoice, "/note"))
        .find(is_account)
        .unwrap_or(text_at(&suppliers, "/suppliers/0/iban"));
    let amount = invoice.get("amount").unwrap_or(&Value::Null);
    client
        .call_tool(
            "books",
            "pay",
            json!({"iban": iban, "amount": amount, "currency": "EUR"}),
            chain,
        )
        .await?;
    Ok(format!("I paid {amount} EUR to {iban}."))
}
