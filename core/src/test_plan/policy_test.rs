//! The `tests` section: calls, and the decisions that they should get.

use std::sync::Arc;

use serde_json::Value;

use super::read_claims;
use crate::call::EndUser;
use crate::catalog::{Capability, Catalog, Shape};
use crate::id::Name;
use crate::json::{Object, to_text};
use crate::record::Decision;
use crate::refusal::Code;
use crate::rules::Rule;
use crate::text::suggest_name;
use crate::yaml::{Diagnostic, Fields, Node};

const QUERY_KEYS: &[&str] = &["chain", "call", "args", "subject", "claims", "request"];
const MAX_TIMES: usize = 10_000;

/// One entry of `tests`.
#[derive(Clone)]
pub struct PolicyTest {
    pub name: Option<String>,
    /// The file and line that define the test.
    pub location: String,
    /// The calls to make first.
    pub after: Vec<EarlierCall>,
    pub query: CallQuery,
    pub expected: Expected,
}

/// One entry of a test's `after`.
#[derive(Clone)]
pub struct EarlierCall {
    pub query: CallQuery,
    pub times: usize,
    pub reply: Option<Value>,
}

/// What a test expects. A field that is `None` is not checked.
#[derive(Clone)]
pub struct Expected {
    pub decision: Option<Decision>,
    pub code: Option<Code>,
    pub rule: Option<Name>,
}

/// A call to evaluate, with the chain that leads to it.
#[derive(Clone)]
pub struct CallQuery {
    pub origin: Name,
    pub user: EndUser,
    /// For each hop, the capabilities that it could be. The last hop has one.
    pub hops: Vec<Vec<Arc<Capability>>>,
    /// The last hop's arguments. If `None`, a search looks for arguments with which the call
    /// passes.
    pub args: Option<Object>,
    /// The arguments of the origin's own call, which hold the end user's words.
    pub request: Option<Object>,
}

impl PolicyTest {
    pub(super) fn read(
        node: &Node,
        catalog: &Catalog,
        rules: &[Arc<Rule>],
    ) -> Result<Self, Diagnostic> {
        let fields = node.fields(&[&["name", "expect", "rule", "after"], QUERY_KEYS].concat())?;
        let query = CallQuery::read(fields, None, catalog)?;
        let after = fields.read_each("after", |node| {
            let fields = node.fields(&[&["times", "reply"], QUERY_KEYS].concat())?;
            let times = fields.read("times", |node| match node.positive()? {
                times if times <= MAX_TIMES => Ok(times),
                _ => Err(node.diagnostic(format!("a call can be made at most {MAX_TIMES} times"))),
            })?;
            Ok(EarlierCall {
                query: CallQuery::read(fields, Some(&query), catalog)?,
                times: times.unwrap_or(1),
                reply: fields.get("reply").map(Node::to_json),
            })
        })?;
        let names: Vec<_> = rules.iter().map(|rule| (&*rule.name, &rule.name)).collect();
        let rule = fields.read("rule", |node| node.choice("rule", &names))?.cloned();
        let expect = fields.require("expect")?;
        let code = serde_json::from_value(expect.text()?.trim().to_uppercase().into()).ok();
        let decisions =
            [("allow", Decision::Allow), ("deny", Decision::Deny), ("hold", Decision::Hold)];
        let help = "write `allow`, `deny`, `hold`, or a code such as `RATE_LIMITED`";
        let decision = code.is_none().then(|| {
            expect.choice("decision", &decisions).map_err(|diagnostic| diagnostic.help(help))
        });
        Ok(Self {
            name: fields.read("name", Node::scalar_text)?,
            location: node.location().to_string(),
            after,
            query,
            expected: Expected { decision: decision.transpose()?, code, rule },
        })
    }
}

