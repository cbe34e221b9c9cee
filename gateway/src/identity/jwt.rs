//! Verifies JSON Web Tokens, and reads the end user from them.

use std::sync::Arc;

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Header, Validation};
use reachgate_core::call::User;
use reachgate_core::catalog::Shape;
use reachgate_core::cedar::fits_shape;
use reachgate_core::json::Object;
use reachgate_core::refusal::Refusal;
use serde_json::Value;

use super::key_set::{Key, KeySet};
use super::unauthenticated;

/// Synchronized clocks differ by far less than this.
const CLOCK_LEEWAY: u64 = 10;
const SCOPE_CLAIMS: &[&str] = &["scope", "scp"];
const MAX_SUBJECT_BYTES: usize = 256;

/// A trusted issuer of JWTs, and what its tokens must contain.
#[derive(Clone)]
pub(crate) struct Issuer {
    pub(crate) name: String,
    pub(crate) audiences: Vec<String>,
    pub(crate) keys: Arc<KeySet>,
    pub(crate) subject_claim: String,
    /// The prefix that is added to each user's name, if one is configured.
    pub(crate) subject_prefix: Option<String>,
    /// The longer prefixes of other issuers. No user of this issuer may have a name that begins
    /// with one.
    pub(crate) foreign_prefixes: Vec<String>,
    /// The claims that conditions can read.
    pub(crate) claims: Vec<(String, Shape)>,
    /// Claims that must have these values, to tell agents with one issuer apart.
    pub(crate) matches: Object,
}

/// What a JWT is being used for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// The JWT is the caller's credential.
    Authenticates,
    /// The JWT names the user that an already authenticated caller acts for.
    NamesUser,
}

/// The kind of a JWT. An issuer signs every kind with the same keys.
enum TokenKind {
    Access,
    Id,
    /// Any other kind, such as a logout or a refresh token.
    Other,
}

/// Reads the claims without checking the signature. Use them only to choose an issuer.
pub(super) fn unverified_claims(token: &str) -> Option<Object> {
    jsonwebtoken::dangerous::insecure_decode_claims(token).ok()
}

impl Issuer {
    /// Whether a token with a single audience could match both issuers.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.name == other.name
            && self.audiences.iter().any(|audience| other.audiences.contains(audience))
            && self
                .matches
                .iter()
                .all(|(claim, value)| other.matches.get(claim).is_none_or(|v| v == value))
    }

    /// The scopes that `match` asks for.
    pub(crate) fn scopes(&self) -> impl Iterator<Item = &str> {
        let texts = SCOPE_CLAIMS.iter().filter_map(|name| self.matches.get(*name)?.as_str());
        texts.flat_map(str::split_whitespace)
    }

    /// Whether the claims have this issuer, one of its audiences and every value in `match`.
    pub(super) fn matches_claims(&self, claims: &Object) -> bool {
        let audiences = match claims.get("aud") {
            Some(Value::Array(several)) if !several.is_empty() => several.as_slice(),
            // Amazon Cognito's access tokens name only the client that they were issued to.
            one => one
                .filter(|one| !one.is_array())
                .or(claims.get("client_id"))
                .map(std::slice::from_ref)
                .unwrap_or_default(),
        };
        claims.get("iss").is_some_and(|issuer| *issuer == self.name)
            && self.audiences.iter().any(|ours| audiences.iter().any(|theirs| theirs == ours))
            && self.matches.iter().all(|(name, expected)| has_claim(claims, name, expected))
    }

    pub(super) async fn verify(&self, token: &str, purpose: Purpose) -> Result<User, Refusal> {
        let header = jsonwebtoken::decode_header(token)
            .map_err(|_| unauthenticated("this is not a signed JWT"))?;
        if header.crit.as_ref().is_some_and(|extensions| !extensions.is_empty()) {
            return Err(unauthenticated(
                "the JWT needs an extension that the gateway does not know",
            ));
        }
        let keys = self.keys.current().await?;
        let mut verified = decode(token, &header, &keys);
        // The issuer may have begun to use a new key.
        if verified.is_none() && !keys.iter().any(|key| key.id.is_some() && key.id == header.kid) {
            verified = decode(token, &header, &self.keys.refresh().await?);
        }
        let claims = verified
            .ok_or_else(|| unauthenticated("the JWT is not signed by a key of its issuer"))??;
        match token_kind(&header, &claims) {
            TokenKind::Access => {}
            TokenKind::Id if purpose == Purpose::NamesUser => {}
            TokenKind::Id => {
                return Err(unauthenticated("the JWT is an ID token: send the access token"));
            }
            TokenKind::Other => return Err(unauthenticated("the JWT is not an access token")),
        }
        if !self.matches_claims(&claims) {
            return Err(unauthenticated("the JWT is from another issuer, or for another audience"));
        }
        self.user_from_claims(claims)
    }

    fn user_from_claims(&self, mut claims: Object) -> Result<User, Refusal> {
        if claims.contains_key("cnf") {
            return Err(unauthenticated(
                "the JWT is bound to a key (its `cnf` claim), which the gateway cannot check",
            ));
        }
        let subject = match claims.get(&self.subject_claim) {
            Some(Value::String(text)) if (1..=MAX_SUBJECT_BYTES).contains(&text.len()) => {
                text.clone()
            }
            Some(Value::Number(number)) => number.to_string(),
            _ => {
                return Err(unauthenticated(format!(
                    "the JWT has no usable `{}` to name its user",
                    self.subject_claim
                )));
            }
        };
        let subject = format!("{}{subject}", self.subject_prefix.as_deref().unwrap_or(""));
        if self.foreign_prefixes.iter().any(|prefix| subject.starts_with(prefix)) {
            return Err(unauthenticated(
                "the JWT's user has a name that belongs to another issuer",
            ));
        }
        let mut kept = Object::new();
        for (name, shape) in &self.claims {
            // Null says that the JWT lacks it, which a later policy may need to know.
            let value = claims.swap_remove(name).unwrap_or_default();
            // If a mistyped claim were just dropped, it would look absent to a `forbid`.
            if !value.is_null() && !fits_shape(shape, &value) {
                return Err(unauthenticated(format!(
                    "the JWT's `{name}` does not have the type that the `claims` setting declares"
                )));
            }
            kept.insert(name.clone(), value);
        }
        Ok(User { subject: Some(subject.into()), claims: Arc::new(kept), token: None })
    }
}

