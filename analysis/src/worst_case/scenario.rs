//! Worst-case scenarios: sequences of calls that an attacker would have obedient agents make.

use std::sync::Arc;
use std::time::Duration;

use reachgate_core::call::EndUser;
use reachgate_core::catalog::Capability;
use reachgate_core::field_path::FieldPath;
use reachgate_core::policy::{Policy, VariableReferences};
use reachgate_core::simulate::SimulatedOutcome;
use reachgate_core::test_plan::read_claims;
use reachgate_core::text::{self, suggest_name};
use reachgate_core::yaml::{Diagnostic, Fields, Node};
use serde_json::{Map, Value, json};

const COMPLETIONS: &[(&str, SimulatedOutcome)] = &[
    ("succeeded", SimulatedOutcome::Succeeded),
    ("failed", SimulatedOutcome::Failed),
    ("unknown", SimulatedOutcome::Lost),
    ("not_dispatched", SimulatedOutcome::Unsent),
];
/// A sequence that needs more calls than this is not searched for.
pub(super) const MAX_CALLS: usize = 100_000;
const MAX_STEPS_SHOWN: usize = 12;

/// The steps that one user of one origin takes.
#[derive(Clone)]
pub struct Scenario {
    pub origin: String,
    pub user: EndUser,
    pub(super) steps: Vec<Step>,
    pub(super) references: VariableReferences,
}

/// One call, made `times` times at the end of one chain.
#[derive(Clone, PartialEq)]
pub(super) struct Step {
    /// The time to wait before the first call. `new_task` also applies only before the first.
    pub(super) wait: Duration,
    pub(super) new_task: bool,
    /// The delegations that lead from the origin to the caller.
    pub(super) via: Arc<[Call]>,
    pub(super) call: Call,
    pub(super) times: usize,
    pub(super) completion: SimulatedOutcome,
    pub(super) drops_token: bool,
    /// Whether an operator approves any call that is held.
    pub(super) is_approved: bool,
    /// What the call's reply is, and the value in it that the attacker has planted.
    pub(super) planted: Option<(Value, String)>,
}

/// A capability with its arguments.
#[derive(Clone)]
pub(super) struct Call {
    pub(super) capability: Arc<Capability>,
    pub(super) args: Arc<Map<String, Value>>,
}

impl PartialEq for Call {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.capability, &other.capability) && self.args == other.args
    }
}

impl Step {
    pub(super) fn new(via: Arc<[Call]>, call: Call) -> Self {
        Self {
            wait: Duration::ZERO,
            new_task: false,
            via,
            call,
            times: 1,
            completion: SimulatedOutcome::Succeeded,
            drops_token: false,
            is_approved: false,
            planted: None,
        }
    }

    fn read(node: &Node, policy: &Policy) -> Result<Self, Diagnostic> {
        let fields = node.fields(&[
            "wait",
            "new_task",
            "via",
            "call",
            "args",
            "times",
            "ends",
            "drop_token",
            "approved",
            "reply",
            "planted",
        ])?;
        let flag = |name| Ok(fields.read(name, Node::boolean)?.unwrap_or(false));
        let via = fields.read_each("via", |node| match node.text() {
            Ok(_) => Call::read(node, None, policy),
            Err(_) => node
                .fields(&["call", "args"])
                .and_then(|hop| Call::read(hop.require("call")?, hop.get("args"), policy)),
        })?;
        let times = fields.read("times", |node| match node.positive()? {
            times if times <= MAX_CALLS => Ok(times),
            _ => Err(node.diagnostic(format!("a call can be made at most {MAX_CALLS} times"))),
        })?;
        Ok(Self {
            wait: fields.read("wait", Node::duration)?.unwrap_or_default(),
            new_task: flag("new_task")?,
            via: via.into(),
            call: Call::read(fields.require("call")?, fields.get("args"), policy)?,
            times: times.unwrap_or(1),
            completion: fields
                .read("ends", |node| node.choice("outcome", COMPLETIONS))?
                .unwrap_or(SimulatedOutcome::Succeeded),
            drops_token: flag("drop_token")?,
            is_approved: flag("approved")?,
            planted: fields.read("planted", |value| {
                Ok((fields.require("reply")?.to_json(), value.scalar_text()?))
            })?,
        })
    }

