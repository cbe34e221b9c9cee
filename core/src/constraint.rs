//! The `args` of a grant: where a path, a URL, a mail address or another value may point.

use std::fmt;
use std::sync::Arc;

use serde_json::Value;

use crate::catalog::{Capability, Protocol};
use crate::destination::{host_matches, is_host_name, mail_domain, url_host};
use crate::field_path::{FieldPath, Found};
use crate::json::{Object, to_text};
use crate::path_prefix::has_dot_segment;
use crate::text::suggest_name;
use crate::url::strip_port;
use crate::yaml::{Diagnostic, Node};

/// One requirement on every value at one path in the arguments.
#[derive(Debug, Clone, PartialEq)]
pub struct Constraint {
    pub path: FieldPath,
    allowed: Allowed,
}

#[derive(Debug, Clone, PartialEq)]
enum Allowed {
    Under(Vec<String>),
    /// Each host, with the port if one is required.
    Host(Vec<(String, Option<u16>)>),
    Domain(Vec<String>),
    OneOf(Vec<Value>),
}

impl Constraint {
    /// Reads the `args` of a grant that allows `capabilities`.
    pub(crate) fn read_all(
        node: &Node,
        capabilities: &[&Arc<Capability>],
    ) -> Result<Vec<Self>, Diagnostic> {
        let mut constraints = Vec::new();
        for (key, node) in node.entries()? {
            let path = parse_argument_path(&key.name).map_err(|it| key.location.diagnostic(it))?;
            for capability in capabilities {
                check_declared(&path, capability).map_err(|error| error.at(&key.location))?;
            }
            let fields = node.fields(&["under", "host", "domain", "one_of"])?;
            if node.entries()?.is_empty() {
                return Err(key.location.diagnostic("this argument has no constraint").help(
                    "give it `under`, `host`, `domain` or `one_of`, as in `{under: /docs}`",
                ));
            }
            for (kind, values) in node.entries()? {
                let allowed = match kind.name.as_str() {
                    _ if values.items().is_empty() || values.to_json().is_null() => {
                        return Err(values.diagnostic(format!("`{}` needs a value", kind.name)));
                    }
                    "under" => Allowed::Under(fields.read_each("under", read_folder)?),
                    "host" => Allowed::Host(fields.read_each("host", read_host)?),
                    "domain" => Allowed::Domain(fields.read_each("domain", read_domain)?),
                    _ => Allowed::OneOf(values.items().iter().map(Node::to_json).collect()),
                };
                constraints.push(Self { path: path.clone(), allowed });
            }
        }
        Ok(constraints)
    }

    /// Whether every value at the path is allowed.
    pub fn holds(&self, capability: &Capability, args: &Object) -> bool {
        let (mut holds, mut is_empty) = (true, true);
        self.path.select(args, &mut |_, found| {
            is_empty = false;
            holds &= match found {
                Found::Value(value) => self.allows(value, capability.protocol),
                Found::Absent(depth) => {
                    capability.schema().is_some_and(|it| self.path.is_optional_in(it, depth))
                }
                Found::Unexpected(_) => false,
            };
        });
        // Many servers read an empty list as they do an absent one, which may mean everything.
        let is_optional = |schema| {
            (1..=self.path.keys().count() * 2).any(|depth| self.path.is_optional_in(schema, depth))
        };
        holds && (!is_empty || capability.schema().is_some_and(is_optional))
    }

    pub fn allows(&self, value: &Value, protocol: Protocol) -> bool {
        match (&self.allowed, value.as_str()) {
            // In a query or a form, a number arrives as text.
            (Allowed::OneOf(values), text) => values.iter().any(|allowed| {
                allowed == value || (protocol == Protocol::Http && text == Some(&to_text(allowed)))
            }),
            (_, None) => false,
            (Allowed::Under(folders), Some(path)) => folders.iter().any(|it| is_under(it, path)),
            (Allowed::Host(hosts), Some(url)) => url_host(url).is_some_and(|(host, port)| {
                hosts.iter().any(|(pattern, required)| {
                    host_matches(pattern, &host) && required.is_none_or(|it| it == port)
                })
            }),
            (Allowed::Domain(domains), Some(address)) => mail_domain(address).is_some_and(|it| {
                domains.iter().any(|pattern| host_matches(pattern, &it.to_ascii_lowercase()))
            }),
        }
    }

    /// Values that meet the constraint, with `name` as the part that it leaves free.
    pub fn examples(&self, name: &str) -> Vec<Value> {
        let host = |pattern: &String| pattern.replace('*', "www");
        let texts: Vec<String> = match &self.allowed {
            Allowed::OneOf(values) => return values.clone(),
            Allowed::Under(folders) => folders.iter().map(|it| format!("{it}/{name}")).collect(),
            Allowed::Domain(all) => all.iter().map(|it| format!("{name}@{}", host(it))).collect(),
            Allowed::Host(hosts) => {
                let url = |(pattern, port): &(String, Option<u16>)| {
                    let port = port.map(|port| format!(":{port}")).unwrap_or_default();
                    format!("https://{}{port}/{name}", host(pattern))
                };
                hosts.iter().map(url).collect()
            }
        };
        texts.into_iter().map(Value::from).collect()
    }

