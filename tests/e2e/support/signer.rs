//! An issuer of JWTs for one test.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::{Value, json};

pub(crate) struct Signer {
    pub(crate) id: &'static str,
    pub(crate) key: rcgen::KeyPair,
}

impl Signer {
    pub(crate) fn new(id: &'static str) -> Self {
        Self { id, key: rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap() }
    }

    pub(crate) fn key_set(&self) -> Value {
        let (x, y) = self.key.public_key_raw()[1..].split_at(32);
        let (x, y) = (URL_SAFE_NO_PAD.encode(x), URL_SAFE_NO_PAD.encode(y));
        let shared =
            json!({"kty": "oct", "kid": "shared", "k": URL_SAFE_NO_PAD.encode("public knowledge")});
        json!({"keys": [{"kty": "future"}, shared, {"kty": "EC", "crv": "P-256", "kid": self.id, "x": x, "y": y}]})
    }

    /// A token for alice, with `changes` made to its claims.
    pub(crate) fn sign(&self, changes: Value) -> String {
        self.sign_as("JWT", changes)
    }

    pub(crate) fn sign_as(&self, media_type: &str, changes: Value) -> String {
        let (kid, typ) = (Some(self.id.to_owned()), Some(media_type.to_owned()));
        let header = Header { kid, typ, ..Header::new(Algorithm::ES256) };
        jsonwebtoken::encode(
            &header,
            &claims(changes),
            &EncodingKey::from_ec_der(&self.key.serialize_der()),
        )
        .unwrap()
    }
}

pub(crate) fn claims(changes: Value) -> Value {
    let exp = jsonwebtoken::get_current_timestamp() + 3600;
    let mut claims =
        json!({"iss": "issuer", "aud": ["shop"], "sub": "alice", "exp": exp, "roles": ["buyer"]});
    let members = claims.as_object_mut().unwrap();
    members.extend(changes.as_object().unwrap().clone());
    members.retain(|_, value| !value.is_null());
    claims
}
