//! The `tests` section: calls, and the decisions that they should get.

use std::sync::Arc;

use serde_json::Value;

use super::{Capability, Catalog, Name, read_claims};
use crate::audit::Decision;
use crate::json::Object;
use crate::lab::EndUser;
use crate::refusal::Code;
use crate::rules::Rule;
use crate::text::suggestion;
use crate::yaml::{Fields, Node, Problem};

const QUESTION_KEYS: &[&str] = &["chain", "call", "args", "subject", "claims"];
const MOST_TIMES: usize = 10_000;

/// One entry of `tests`.
#[derive(Clone)]
pub(crate) struct Case {
    pub(crate) name: Option<String>,
    /// The file and line that define the test.
    pub(crate) place: String,
    /// The calls to make first, each with the number of times to make it.
    pub(crate) after: Vec<(Question, usize)>,
    pub(crate) question: Question,
    pub(crate) expected: Expected,
}

/// What a test expects. A field that is `None` is not checked.
#[derive(Clone)]
pub(crate) struct Expected {
    pub(crate) decision: Option<Decision>,
    pub(crate) code: Option<Code>,
    pub(crate) rule: Option<Name>,
}

/// A call to evaluate, with the chain that leads to it.
#[derive(Clone)]
pub(crate) struct Question {
    pub(crate) origin: Name,
    pub(crate) user: EndUser,
    /// For each hop, the capabilities that it could be. The last hop has one.
    pub(crate) hops: Vec<Vec<Arc<Capability>>>,
    /// The last hop's arguments. If `None`, a search looks for arguments with which the call
    /// passes.
    pub(crate) args: Option<Object>,
}

impl Case {
    pub(super) fn read(
        node: &Node,
        catalog: &Catalog,
        rules: &[Arc<Rule>],
    ) -> Result<Self, Problem> {
        let fields =
            node.fields(&[&["name", "expect", "rule", "after"], QUESTION_KEYS].concat())?;
        let question = Question::read(fields, None, catalog)?;
        let after = fields.each("after", |node| {
            let fields = node.fields(&[&["times"], QUESTION_KEYS].concat())?;
            let times = fields.read("times", |node| match node.positive()? {
                times if times <= MOST_TIMES => Ok(times),
                _ => Err(node.problem(format!("a call can be made at most {MOST_TIMES} times"))),
            })?;
            Ok((Question::read(fields, Some(&question), catalog)?, times.unwrap_or(1)))
        })?;
        let names: Vec<_> = rules.iter().map(|rule| (&*rule.name, &rule.name)).collect();
        let rule = fields.read("rule", |node| node.choice("rule", &names))?.cloned();
        let expect = fields.need("expect")?;
        let code = serde_json::from_value(expect.text()?.trim().to_uppercase().into()).ok();
        let decisions =
            [("allow", Decision::Allow), ("deny", Decision::Deny), ("hold", Decision::Hold)];
        let help = "write `allow`, `deny`, `hold`, or a code such as `RATE_LIMITED`";
        let decision = code
            .is_none()
            .then(|| expect.choice("decision", &decisions).map_err(|problem| problem.help(help)));
        Ok(Self {
            name: fields.read("name", Node::word)?,
            place: node.place().to_string(),
            after,
            question,
            expected: Expected { decision: decision.transpose()?, code, rule },
        })
    }
}

impl Question {
    /// Reads a call. Without a `chain` of its own, it takes the chain and end user of `defaults`.
    fn read(fields: Fields<'_>, like: Option<&Self>, catalog: &Catalog) -> Result<Self, Problem> {
        let call = fields.need("call")?;
        let capability =
            Self::capability(call.text()?, catalog).map_err(|problem| problem.at(call.place()))?;
        let mut question = match like.filter(|_| fields.get("chain").is_none()) {
            Some(like) => {
                let way = like.hops.split_last().map_or(&[][..], |(_, way)| way);
                Self { hops: [way, &[vec![capability]]].concat(), ..like.clone() }
            }
            None => {
                let chain = fields.need("chain")?;
                Self::new(&fields.texts("chain")?.join(","), capability, catalog)
                    .map_err(|problem| problem.at(chain.place()))?
            }
        };
        question.args =
            fields.read("args", |node| match node.entries().map(|_| node.to_json())? {
                Value::Object(args) => Ok(args),
                _ => Ok(Object::new()),
            })?;
        if let Some(subject) = fields.read("subject", Node::word)? {
            question.user.subject = Some(subject);
        }
        if let Some(claims) = fields.read("claims", |node| read_claims(node, catalog))? {
            question.user.claims = claims;
        }
        Ok(question)
    }

    pub(crate) fn capability(name: &str, catalog: &Catalog) -> Result<Arc<Capability>, Problem> {
        catalog.capability(name.trim()).cloned().ok_or_else(|| {
            Problem::new(format!("there is no capability `{name}`"))
                .help(suggestion(name, catalog.capabilities().iter().map(|c| c.name())))
        })
    }

    /// `chain` lists the callers, origin first, separated by commas. A caller after the origin may
    /// be written as the capability through which it was called.
    pub(crate) fn new(
        chain: &str,
        call: Arc<Capability>,
        catalog: &Catalog,
    ) -> Result<Self, Problem> {
        let caller = |name: &str| {
            catalog.callers().find(|caller| &***caller == name).ok_or_else(|| {
                Problem::new(format!("`{name}` is not an agent with `auth`"))
                    .help(suggestion(name, catalog.callers()))
            })
        };
        let hop = |link: &str| {
            let agent = caller(link.split_once('/').map_or(link, |(agent, _)| agent))?;
            let all: Vec<_> =
                catalog.capabilities().iter().filter(|c| c.agent == *agent).cloned().collect();
            if link.contains('/') {
                Ok(vec![Self::capability(link, catalog)?])
            } else if all.is_empty() {
                Err(Problem::new(format!(
                    "`{agent}` has no capability, so it cannot be called and can only be first in a chain"
                )))
            } else {
                Ok(all)
            }
        };
        let mut links = chain.split([',', '，']).map(str::trim).filter(|link| !link.is_empty());
        let origin = caller(links.next().unwrap_or(""))?.clone();
        let hops = links.map(hop).chain([Ok(vec![call])]).collect::<Result<_, Problem>>()?;
        Ok(Self { origin, user: EndUser::default(), hops, args: None })
    }
}