    /// What a value must be, without the allowed values, which the caller is not told.
    pub(crate) fn requirement(&self) -> &'static str {
        match self.allowed {
            Allowed::Under(_) => "a path in an allowed folder, without `.` or `..` as a segment",
            Allowed::Host(_) => "a plain http or https URL on an allowed host",
            Allowed::Domain(_) => "exactly one mail address in an allowed domain",
            Allowed::OneOf(_) => "one of the allowed values",
        }
    }
}

impl fmt::Display for Constraint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (relation, mut values): (_, Vec<String>) = match &self.allowed {
            Allowed::Under(folders) => {
                ("under", folders.iter().map(|it| format!("{it}/")).collect())
            }
            Allowed::Domain(domains) => ("in the domain", domains.clone()),
            Allowed::OneOf(values) => ("equal to", values.iter().map(Value::to_string).collect()),
            Allowed::Host(hosts) => {
                let with_port = |(host, port): &(String, Option<u16>)| {
                    port.map_or_else(|| host.clone(), |port| format!("{host}:{port}"))
                };
                ("on the host", hosts.iter().map(with_port).collect())
            }
        };
        values.sort();
        write!(out, "`{}` is {relation} {}", self.path, values.join(" or "))
    }
}

/// Parses a path into a call's arguments.
pub(crate) fn parse_argument_path(text: &str) -> Result<FieldPath, &'static str> {
    match FieldPath::parse(text.trim()) {
        Ok(path) if path.root().is_empty() || text.trim().starts_with('[') => {
            Err("this path must begin with the name of an argument")
        }
        parsed => parsed,
    }
}

/// Checks that the capability's `params`, if it has any, have the path.
pub(crate) fn check_declared(path: &FieldPath, capability: &Capability) -> Result<(), Diagnostic> {
    let schema = capability.schema().filter(|_| !capability.matches.contains_key(path.root()));
    match schema.and_then(|schema| path.find_unknown_key(schema)) {
        Some((key, known)) => {
            Err(Diagnostic::new(format!("`{}` has no argument `{path}`", capability.name))
                .help(suggest_name(key, known)))
        }
        None => Ok(()),
    }
}

/// Whether `path` is `folder` or below it. `folder` has no final slash.
fn is_under(folder: &str, path: &str) -> bool {
    let separators: &[char] = if folder.contains('\\') { &['/', '\\'] } else { &['/'] };
    let rest = match path.strip_prefix(folder) {
        Some("") => return !path.is_empty(),
        Some(rest) if rest.starts_with(separators) => rest.get(1..).unwrap_or(""),
        // Every relative path is under the working folder, unless it may name a home or a drive.
        _ if folder == "."
            && path.starts_with(|c: char| !"~$%".contains(c) && !c.is_whitespace())
            && !path.contains(':') =>
        {
            path
        }
        _ => return false,
    };
    // A server that joins the rest to its own folder would take `//etc` for `/etc`.
    !rest.starts_with(['/', '\\']) && !rest.contains(char::is_control) && !has_dot_segment(rest)
}

fn read_folder(node: &Node) -> Result<String, Diagnostic> {
    let text = node.scalar_text()?;
    if text.trim().is_empty() || text.contains('*') {
        return Err(node
            .diagnostic("`under` takes a folder, without wildcards")
            .help("write it like `/docs`. That allows the folder and everything below it"));
    }
    Ok(text.trim().trim_end_matches(['/', '\\']).to_owned())
}

fn read_host(node: &Node) -> Result<(String, Option<u16>), Diagnostic> {
    let text = node.scalar_text()?;
    let (wildcard, name) =
        text.trim().strip_prefix("*.").map_or(("", text.trim()), |it| ("*.", it));
    match url_host(&format!("http://{name}")).filter(|_| !name.contains(['/', '?', '#'])) {
        Some((host, port)) => Ok((format!("{wildcard}{host}"), (strip_port(name) != name).then_some(port))),
        None => Err(node.diagnostic("`host` takes the name of a host, without a scheme or a path").help(
            "write it like `docs.example.com`, or like \"*.example.com\" for the hosts below a domain",
        )),
    }
}

fn read_domain(node: &Node) -> Result<String, Diagnostic> {
    let text = node.text()?.trim().trim_start_matches('@').to_lowercase();
    if is_host_name(text.strip_prefix("*.").unwrap_or(&text)) {
        return Ok(text);
    }
    Err(node
        .diagnostic("`domain` takes the part of a mail address after the `@`")
        .help("write it like `shop.example`. To allow single addresses, use `one_of`"))
}

