//! JSON Web Tokens.

use std::sync::Arc;

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Header, Validation};
use serde_json::Value;

use super::key_set::{Key, KeySet};
use super::{User, refuse};
use crate::config::Shape;
use crate::json::Object;
use crate::policy::fits_shape;
use crate::refusal::Refusal;

/// Finds JWTs in text, to keep them out of logs.
pub(crate) const PATTERN: &str = r"eyJ[A-Za-z0-9_-]+\.eyJ[A-Za-z0-9_-]+\.[A-Za-z0-9_-]+";
/// In seconds. Clocks that are kept in step differ by far less.
const CLOCK_LEEWAY: u64 = 10;
const LONGEST_SUBJECT: usize = 256;

#[derive(Clone)]
pub(crate) struct Issuer {
    pub(crate) name: String,
    pub(crate) audiences: Vec<String>,
    pub(crate) keys: Arc<KeySet>,
    pub(crate) subject_claim: String,
    /// The claims that conditions can read.
    pub(crate) claims: Vec<(String, Shape)>,
    /// Claims that must have these values, to tell agents with one issuer apart.
    pub(crate) matches: Object,
}

/// Only for choosing which issuer to ask.
pub(super) fn unverified_claims(token: &str) -> Option<Object> {
    jsonwebtoken::dangerous::insecure_decode_claims(token).ok()
}

impl Issuer {
    /// Whether a token with one audience could be for both.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.name == other.name
            && self.audiences.iter().any(|audience| other.audiences.contains(audience))
            && self
                .matches
                .iter()
                .all(|(claim, value)| other.matches.get(claim).is_none_or(|v| v == value))
    }

    pub(super) fn is_for(&self, claims: &Object) -> bool {
        let audiences = match claims.get("aud") {
            Some(Value::Array(several)) => several.as_slice(),
            one => one.map(std::slice::from_ref).unwrap_or_default(),
        };
        claims.get("iss").is_some_and(|issuer| *issuer == self.name)
            && self.audiences.iter().any(|ours| audiences.iter().any(|theirs| theirs == ours))
            && self.matches.iter().all(|(claim, value)| claims.get(claim) == Some(value))
    }

    pub(super) async fn verify(&self, token: &str) -> Result<User, Refusal> {
        let header =
            jsonwebtoken::decode_header(token).map_err(|_| refuse("this is not a signed JWT"))?;
        if header.crit.as_ref().is_some_and(|extensions| !extensions.is_empty()) {
            return Err(refuse("the JWT needs an extension that the gateway does not know"));
        }
        let keys = self.keys.current().await?;
        let mut verified = decode(token, &header, &keys);
        // The issuer may have begun to use a new key.
        if verified.is_none() && !keys.iter().any(|key| key.id.is_some() && key.id == header.kid) {
            verified = decode(token, &header, &self.keys.renewed().await?);
        }
        let claims =
            verified.ok_or_else(|| refuse("the JWT is not signed by a key of its issuer"))??;
        match self.is_for(&claims) {
            true => self.user(claims),
            false => Err(refuse("the JWT is from another issuer, or for another audience")),
        }
    }

    fn user(&self, mut claims: Object) -> Result<User, Refusal> {
        if claims.contains_key("cnf") {
            return Err(refuse(
                "the JWT is bound to a key of its holder, which the gateway cannot check",
            ));
        }
        let subject = match claims.get(&self.subject_claim) {
            Some(Value::String(text)) if (1..=LONGEST_SUBJECT).contains(&text.len()) => {
                text.clone()
            }
            Some(Value::Number(number)) => number.to_string(),
            _ => {
                return Err(refuse(format!(
                    "the JWT has no usable `{}` to name its user",
                    self.subject_claim
                )));
            }
        };
        let mut kept = Object::new();
        for (name, shape) in &self.claims {
            // Null says that the JWT lacks it, which a later policy may need to know.
            let value = claims.swap_remove(name).unwrap_or_default();
            // Left out, it would look absent to a `forbid`.
            if !value.is_null() && !fits_shape(shape, &value) {
                return Err(refuse(format!(
                    "the JWT's `{name}` is not of the type that `claims` gives it"
                )));
            }
            kept.insert(name.clone(), value);
        }
        Ok(User { subject: Some(subject.into()), claims: Arc::new(kept) })
    }
}

/// `None` if no key made the signature.
fn decode(token: &str, header: &Header, keys: &[Key]) -> Option<Result<Object, Refusal>> {
    let mut validation = Validation::new(header.alg);
    validation.leeway = CLOCK_LEEWAY;
    validation.validate_nbf = true;
    // `Issuer::is_for` checks it, along with the issuer.
    validation.validate_aud = false;
    keys.iter().filter(|key| key.could_sign(header)).find_map(|key| {
        let cause = match jsonwebtoken::decode::<Object>(token, &key.public, &validation) {
            Ok(decoded) => return Some(Ok(decoded.claims)),
            Err(error) => match error.kind() {
                ErrorKind::ExpiredSignature => "the JWT has expired",
                ErrorKind::ImmatureSignature => "the JWT is not valid yet",
                ErrorKind::MissingRequiredClaim(_) => "the JWT has no `exp`",
                _ => return None,
            },
        };
        Some(Err(refuse(cause)))
    })
}