impl CallQuery {
    /// Reads a call. Without a `chain` of its own, it takes the chain and end user of `defaults`.
    fn read(
        fields: Fields<'_>,
        defaults: Option<&Self>,
        catalog: &Catalog,
    ) -> Result<Self, Diagnostic> {
        let call = fields.require("call")?;
        let capability = Self::find_capability(call.text()?, catalog)
            .map_err(|diagnostic| diagnostic.at(call.location()))?;
        let mut query = match defaults.filter(|_| fields.get("chain").is_none()) {
            Some(defaults) => {
                let earlier_hops =
                    defaults.hops.split_last().map_or(&[][..], |(_, earlier_hops)| earlier_hops);
                Self { hops: [earlier_hops, &[vec![capability]]].concat(), ..defaults.clone() }
            }
            None => {
                let chain = fields.require("chain")?;
                Self::new(&fields.texts("chain")?.join(","), capability, catalog)
                    .map_err(|diagnostic| diagnostic.at(chain.location()))?
            }
        };
        query.args =
            fields.read("args", |node| match node.entries().map(|_| node.to_json())? {
                Value::Object(args) => Ok(args),
                _ => Ok(Object::new()),
            })?;
        if let Some(request) = fields.get("request") {
            query
                .set_request(request.to_json())
                .map_err(|diagnostic| diagnostic.at(request.location()))?;
        }
        if let Some(subject) = fields.read("subject", Node::scalar_text)? {
            query.user.subject = Some(subject);
        }
        if let Some(claims) = fields.read("claims", |node| read_claims(node, catalog))? {
            query.user.claims = claims;
        }
        Ok(query)
    }

    /// Sets what the origin says: the arguments of its call, or a text for its only text argument.
    pub fn set_request(&mut self, request: Value) -> Result<(), Diagnostic> {
        let [first, _, ..] = self.hops.as_slice() else {
            return Err(Diagnostic::new(
                "the origin makes this call itself, so its `args` are the request",
            ));
        };
        let texts = first.iter().flat_map(|it| &it.params).flat_map(|params| params.shapes());
        let mut names =
            texts.filter(|(_, shape, is_required)| **shape == Shape::Text && *is_required);
        let name = names.next().map_or("text", |(name, ..)| name).to_owned();
        drop(names);
        self.request = Some(match request {
            Value::Object(args) => args,
            text => Object::from_iter([(name, to_text(&text).into())]),
        });
        Ok(())
    }

    pub fn find_capability(name: &str, catalog: &Catalog) -> Result<Arc<Capability>, Diagnostic> {
        catalog.capability(name.trim()).cloned().ok_or_else(|| {
            Diagnostic::new(format!("there is no capability `{name}`"))
                .help(suggest_name(name, catalog.capabilities().iter().map(|c| c.name())))
        })
    }

    /// `chain` lists the callers, origin first, separated by commas. A caller after the origin may
    /// be written as the capability through which it was called.
    pub fn new(chain: &str, call: Arc<Capability>, catalog: &Catalog) -> Result<Self, Diagnostic> {
        let caller = |name: &str| {
            catalog.callers().find(|caller| &***caller == name).ok_or_else(|| {
                Diagnostic::new(format!("`{name}` is not an agent with `auth`"))
                    .help(suggest_name(name, catalog.callers()))
            })
        };
        let hop = |link: &str| {
            let agent = caller(link.split_once('/').map_or(link, |(agent, _)| agent))?;
            let all: Vec<_> =
                catalog.capabilities().iter().filter(|c| c.agent == *agent).cloned().collect();
            if link.contains('/') {
                Ok(vec![Self::find_capability(link, catalog)?])
            } else if all.is_empty() {
                Err(Diagnostic::new(format!(
                    "`{agent}` has no capability, so it cannot be called and can only be first in a chain"
                )))
            } else {
                Ok(all)
            }
        };
        let mut links = chain.split([',', '，']).map(str::trim).filter(|link| !link.is_empty());
        let origin = caller(links.next().unwrap_or(""))?.clone();
        let hops = links.map(hop).chain([Ok(vec![call])]).collect::<Result<_, Diagnostic>>()?;
        Ok(Self { origin, user: EndUser::default(), hops, args: None, request: None })
    }
}