/// Reads the `args` of a rule or an assertion. At least one of `capabilities` must have each path, and
/// a misspelled one would guard nothing.
pub(crate) fn read_argument_paths(
    node: &Node,
    capabilities: &[&Arc<Capability>],
) -> Result<Vec<FieldPath>, Diagnostic> {
    if node.items().is_empty() {
        return Err(node.diagnostic("this names no argument"));
    }
    let read = |node: &Node| {
        let path =
            parse_argument_path(&node.scalar_text()?).map_err(|cause| node.diagnostic(cause))?;
        // `by` and `sum` need this prefix, so it is an easy slip.
        if path.as_str().starts_with("args.")
            && capabilities.iter().all(|it| it.argument_schema("args").is_none())
        {
            return Err(node.diagnostic("a path here has no `args.` before it").help(
                "remove that, or declare `args` in `params` if an argument really has this name",
            ));
        }
        let checks: Vec<_> = capabilities.iter().map(|it| check_declared(&path, it)).collect();
        match checks.first() {
            Some(Err(error)) if checks.iter().all(Result::is_err) => {
                Err(error.clone().at(node.location()))
            }
            _ => Ok(path),
        }
    };
    node.items().iter().map(read).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::yaml::Source;

    fn assert_allows(constraint: &str, allowed: &[&str], refused: &[&str]) {
        let node = Node::parse(&Source::new("test", &format!("a: {constraint}"))).unwrap();
        let constraint = Constraint::read_all(&node, &[]).unwrap().remove(0);
        for text in allowed.iter().chain(refused) {
            let allows = constraint.allows(&Value::from(*text), Protocol::Mcp);
            assert_eq!(allows, allowed.contains(text), "{constraint}: {text:?}");
        }
        assert!(constraint.examples("x").iter().all(|it| constraint.allows(it, Protocol::Mcp)));
    }

    #[test]
    fn under_compares_whole_segments_and_refuses_dot_segments() {
        assert_allows(
            "{under: /docs/}",
            &[
                "/docs",
                "/docs/",
                "/docs/a/b.txt",
                "/docs/a..b",
                "/docs/.hidden",
                "/docs/报告 1.txt",
            ],
            &[
                "/docs2/a",
                "/doc",
                "docs/a",
                "/DOCS/a",
                "/docs/../x",
                "/docs/%2e%2e/x",
                "/docs/./a",
                "/docs/a/..",
                "/docs/..\\x",
                "/docs/．．/x",
                "/docs/%252e%252e/x",
                "/docs//etc",
                "/docs\\a",
                "/docs/a\0",
                "",
            ],
        );
        assert_allows(
            "{under: .}",
            &["a/b", "./a", "."],
            &["/a", "../a", "~/a", "C:\\a", "./../a"],
        );
        assert_allows("{under: /}", &["/", "/a"], &["a", "", "/../a"]);
        assert_allows("{under: 'C:\\docs'}", &["C:\\docs\\a", "C:\\docs/a"], &["C:\\docs\\..\\a"]);
    }

    #[test]
    fn host_refuses_urls_that_parsers_read_differently() {
        assert_allows(
            "{host: [Docs.example.com, '*.wiki.example', '127.0.0.1:8080', 例え.jp]}",
            &[
                "https://docs.example.com",
                "HTTP://DOCS.example.com:81/a?b=c@d#e",
                "https://a.b.wiki.example/",
                "http://127.0.0.1:8080/a",
                "https://例え.jp/a",
            ],
            &[
                "docs.example.com",
                "ftp://docs.example.com",
                "https://docs.example.com.evil.example",
                "https://docs.example.com@evil.example",
                "https://u@docs.example.com",
                "https://docs.example.com\\@evil.example",
                "https://evil.example#@docs.example.com",
                "https://docs%2eexample.com",
                "https://docs。example.com",
                "https:///docs.example.com",
                "https://docs.exam\tple.com",
                " https://docs.example.com",
                "https://wiki.example",
                "https://evilwiki.example",
                "https://evil.example;.wiki.example",
                "http://127.0.0.1",
                "http://127.1:8080",
                "http://0x7f.0.0.1:8080",
                "http://2130706433:8080",
            ],
        );
    }

    #[test]
    fn domain_takes_exactly_one_address() {
        assert_allows(
            "{domain: shop.example}",
            &["ann@shop.example", "O'Neil+1@SHOP.example"],
            &[
                "ann@shop.example.evil.example",
                "ann@evilshop.example",
                "ann@a.shop.example",
                "e@evil.example,ann@shop.example",
                "e@evil.example@shop.example",
                "@shop.example",
                "e%evil.example@shop.example",
                "\"e@evil.example\"@shop.example",
                "Ann <ann@shop.example>",
                "ann@shop.example\nBcc: e@evil.example",
                "shop.example",
            ],
        );
    }
}
