//! Turns grants, conditions and `.cedar` files into checked Cedar policies.

use std::collections::HashSet;
use std::sync::Arc;

use cedar_policy::{
    ActionConstraint, EntityUid, Expression, PolicyId, PolicySet, PrincipalConstraint,
    ResourceConstraint, Schema, ValidationMode, ValidationWarning, Validator,
};
use serde_json::Value;

use super::{Clause, Condition, Policy, Slice, diagnostics, is_permit, schema};
use crate::config::{Capability, Catalog, Grant, Name, Selection};
use crate::yaml::{Node, Place, Problem, Source};

/// Cedar's parser and checker recurse, and overflow the stack at about 200.
const DEEPEST_EXPRESSION: usize = 64;

/// What a condition can read besides the call.
#[derive(Clone, Copy, PartialEq)]
enum Sees {
    Call,
    Result,
    Approval,
}

pub(crate) struct Compiler<'a> {
    catalog: &'a Catalog,
    policy: Policy,
}

impl<'a> Compiler<'a> {
    pub(crate) fn new(catalog: &'a Catalog) -> Self {
        Self { catalog, policy: Policy::default() }
    }

    pub(crate) fn policy(
        mut self,
        grants: &[Grant<'_>],
        files: &[Arc<Source>],
    ) -> Result<Policy, Problem> {
        for grant in grants {
            self.add_grant(grant)?;
        }
        for file in files {
            self.add_file(file)?;
        }
        for capability in self.catalog.capabilities() {
            if let Some(when) = &capability.reply_when {
                let slice = self.checked(when, vec![capability], Sees::Result)?;
                self.policy.on_replies.insert(capability.name.clone(), slice);
            }
        }
        Ok(self.policy)
    }

    /// Checks a `when` against the arguments of each capability that it will be asked about.
    pub(crate) fn condition(&self, when: &Node, on: &Selection) -> Result<Condition, Problem> {
        self.checked(when, self.catalog.resolve(on), Sees::Call).map(Condition)
    }

    /// As [`Compiler::condition`], with `context.approved` too.
    pub(crate) fn assertion(&self, when: &Node, on: &Selection) -> Result<Condition, Problem> {
        self.checked(when, self.catalog.resolve(on), Sees::Approval).map(Condition)
    }

    fn checked(
        &self,
        when: &Node,
        on: Vec<&Arc<Capability>>,
        sees: Sees,
    ) -> Result<Slice, Problem> {
        let mut slice = Slice::default();
        let text = format!("permit(principal, action, resource){};", when_clause(when)?);
        slice.add(
            &parse(&text, PolicyId::new("when"), when.place())?,
            self.catalog,
            when.place(),
        )?;
        let validator = self.validator(on.into_iter(), sees, when.place())?;
        let result = validator.validate(&slice.policies, ValidationMode::Strict);
        // A result has no declared type, so what is said of it is checked when it comes.
        let is_excused =
            |message: &str| sees == Sees::Result && message.contains("attribute `result");
        match result.validation_errors().find(|error| !is_excused(&error.to_string())) {
            Some(error) => Err(diagnostics::at(error, when.place())),
            None => Ok(slice),
        }
    }

    fn add_grant(&mut self, grant: &Grant<'_>) -> Result<(), Problem> {
        let mut when = String::new();
        if let Some(node) = grant.when {
            self.condition(node, &grant.allow)?;
            when = when_clause(node)?;
        }
        let clause =
            Arc::new(Clause { place: grant.place.to_string(), onward: grant.onward.clone() });
        for capability in self.catalog.resolve(&grant.allow) {
            for caller in &grant.from {
                let (principal, action) = schema::agent(caller)
                    .zip(schema::action(&capability.name))
                    .ok_or_else(|| grant.place.problem("this grant has no form in Cedar"))?;
                let text = format!(
                    "permit(principal == {principal}, action == {action}, resource){when};"
                );
                let policy = parse(&text, self.register(&clause), grant.place)?;
                self.file_under(capability, Some(caller.clone()), &policy, grant.place)?;
            }
        }
        Ok(())
    }

    fn add_file(&mut self, file: &Arc<Source>) -> Result<(), Problem> {
        let policies = PolicySet::from_str_with_depth_limit(file.text(), DEEPEST_EXPRESSION)
            .map_err(|errors| diagnostics::in_file(&errors, file))?;
        let place_of = |text: String| file.place(file.text().find(&text).unwrap_or(0), 1);
        if let Some(template) = policies.templates().next() {
            return Err(place_of(template.to_string())
                .problem("nothing can fill the slots of a Cedar template here")
                .help("replace `?principal` and `?resource` with `Agent::\"name\"`"));
        }
        let validator =
            self.validator(self.catalog.capabilities().iter(), Sees::Call, &file.place(0, 0))?;
        let result = validator.validate(&policies, ValidationMode::Strict);
        // A misspelled name also makes its policy inapplicable, which says less.
        let errors = result.validation_errors();
        if let Some(error) = errors.min_by_key(|e| e.to_string().contains("applicable action")) {
            return Err(diagnostics::in_file(error, file));
        }
        for warning in result.validation_warnings() {
            let never_applies = matches!(
                warning,
                ValidationWarning::ImpossiblePolicy(_)
                    | ValidationWarning::InvalidActionApplication(_)
            );
            // Cedar takes the user to be always there, so it cannot judge a test for one.
            let is_judged = |policy: &cedar_policy::Policy| {
                let text = policy.to_string();
                !is_permit(policy) && !text.contains("subject") && !text.contains("claims")
            };
            if never_applies && policies.policy(warning.policy_id()).is_some_and(is_judged) {
                return Err(diagnostics::in_file(warning, file)
                    .help("this `forbid` would never stop a call: correct or remove it"));
            }
        }
        for policy in policies.policies() {
            self.add_policy(policy, &place_of(policy.to_string()))?;
        }
        Ok(())
    }

    fn add_policy(&mut self, policy: &cedar_policy::Policy, place: &Place) -> Result<(), Problem> {
        let clause = Clause { place: place.to_string(), onward: self.onward(policy, place)? };
        let policy = policy.new_id(self.register(&Arc::new(clause)));
        let caller = match policy.principal_constraint() {
            PrincipalConstraint::Eq(agent)
            | PrincipalConstraint::In(agent)
            | PrincipalConstraint::IsIn(_, agent) => Some(Name::from(agent.id().unescaped())),
            PrincipalConstraint::Any | PrincipalConstraint::Is(_) => None,
        };
        let covered: Vec<_> =
            self.catalog.capabilities().iter().filter(|c| in_scope(&policy, c)).collect();
        let caller_exists = caller.as_ref().is_none_or(|c| self.catalog.callers().any(|a| a == c));
        if covered.is_empty() || !caller_exists {
            return Err(place.problem("no call can fit the scope of this policy").help(
                "the principal is an agent with `auth`, and the resource is the action's own agent",
            ));
        }
        for capability in covered {
            self.file_under(capability, caller.clone(), &policy, place)?;
        }
        Ok(())
    }

    fn onward(&self, policy: &cedar_policy::Policy, place: &Place) -> Result<Selection, Problem> {
        let is_slip =
            |key: &str| key != "onward" && strsim::damerau_levenshtein(key, "onward") <= 2;
        if let Some((key, _)) = policy.annotations().find(|(key, _)| is_slip(key)) {
            let problem = place.problem(format!("unknown annotation `@{key}`"));
            return Err(problem.help("did you mean `@onward`?"));
        }
        match policy.annotation("onward").map(str::trim).filter(|text| !text.is_empty()) {
            None => Ok(Selection::default()),
            Some(selectors) if is_permit(policy) => self.catalog.select(&[(selectors, place)]),
            Some(_) => Err(place.problem("`@onward` belongs on a `permit`")),
        }
    }

    fn register(&mut self, clause: &Arc<Clause>) -> PolicyId {
        let id = PolicyId::new(self.policy.clauses.len().to_string());
        self.policy.clauses.insert(id.clone(), Arc::clone(clause));
        id
    }

    fn file_under(
        &mut self,
        capability: &Capability,
        caller: Option<Name>,
        policy: &cedar_policy::Policy,
        place: &Place,
    ) -> Result<(), Problem> {
        let slices = self.policy.by_capability.entry(capability.name.clone()).or_default();
        match caller {
            Some(caller) => {
                let for_anyone = &slices.for_anyone;
                let slice = slices.by_caller.entry(caller).or_insert_with(|| for_anyone.clone());
                slice.add(policy, self.catalog, place)
            }
            None => (slices.by_caller.values_mut().chain([&mut slices.for_anyone]))
                .try_for_each(|slice| slice.add(policy, self.catalog, place)),
        }
    }

    fn validator<'c>(
        &self,
        capabilities: impl Iterator<Item = &'c Arc<Capability>>,
        sees: Sees,
        place: &Place,
    ) -> Result<Validator, Problem> {
        let description =
            schema::describe(self.catalog, capabilities.map(|c| &**c), sees == Sees::Approval);
        let schema = Schema::from_json_value(description);
        Ok(Validator::new(schema.map_err(|error| diagnostics::at(&error, place))?))
    }
}