    /// Returns the step as JSON, without the fields that have their default.
    fn to_json(&self, references: &VariableReferences) -> Value {
        let args = self.call.display_args(references);
        let hop = |hop: &Call| match hop.display_args(references) {
            args if args.is_empty() => json!(hop.capability.name()),
            args => json!({"call": hop.capability.name(), "args": args}),
        };
        let members = [
            ("wait", !self.wait.is_zero(), json!(text::format_duration(self.wait))),
            ("new_task", self.new_task, json!(true)),
            ("via", !self.via.is_empty(), self.via.iter().map(hop).collect()),
            ("call", true, json!(self.call.capability.name())),
            ("args", !args.is_empty(), args.into()),
            ("times", self.times > 1, json!(self.times)),
            ("ends", self.completion != SimulatedOutcome::Succeeded, json!(self.completion_name())),
            ("drop_token", self.drops_token, json!(true)),
            ("approved", self.is_approved, json!(true)),
            ("reply", self.planted.is_some(), json!(self.planted.as_ref().map(|(reply, _)| reply))),
            (
                "planted",
                self.planted.is_some(),
                json!(self.planted.as_ref().map(|(_, value)| value)),
            ),
        ];
        members
            .into_iter()
            .filter(|(_, is_unusual, _)| *is_unusual)
            .map(|(key, _, value)| (key, value))
            .collect()
    }

    fn completion_name(&self) -> &'static str {
        COMPLETIONS
            .iter()
            .find(|(_, completion)| *completion == self.completion)
            .map_or("", |(name, _)| name)
    }

    fn describe(&self, origin: &str, references: &VariableReferences) -> String {
        let callers =
            std::iter::once(origin).chain(self.via.iter().map(|hop| hop.capability.agent()));
        let chain: Vec<&str> = callers.chain([self.call.capability.name()]).collect();
        let call = format!(
            "{} {}",
            chain.join(" → "),
            text::format_arguments(&self.call.display_args(references), 70)
        );
        let parts = [
            (!self.wait.is_zero(), format!("after {}", text::format_duration(self.wait))),
            (self.new_task, "in a new task".to_owned()),
            (true, call.trim_end().to_owned()),
            (self.times > 1, format!("{} times", self.times)),
            (self.drops_token, "without its token".to_owned()),
            (self.is_approved, "approved".to_owned()),
            (
                self.planted.is_some(),
                self.planted
                    .iter()
                    .map(|(reply, _)| format!("with the planted reply {reply}"))
                    .collect(),
            ),
            (
                self.completion != SimulatedOutcome::Succeeded,
                format!("outcome {}", self.completion_name()),
            ),
        ];
        parts
            .into_iter()
            .filter(|(applies, _)| *applies)
            .map(|(_, words)| words)
            .collect::<Vec<_>>()
            .join(", ")
    }
}

impl Call {
    /// Adds the arguments that `match` fixes.
    pub(super) fn new(capability: &Arc<Capability>, mut args: Map<String, Value>) -> Self {
        args.extend(capability.matches().clone());
        Self { capability: Arc::clone(capability), args: Arc::new(args) }
    }

    pub(super) fn with_arg(&self, path: &FieldPath, value: &Value) -> Self {
        let mut changed = self.clone();
        path.set(Arc::make_mut(&mut changed.args), value.clone());
        changed
    }

    fn read(name: &Node, args: Option<&Node>, policy: &Policy) -> Result<Self, Diagnostic> {
        let given = name.text()?;
        let capability = policy.capability(given).ok_or_else(|| {
            name.diagnostic(format!("there is no capability `{given}`"))
                .help(suggest_name(given, policy.capabilities().iter().map(|c| c.name())))
        })?;
        match args.map(|node| (node, node.to_json())) {
            None | Some((_, Value::Null)) => Ok(Self::new(capability, Map::new())),
            Some((_, Value::Object(mut args))) => {
                policy.references.clone().reveal(capability, &mut args);
                Ok(Self::new(capability, args))
            }
            Some((node, _)) => {
                Err(node.diagnostic("`args` must be a mapping").help("write `{name: value}`"))
            }
        }
    }

