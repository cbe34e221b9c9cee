//! The `Reach-*` request headers, and W3C baggage, which can carry a chain token too.

use std::borrow::Cow;

use http::{HeaderMap, HeaderName};

use crate::refusal::Refusal;

pub const REACH_CHAIN: HeaderName = HeaderName::from_static("reach-chain");
pub const REACH_TASK: HeaderName = HeaderName::from_static("reach-task");
pub const REACH_APPROVAL: HeaderName = HeaderName::from_static("reach-approval");
pub const BAGGAGE: HeaderName = HeaderName::from_static("baggage");
const BAGGAGE_MEMBER: &str = "reach.chain";

/// What a caller says about the chain that its call belongs to. None of it is verified yet.
#[derive(Debug, Default, Clone)]
pub struct ChainHeaders {
    pub tokens: Vec<String>,
    pub task: Option<String>,
    pub read_only: bool,
    pub reason: Option<String>,
}

impl ChainHeaders {
    pub fn read(headers: &HeaderMap) -> Result<Self, Refusal> {
        let (mut parsed, mut in_baggage) = (Self::default(), Vec::new());
        for (name, value) in headers {
            let text = || {
                value.to_str().map_or_else(|_| String::from_utf8_lossy(value.as_bytes()), Cow::from)
            };
            match name.as_str() {
                // An agent that copies a header which was not there sends an empty one.
                "reach-chain" => match text().trim() {
                    "" => {}
                    token => parsed.tokens.push(token.to_owned()),
                },
                "baggage" => in_baggage.extend(tokens_in_baggage(&text())),
                "reach-task" if parsed.task.is_none() && is_task_name(text().trim()) => {
                    parsed.task = Some(text().trim().to_owned());
                }
                "reach-task" => {
                    return Err(Refusal::bad_request(
                        "`Reach-Task` must be given once, as 1 to 128 visible ASCII characters",
                    ));
                }
                "reach-read-only" => {
                    let flag = text().trim().to_ascii_lowercase().parse::<bool>();
                    parsed.read_only |= flag.map_err(|_| {
                        Refusal::bad_request("`Reach-Read-Only` must be `true` or `false`")
                    })?;
                }
                "reach-reason" => _ = parsed.reason.get_or_insert_with(|| text().trim().into()),
                _ => {}
            }
        }
        parsed.tokens.append(&mut in_baggage);
        Ok(parsed)
    }
}

pub(crate) fn is_task_name(text: &str) -> bool {
    (1..=128).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic())
}

pub fn tokens_in_baggage(baggage: &str) -> Vec<String> {
    let token = |member: &str| {
        let value = chain_member(member)?.split(';').next()?.trim();
        Some(percent_encoding::percent_decode_str(value).decode_utf8_lossy().into_owned())
    };
    baggage.split(',').filter_map(token).collect()
}

/// The baggage to pass on: the callee's token in place of the caller's, and the rest unchanged.
pub fn replace_baggage_token(baggage: &str, token: Option<&str>) -> String {
    // First, because libraries drop members from the end when baggage grows too long.
    let mut passed = token.map(|token| [BAGGAGE_MEMBER, "=", token].concat()).unwrap_or_default();
    for member in baggage.split_terminator(',').map(str::trim) {
        if !member.is_empty() && chain_member(member).is_none() {
            passed.extend([if passed.is_empty() { "" } else { "," }, member]);
        }
    }
    passed
}

fn chain_member(member: &str) -> Option<&str> {
    let (key, value) = member.split_once('=')?;
    // Some libraries decode keys as well as values.
    let key = percent_encoding::percent_decode_str(key).decode_utf8_lossy();
    (key.trim() == BAGGAGE_MEMBER).then_some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn baggage_gives_up_its_token_and_keeps_its_other_members() {
        let baggage = "user=a%20b, reach.chain = rg1%2Eold;ttl=1 ,reach%2Echain=two,x=y;p";
        assert_eq!(tokens_in_baggage(baggage), ["rg1.old", "two"]);
        assert_eq!(replace_baggage_token(baggage, Some("new")), "reach.chain=new,user=a%20b,x=y;p");
        assert_eq!(replace_baggage_token(baggage, None), "user=a%20b,x=y;p");
    }
}
