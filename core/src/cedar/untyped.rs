//! Converts a call's result to a Cedar value. A result has no declared type, so each value keeps
//! its JSON type.

use std::collections::HashSet;

use cedar_policy::RestrictedExpression as Expression;
use serde_json::Value;

use super::context::to_cedar_decimal;

/// The limit on nesting. Cedar recurses over values, and the upstream controls the result.
const MAX_DEPTH: usize = 32;

/// Converts a result. If it is an object, only the members in `mentioned` are converted.
pub(super) fn convert(result: &Value, mentioned: &HashSet<String>) -> Option<Expression> {
    match result {
        Value::Null => None,
        Value::Object(members) => {
            convert_record(members.iter().filter(|(name, _)| mentioned.contains(*name)), MAX_DEPTH)
        }
        other => convert_value(other, MAX_DEPTH),
    }
}

/// Converts an object, leaving out null members.
fn convert_record<'a>(
    members: impl Iterator<Item = (&'a String, &'a Value)>,
    depth: usize,
) -> Option<Expression> {
    let present = members.filter(|(_, member)| !member.is_null());
    let converted =
        present.map(|(name, member)| Some((name.clone(), convert_value(member, depth)?)));
    Expression::new_record(converted.collect::<Option<Vec<_>>>()?).ok()
}

fn convert_value(json: &Value, depth: usize) -> Option<Expression> {
    let depth = depth.checked_sub(1)?;
    // A value that Cedar cannot represent becomes text, so comparing it as a number fails.
    let as_text = || Expression::new_string(json.to_string());
    Some(match json {
        Value::Null => as_text(),
        Value::Bool(flag) => Expression::new_bool(*flag),
        Value::String(text) => Expression::new_string(text.clone()),
        Value::Number(number) => {
            let whole = number
                .as_i64()
                .or_else(|| crate::json::normalize_number(number.as_f64()?)?.as_i64());
            whole
                .map(Expression::new_long)
                .or_else(|| to_cedar_decimal(number).map(Expression::new_decimal))
                .unwrap_or_else(as_text)
        }
        Value::Array(items) => Expression::new_set(
            items.iter().map(|item| convert_value(item, depth)).collect::<Option<Vec<_>>>()?,
        ),
        Value::Object(members) => convert_record(members.iter(), depth)?,
    })
}