/// Whether the claim is `expected`, or is a list of values or of scopes that holds it.
fn has_claim(claims: &Object, name: &str, expected: &Value) -> bool {
    // Keycloak has its roles in `realm_access.roles`.
    let nested = || {
        let mut path = name.split('.');
        let first = claims.get(path.next()?)?;
        path.try_fold(first, |value, key| value.get(key))
    };
    match (claims.get(name).or_else(nested), expected) {
        (Some(Value::Array(granted)), Value::String(needed)) if SCOPE_CLAIMS.contains(&name) => {
            needed.split(' ').all(|scope| granted.iter().any(|own| own == scope))
        }
        (Some(Value::Array(values)), _) => values.contains(expected),
        (Some(Value::String(granted)), Value::String(needed)) if SCOPE_CLAIMS.contains(&name) => {
            needed.split(' ').all(|scope| granted.split(' ').any(|own| own == scope))
        }
        (value, _) => value == Some(expected),
    }
}

fn token_kind(header: &Header, claims: &Object) -> TokenKind {
    let media_type = header.typ.as_deref().unwrap_or("").to_lowercase();
    let media_type = media_type.trim_start_matches("application/");
    // Cognito says what it is in `token_use`, Keycloak in `typ`, and others in these.
    let stated = ["token_use", "typ", "token_type", "tokenName", "type"]
        .iter()
        .find_map(|name| claims.get(*name)?.as_str());
    let has_any = |names: &[&str]| names.iter().any(|name| claims.contains_key(*name));
    match (media_type, stated.unwrap_or("").to_lowercase().trim_end_matches("_token")) {
        (_, "logout" | "refresh" | "offline") => TokenKind::Other,
        _ if claims.get("events").is_some_and(Value::is_object) => TokenKind::Other,
        ("id_token+jwt" | "id+jwt" | "id_token" | "id", _) | (_, "id") => TokenKind::Id,
        (access, _) if access == "at+jwt" || access.ends_with("-at+jwt") => TokenKind::Access,
        (other, _) if other.ends_with("+jwt") => TokenKind::Other,
        _ if has_any(&["at_hash", "c_hash", "s_hash"]) => TokenKind::Id,
        // Some issuers copy the login's `nonce` into access tokens too.
        (_, "access" | "bearer") => TokenKind::Access,
        _ if has_any(&["nonce"]) && !has_any(SCOPE_CLAIMS) => TokenKind::Id,
        _ => TokenKind::Access,
    }
}

/// Verifies the token and returns its claims. Returns `None` if none of `keys` signed it.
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
        Some(Err(unauthenticated(cause)))
    })
}