impl Slice {
    fn add(
        &mut self,
        policy: &cedar_policy::Policy,
        catalog: &Catalog,
        place: &Place,
    ) -> Result<(), Problem> {
        self.has_permit |= is_permit(policy);
        if policy.has_non_scope_constraint() {
            let tree = policy.to_json().map_err(|error| diagnostics::at(&error, place))?;
            collect_words(&tree, &mut self.mentioned);
            tree.get("conditions")
                .into_iter()
                .for_each(|tree| collect_constants(tree, &mut self.constants));
            self.claims = schema::claims(catalog)
                .filter(|(name, ..)| self.mentioned.contains(name))
                .collect();
        }
        self.policies.add(policy.clone()).map_err(|error| diagnostics::at(&error, place))
    }
}

/// Gathers every key and string of a policy's JSON form, which includes each attribute it reads.
fn collect_words(tree: &Value, words: &mut HashSet<String>) {
    match tree {
        Value::String(word) => drop(words.insert(word.clone())),
        Value::Array(items) => items.iter().for_each(|item| collect_words(item, words)),
        Value::Object(members) => {
            words.extend(members.keys().cloned());
            members.values().for_each(|member| collect_words(member, words));
        }
        _ => {}
    }
}

/// Gathers the literals of a condition. A pattern gives a text that fits it.
fn collect_constants(tree: &Value, constants: &mut Vec<Value>) {
    let pieces = tree.get("pattern").and_then(Value::as_array);
    let fitting = pieces.map(|pieces| {
        pieces
            .iter()
            .map(|piece| piece.get("Literal").and_then(Value::as_str).unwrap_or("1"))
            .collect::<String>()
            .into()
    });
    let literal = tree.get("Value").filter(|value| !value.is_object()).cloned();
    constants.extend(literal.or(fitting).filter(|constant| !constants.contains(constant)));
    match tree {
        Value::Array(items) => items.iter().for_each(|item| collect_constants(item, constants)),
        Value::Object(members) => {
            members.values().for_each(|member| collect_constants(member, constants))
        }
        _ => {}
    }
}

