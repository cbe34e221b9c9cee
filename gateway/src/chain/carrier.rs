//! The `Reach-*` request headers, and W3C baggage, which can carry a chain token too.

use http::{HeaderMap, HeaderName};

use crate::refusal::Refusal;

pub(crate) const REACH_CHAIN: HeaderName = HeaderName::from_static("reach-chain");
pub(crate) const REACH_TASK: HeaderName = HeaderName::from_static("reach-task");
pub(crate) const REACH_APPROVAL: HeaderName = HeaderName::from_static("reach-approval");
pub(crate) const BAGGAGE: HeaderName = HeaderName::from_static("baggage");
const REACH_READ_ONLY: HeaderName = HeaderName::from_static("reach-read-only");
const REACH_REASON: HeaderName = HeaderName::from_static("reach-reason");
const BAGGAGE_MEMBER: &str = "reach.chain";

/// What a caller says about the chain that its call belongs to. None of it is verified yet.
#[derive(Debug, Default, Clone)]
pub(crate) struct Presented {
    pub(crate) tokens: Vec<String>,
    pub(crate) task: Option<String>,
    pub(crate) read_only: bool,
    pub(crate) reason: Option<String>,
}

impl Presented {
    pub(crate) fn read(headers: &HeaderMap) -> Result<Self, Refusal> {
        let texts = |name: HeaderName| {
            let values = headers.get_all(name).into_iter();
            values.map(|value| String::from_utf8_lossy(value.as_bytes()).trim().to_owned())
        };
        // An agent that copies a header which was not there sends an empty one.
        let mut tokens: Vec<String> = texts(REACH_CHAIN).filter(|t| !t.is_empty()).collect();
        tokens.extend(texts(BAGGAGE).flat_map(|baggage| tokens_in_baggage(&baggage)));

        let task = match texts(REACH_TASK).collect::<Vec<_>>().as_slice() {
            [] => None,
            [task] if is_task_name(task) => Some(task.clone()),
            _ => {
                let cause = "`Reach-Task` must be given once, as 1 to 128 visible ASCII characters";
                return Err(Refusal::bad_request(cause));
            }
        };
        let mut read_only = false;
        for value in texts(REACH_READ_ONLY) {
            read_only |= value
                .to_ascii_lowercase()
                .parse::<bool>()
                .map_err(|_| Refusal::bad_request("`Reach-Read-Only` must be `true` or `false`"))?;
        }
        let reason = texts(REACH_REASON).next();
        Ok(Self { tokens, task, read_only, reason })
    }
}

pub(crate) fn is_task_name(text: &str) -> bool {
    (1..=128).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic())
}

pub(crate) fn tokens_in_baggage(baggage: &str) -> Vec<String> {
    let token = |member: &str| {
        let value = chain_member(member)?.split(';').next()?.trim();
        Some(percent_encoding::percent_decode_str(value).decode_utf8_lossy().into_owned())
    };
    baggage.split(',').filter_map(token).collect()
}

/// The baggage to pass on: the callee's token in place of the caller's, and the rest unchanged.
pub(crate) fn baggage_with(baggage: &str, token: Option<&str>) -> String {
    let ours = token.map(|token| [BAGGAGE_MEMBER, "=", token].concat());
    let others = baggage.split(',').map(str::trim);
    let others = others.filter(|member| !member.is_empty() && chain_member(member).is_none());
    // First, because libraries drop members from the end when baggage grows too long.
    ours.as_deref().into_iter().chain(others).collect::<Vec<_>>().join(",")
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
        assert_eq!(baggage_with(baggage, Some("new")), "reach.chain=new,user=a%20b,x=y;p");
        assert_eq!(baggage_with(baggage, None), "user=a%20b,x=y;p");
    }
}
