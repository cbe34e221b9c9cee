//! The `claims` of a JWT issuer: which of an end user's claims conditions can read, and their types.

use std::collections::BTreeMap;

use super::Shape;
use super::schema::read_schema;
use crate::yaml::{Diagnostic, Node};

/// The name and type of each of some claims.
pub type ClaimTypes = Vec<(String, Shape)>;

/// Reads `claims`: a list of the names of text claims, or a mapping from names to types.
pub fn read_claim_types(node: &Node) -> Result<ClaimTypes, Diagnostic> {
    let Ok(entries) = node.entries() else {
        return node
            .items()
            .iter()
            .map(|item| Ok((item.text()?.to_owned(), Shape::Text)))
            .collect();
    };
    let mut claims = Vec::new();
    for (key, schema) in entries {
        let shape = Shape::from_schema(&read_schema(schema, true)?).filter(Shape::has_cedar_type);
        let Some(shape) = shape else {
            let help = "write a type, such as `string`, `integer` or `{items: string}`";
            return Err(schema.diagnostic("a claim needs one type").help(help));
        };
        claims.push((key.name.clone(), shape));
    }
    Ok(claims)
}

/// Reads the claims of one issuer, and adds them to those of `all` issuers.
pub(super) fn read_issuer_claims(
    issuer: &Node,
    all: &mut BTreeMap<String, Shape>,
) -> Result<ClaimTypes, Diagnostic> {
    let Some(node) = issuer.get("claims") else { return Ok(Vec::new()) };
    let claims = read_claim_types(node)?;
    for (name, shape) in &claims {
        if all.entry(name.clone()).or_insert_with(|| shape.clone()) != shape {
            return Err(node.diagnostic(format!(
                "another agent declares the claim `{name}` with a different type"
            )));
        }
    }
    Ok(claims)
}
