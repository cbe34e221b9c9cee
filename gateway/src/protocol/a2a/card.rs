//! The agent card. Clients send their calls to the addresses inside it, so it must name no way
//! around the gateway.

use serde_json::{Value, json};

use super::is_own_header;
use crate::call::{Ask, Call};
use crate::json::Object;
use crate::protocol::{Decoded, Exchange, Incoming, Reading, Signal, Standing, View, envelope};
use crate::refusal::Refusal;

pub(super) const PATH: &str = "/.well-known/agent-card.json";

pub(super) fn decode(request: &Incoming<'_>) -> Result<Decoded, Refusal> {
    request.refuse_body()?;
    let mut outbound = request.relayed(is_own_header);
    outbound.url = format!("{}{PATH}", request.endpoint.url.origin);
    Ok(Decoded {
        call: Call::new(Ask::Discover, "card"),
        outbound,
        exchange: Box::new(Card { public_url: (request.public_url)() }),
    })
}

struct Card {
    public_url: String,
}

impl Exchange for Card {
    fn stub(&self, _value: Option<&Value>) -> Value {
        Value::Null
    }

    fn read(&self, message: &mut Value, _view: &dyn View) -> Result<Reading, Refusal> {
        let card = message.as_object_mut().ok_or_else(|| envelope::unreadable("an agent card"))?;
        rewrite(card, &self.public_url);
        Ok(Reading { edited: true, ..Signal::Answer(Standing::succeeded("card")).into() })
    }
}

fn rewrite(card: &mut Object, public_url: &str) {
    let offered = card.get("supportedInterfaces").and_then(Value::as_array);
    let proxied = offered.into_iter().flatten().find(|interface| {
        let text = |key| interface.get(key).and_then(Value::as_str).unwrap_or("");
        text("protocolBinding") == "JSONRPC" && text("protocolVersion").starts_with("1.")
    });
    let interfaces = proxied.map(|interface| {
        let version = interface.get("protocolVersion");
        json!({"url": public_url, "protocolBinding": "JSONRPC", "protocolVersion": version})
    });
    // Signatures no longer hold, and the rest are other spellings of addresses and credentials.
    const DROPPED: &[&str] = &[
        "supportedinterfaces",
        "url",
        "additionalinterfaces",
        "preferredtransport",
        "signatures",
        "security",
        "securityschemes",
        "securityrequirements",
        "supportsauthenticatedextendedcard",
    ];
    card.retain(|key, _| !DROPPED.contains(&crate::text::folded(key).as_str()));
    card.insert("supportedInterfaces".to_owned(), interfaces.into_iter().collect());
    let bearer = json!({"reachgate": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}});
    card.insert("securitySchemes".to_owned(), bearer);
    card.insert("securityRequirements".to_owned(), json!([{"schemes": {"reachgate": {}}}]));
    let skills = card.get_mut("skills").and_then(Value::as_array_mut).into_iter().flatten();
    for skill in skills.filter_map(Value::as_object_mut) {
        skill.retain(|key, _| !key.starts_with("security"));
    }
    if let Some(capabilities) = card.get_mut("capabilities").and_then(Value::as_object_mut) {
        capabilities.retain(|key, _| key != "pushNotifications" && key != "extendedAgentCard");
    }
}
