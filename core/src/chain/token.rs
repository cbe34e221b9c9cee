//! The value of `Reach-Chain`: the id of an open call, signed.
//!
//! The chain itself stays in the gateway's record of that call, so a token has one size at any
//! depth, tells its holder nothing, and stops working the moment the record closes.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use crate::id::CallId;
use crate::keys::Signer;

const PREFIX: &str = "rg1.";
/// The length of an id and its signature.
const SIGNED_LEN: usize = 8 + 32;

/// Makes the chain token for `call`.
pub(crate) fn mint(key: &Signer, call: CallId) -> String {
    let id = call.0.to_be_bytes();
    let mut signed = [0; SIGNED_LEN];
    let (front, back) = signed.split_at_mut(id.len());
    front.copy_from_slice(&id);
    back.copy_from_slice(&key.sign(&[&id]));
    let mut token = String::with_capacity(PREFIX.len() + 2 * SIGNED_LEN);
    token.push_str(PREFIX);
    URL_SAFE_NO_PAD.encode_string(signed, &mut token);
    token
}

/// The call that the token names, if this gateway signed it.
pub fn verify(key: &Signer, token: &str) -> Option<CallId> {
    let signed = URL_SAFE_NO_PAD.decode(token.strip_prefix(PREFIX)?).ok()?;
    let (id, signature) = signed.split_first_chunk::<8>()?;
    key.verify(id, signature).then(|| CallId(u64::from_be_bytes(*id)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keys::Keys;

    #[test]
    fn changing_any_character_or_the_key_voids_a_token() {
        let key = Keys::derive("one").chain;
        let token = mint(&key, CallId(7));
        assert_eq!(verify(&key, &token), Some(CallId(7)));
        assert_eq!(verify(&Keys::derive("another").chain, &token), None);
        assert!(
            regex::Regex::new(&format!("^{}$", crate::redact::CHAIN_TOKEN_PATTERN))
                .unwrap()
                .is_match(&token)
        );
        for position in 0..token.len() {
            let mut forged = token.clone().into_bytes();
            forged[position] = if forged[position] == b'A' { b'B' } else { b'A' };
            assert_eq!(verify(&key, &String::from_utf8(forged).unwrap()), None, "at {position}");
        }
    }
}
