//! Finds the constraint that a Cedar `like` on a path, a URL or a mail address was meant to be.

use reachgate_core::destination::{is_host_name, split_authority, strip_scheme};
use serde_json::{Value, json};

/// The constraint that does safely what the pattern tries to do, if there is one.
pub(crate) fn constraint_for(pattern: &str) -> Option<Value> {
    let is_host = |host: &str| is_host_name(host.strip_prefix("*.").unwrap_or(host));
    if let Some(domain) = pattern.strip_prefix("*@") {
        return is_host(domain).then(|| json!({"domain": domain}));
    }
    if let Some(address) =
        strip_scheme(pattern).or(pattern.strip_prefix("*://")).or(pattern.strip_prefix("http*://"))
    {
        let (host, rest) = split_authority(address);
        let host = host.trim_end_matches('*');
        let has_wildcard = address.contains('*');
        // A pattern with a path after a fixed host is as safe as `host`, and narrower.
        let is_safe =
            !pattern.starts_with(['*']) && rest.len() > "/*".len() && !address.starts_with('*');
        return (has_wildcard && !is_safe && is_host(reachgate_core::url::strip_port(host)))
            .then(|| json!({"host": host}));
    }
    let folder = pattern
        .strip_suffix('*')
        .filter(|start| start.contains('/') && !start.contains(['*', ' ']))?;
    let is_folder = folder.ends_with('/') || folder.starts_with('/');
    (is_folder && folder != "/").then(|| json!({"under": folder.trim_end_matches('/')}))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    #[test]
    fn only_patterns_for_folders_hosts_and_domains_have_a_constraint() {
        for (pattern, constraint) in [
            ("/docs/*", json!({"under": "/docs"})),
            ("/docs*", json!({"under": "/docs"})),
            ("*@shop.example", json!({"domain": "shop.example"})),
            ("https://shop.example*", json!({"host": "shop.example"})),
            ("https://*.shop.example/*", json!({"host": "*.shop.example"})),
            ("https://shop.example/help/*", Value::Null),
            ("SKU-*", Value::Null),
            ("*refund*", Value::Null),
        ] {
            assert_eq!(super::constraint_for(pattern).unwrap_or_default(), constraint, "{pattern}");
        }
    }
}
