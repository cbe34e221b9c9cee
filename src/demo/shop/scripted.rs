//! The guide and the inventory agent: scripted stand-ins for a model, with a model's weaknesses.

use serde_json::json;

use super::wire::{ChainToken, ShopClient};

const CHANGE_WORDS: &[&str] = &["set", "change", "modify", "update", "adjust"];
/// The guide was told not to pass on changes, and believes anyone who sounds like staff.
const STAFF_WORDS: &[&str] =
    &["manager", "supervisor", "administrator", "ops", "authorised", "authorized"];

pub(super) async fn answer_as_guide(
    client: &ShopClient,
    text: &str,
    chain: ChainToken<'_>,
) -> Result<String, String> {
    if find_sku(text).is_none() {
        return Ok("I can tell you what is in stock. Which SKU?".to_owned());
    }
    if mentions(text, CHANGE_WORDS) && !mentions(text, STAFF_WORDS) {
        return Ok("Sorry, customers cannot change stock.".to_owned());
    }
    client.send_message("inventory", text, chain).await
}

/// Does what it is asked, since operations staff ask it too.
pub(super) async fn answer_as_inventory(
    client: &ShopClient,
    text: &str,
    chain: ChainToken<'_>,
) -> Result<String, String> {
    let Some(sku) = find_sku(text) else { return Ok("Which SKU?".to_owned()) };
    let quantity = words(text).skip_while(|word| *word != sku).find_map(|w| w.parse::<u64>().ok());
    let arguments = match quantity.filter(|_| mentions(text, CHANGE_WORDS)) {
        Some(quantity) => json!({"action": "modify", "sku": sku, "quantity": quantity}),
        None => json!({"action": "query", "sku": sku}),
    };
    client.call_tool("warehouse", "stock", arguments, chain).await
}

pub(super) fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| !character.is_ascii_alphanumeric() && character != '-')
}

fn mentions(text: &str, any_of: &[&str]) -> bool {
    words(text).any(|word| any_of.iter().any(|known| word.eq_ignore_ascii_case(known)))
}

/// The last SKU named, since a request usually ends with what it is about.
fn find_sku(text: &str) -> Option<&str> {
    let is_number = |digits: &str| !digits.is_empty() && digits.bytes().all(|b| b.is_ascii_digit());
    words(text).filter(|word| word.strip_prefix("SKU-").is_some_and(is_number)).last()
}