fn in_scope(policy: &cedar_policy::Policy, capability: &Capability) -> bool {
    let is_action = |action: &EntityUid| action.id().unescaped() == &*capability.name;
    let action_fits = match policy.action_constraint() {
        ActionConstraint::Any => true,
        ActionConstraint::Eq(action) => is_action(&action),
        ActionConstraint::In(actions) => actions.iter().any(is_action),
    };
    action_fits
        && match policy.resource_constraint() {
            ResourceConstraint::Eq(agent)
            | ResourceConstraint::In(agent)
            | ResourceConstraint::IsIn(_, agent) => agent.id().unescaped() == &*capability.agent,
            ResourceConstraint::Any | ResourceConstraint::Is(_) => true,
        }
}

/// Parses the condition alone first, so that it cannot close its braces and say something else.
fn when_clause(node: &Node) -> Result<String, Problem> {
    let text = node.text()?;
    Expression::parse_with_depth_limit(text, DEEPEST_EXPRESSION)
        .map_err(|errors| diagnostics::at(&errors, node.place()))?;
    Ok(format!(" when {{\n{text}\n}}"))
}

fn parse(text: &str, id: PolicyId, place: &Place) -> Result<cedar_policy::Policy, Problem> {
    cedar_policy::Policy::parse(Some(id), text).map_err(|errors| diagnostics::at(&errors, place))
}