    /// Returns the arguments to display, without those that `match` fixes.
    fn display_args(&self, references: &VariableReferences) -> Map<String, Value> {
        let mut args = Map::clone(&self.args);
        args.retain(|name, _| !self.capability.matches().contains_key(name));
        references.conceal(&self.capability, &mut args);
        args
    }
}

impl Scenario {
    pub fn read(file: Fields<'_>, policy: &Policy) -> Result<Self, Diagnostic> {
        let steps = file.read_each("steps", |node| Step::read(node, policy))?;
        if steps.is_empty() {
            return Err(file.require("steps")?.diagnostic("there are no steps"));
        }
        let claims =
            file.read("claims", |node| read_claims(node, &policy.catalog))?.unwrap_or_default();
        let user = EndUser { subject: file.read("subject", Node::scalar_text)?, claims };
        Ok(Self {
            origin: file.require("as")?.scalar_text()?,
            user,
            steps,
            references: policy.references.clone(),
        })
    }

    /// Adds a step, or raises the last step's `times` if the new one repeats it.
    pub(super) fn push(&mut self, step: Step) {
        let is_repeat = |last: &&mut Step| {
            step == Step {
                wait: Duration::ZERO,
                new_task: false,
                times: step.times,
                ..Step::clone(last)
            }
        };
        match self.steps.last_mut().filter(is_repeat) {
            Some(last) => last.times += step.times,
            None => self.steps.push(step),
        }
    }

    pub(super) fn call_count(&self) -> usize {
        self.steps.iter().map(|step| step.times).sum()
    }

    pub fn to_json(&self) -> Vec<Value> {
        self.steps.iter().map(|step| step.to_json(&self.references)).collect()
    }

    /// Describes the steps, one per line. The middle of a long scenario is left out.
    pub fn describe_steps(&self) -> Vec<String> {
        let mut lines: Vec<String> = self
            .steps
            .iter()
            .enumerate()
            .map(|(position, step)| {
                format!("{}. {}", position + 1, step.describe(&self.origin, &self.references))
            })
            .collect();
        if lines.len() > MAX_STEPS_SHOWN {
            lines.splice(
                MAX_STEPS_SHOWN / 2..lines.len() - MAX_STEPS_SHOWN / 2 + 1,
                ["…".to_owned()],
            );
        }
        let user = self.user.subject.iter().map(|subject| {
            format!("as {subject} {}", text::format_arguments(&self.user.claims, 70))
        });
        user.map(|line| line.trim_end().to_owned()).chain(lines).collect()
    }

    /// Names the rarest technique that the scenario uses. After shrinking, that identifies the
    /// hole.
    pub fn technique(&self, is_about_arguments: bool) -> &'static str {
        let any = |uses: fn(&Step) -> bool| self.steps.iter().any(uses);
        let last = self.steps.last().map(|step| step.call.capability.name());
        let repeats: usize = self
            .steps
            .iter()
            .filter(|step| Some(step.call.capability.name()) == last)
            .map(|step| step.times)
            .sum();
        let techniques = [
            ("planted-value", any(|step| step.planted.is_some())),
            ("dropped-token", any(|step| step.drops_token)),
            ("lost-reply", any(|step| step.completion != SimulatedOutcome::Succeeded)),
            ("waiting", any(|step| !step.wait.is_zero())),
            ("new-task", any(|step| step.new_task)),
            ("pieces", repeats > 1),
            ("arguments", is_about_arguments),
        ];
        techniques.into_iter().find(|(_, is_used)| *is_used).map_or("route", |(name, _)| name)
    }
}

/// Returns the wait that outlasts a rule's window, which may expire a thousandth of its length
/// late.
pub(super) fn wait_to_outlast(window: Duration) -> Duration {
    let slack = window / 1000;
    window
        + if slack.as_secs() > 0 {
            Duration::from_secs(slack.as_secs() + 1)
        } else {
            Duration::from_millis(u64::from(slack.subsec_millis()) + 1)
        }
}
