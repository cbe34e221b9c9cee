//! `budget`: the amounts of the calls in any window of length `per` add up to `limit` at most.

use std::fmt;
use std::time::Duration;

use serde_json::Value;

use super::{Argument, RuleContext, RuleResult, rate};
use crate::refusal::{Code, Refusal};
use crate::text;

/// Sums are exact to this many decimal places, so that 0.1 and 0.2 fit a limit of 0.3.
const PLACES: usize = 9;
const UNIT: i128 = 10_i128.pow(PLACES as u32);

#[derive(Clone)]
pub struct Budget {
    pub sum: Argument,
    pub limit: Amount,
    pub per: Duration,
}

/// An exact decimal amount, in billionths.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Amount(pub i128);

impl Budget {
    pub(super) fn check(&self, context: &RuleContext<'_>) -> Result<RuleResult, Refusal> {
        let amounts = self.sum.read(context.facts, Amount::from_json, "a plain decimal number")?;
        // A negative amount would free up budget, here or at the upstream.
        let add = |sum: u128, amount: &Amount| sum.checked_add(amount.0.try_into().ok()?);
        let amount = amounts.iter().try_fold(0, add).ok_or_else(|| Refusal {
            retryable: false,
            ..Refusal::new(Code::RateLimited, format!("{} may not be negative", self.sum))
        })?;
        let cause = || {
            let (sum, limit, per) = (&self.sum, self.limit, text::format_duration(self.per));
            format!("this {sum} would go over the budget of {limit} in {per}")
        };
        Ok(rate::spend(context, amount, self.limit.0.unsigned_abs(), self.per, cause))
    }
}

impl Amount {
    /// Reads an amount from a number or from text, which payment services often use.
    fn from_json(value: &Value) -> Option<Self> {
        match value {
            Value::String(text) => Self::parse(text),
            // A float prints as the shortest decimal that reads back as it, with no exponent.
            Value::Number(number) if crate::json::is_exact(value) => {
                Self::parse(&number.as_f64()?.to_string())
            }
            _ => None,
        }
    }

    /// Parses digits with an optional sign and fraction. Extra decimal places round away from zero,
    /// so that no amount is small enough to count as zero.
    pub fn parse(text: &str) -> Option<Self> {
        let (sign, digits) = text.strip_prefix('-').map_or((1, text), |digits| (-1, digits));
        let (whole, fraction) = digits.split_once('.').unwrap_or((digits, "0"));
        let is_digits =
            |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
        if !is_digits(whole) || !is_digits(fraction) {
            return None;
        }
        let (kept, rest) = fraction.split_at(fraction.len().min(PLACES));
        let billionths = format!("{kept:0<PLACES$}").parse::<i128>().ok()?;
        let remainder = i128::from(rest.bytes().any(|digit| digit != b'0'));
        Some(Self(sign * (i128::from(whole.parse::<u64>().ok()?) * UNIT + billionths + remainder)))
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = format!("{}.{:0PLACES$}", self.0 / UNIT, (self.0 % UNIT).abs());
        out.write_str(text.trim_end_matches('0').trim_end_matches('.'))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Amount;

    #[test]
    fn amounts_are_exact_and_never_round_to_nothing() {
        let cases = [
            (json!(100), "100"),
            (json!(0.1), "0.1"),
            (json!("12.50"), "12.5"),
            (json!(1e-30), "0.000000001"),
            (json!(-2.5), "-2.5"),
            (json!(9_007_199_254_740_991_u64), "9007199254740991"),
        ];
        for (value, expected) in cases {
            assert_eq!(Amount::from_json(&value).unwrap().to_string(), expected);
        }
        for value in ["1e3", "1,000", " 1", "+1", "", ".5", "NaN", "１"].map(|text| json!(text)) {
            assert_eq!(Amount::from_json(&value), None, "{value}");
        }
        assert_eq!(
            [json!(1e300), json!(true), json!([1])].map(|v| Amount::from_json(&v)),
            [None; 3]
        );
    }
}
