//! Turns grants, conditions and `.cedar` files into checked Cedar policies.

use std::sync::Arc;

use cedar_policy::{
    ActionConstraint, EntityUid, Expression, PolicyId, PolicySet, PrincipalConstraint,
    ResourceConstraint, Schema, ValidationMode, ValidationWarning, Validator,
};

use super::clause::ParsedConditions;
use super::{Authorizer, Clause, ClauseSource, Condition, Grant, Slice, diagnostics, schema};
use crate::catalog::{Capability, Catalog, Selection};
use crate::id::Name;
use crate::yaml::{Diagnostic, Node, Source, SourceLocation};

/// Cedar's parser and checker recurse, and overflow the stack at about 200.
const MAX_EXPRESSION_DEPTH: usize = 64;

/// What a condition can read besides the call.
#[derive(Clone, Copy, PartialEq)]
enum ConditionScope {
    Call,
    Result,
    Approval,
}

/// Compiles and type-checks policies against the declared agents and capabilities.
pub struct Compiler<'a> {
    catalog: &'a Catalog,
}

impl<'a> Compiler<'a> {
    pub fn new(catalog: &'a Catalog) -> Self {
        Self { catalog }
    }

    pub fn authorizer(
        &self,
        grants: &[Grant<'_>],
        files: &[Arc<Source>],
    ) -> Result<Authorizer, Diagnostic> {
        let mut clauses =
            grants.iter().map(|grant| self.grant(grant)).collect::<Result<Vec<_>, _>>()?;
        for file in files {
            clauses.extend(self.compile_file(file)?);
        }
        let mut policy = Authorizer::default();
        for capability in self.catalog.capabilities() {
            if let Some(when) = &capability.reply_when {
                let slice = self.compile_slice(when, vec![capability], ConditionScope::Result)?;
                policy.reply_conditions.insert(capability.name.clone(), Arc::new(slice));
            }
        }
        policy.with_clauses(clauses, self.catalog)
    }

    /// Compiles a `when`, and checks it against the arguments of each capability in `on`.
    pub fn condition(&self, when: &Node, on: &Selection) -> Result<Condition, Diagnostic> {
        self.compile_slice(when, self.catalog.resolve(on), ConditionScope::Call).map(Condition)
    }

    /// Like [`Compiler::condition`], but the condition may also read `context.approved`.
    pub fn assertion(&self, when: &Node, on: &Selection) -> Result<Condition, Diagnostic> {
        self.compile_slice(when, self.catalog.resolve(on), ConditionScope::Approval).map(Condition)
    }

    fn compile_slice(
        &self,
        when: &Node,
        on: Vec<&Arc<Capability>>,
        scope: ConditionScope,
    ) -> Result<Slice, Diagnostic> {
        let clause = Clause {
            place: when.location().to_string(),
            is_permit: true,
            callers: None,
            capabilities: Selection::default(),
            onward: Selection::default(),
            conditions: self.type_check(when, on, scope)?,
            constraints: Vec::new(),
            source: ClauseSource::Grant(None),
        };
        Slice::new(vec![Arc::new(clause)], self.catalog).map_err(|cause| when.diagnostic(cause))
    }

    fn type_check(
        &self,
        when: &Node,
        on: Vec<&Arc<Capability>>,
        scope: ConditionScope,
    ) -> Result<Option<ParsedConditions>, Diagnostic> {
        let text = format!("permit(principal, action, resource){};", when_clause(when)?);
        let policy = parse(&text, PolicyId::new("when"), when.location())?;
        let alone = PolicySet::from_policies([policy.clone()])
            .map_err(|error| diagnostics::at_place(&error, when.location()))?;
        let validator = self.validator(on.into_iter(), scope, when.location())?;
        let result = validator.validate(&alone, ValidationMode::Strict);
        // A result has no declared type, so conditions on it are checked only when it arrives.
        let is_ignored = |message: &str| {
            scope == ConditionScope::Result && message.contains("attribute `result")
        };
        match result.validation_errors().find(|error| !is_ignored(&error.to_string())) {
            Some(error) => Err(diagnostics::at_place(error, when.location())),
            None => ParsedConditions::parse(policy, when.location()),
        }
    }

    pub fn grant(&self, grant: &Grant<'_>) -> Result<Arc<Clause>, Diagnostic> {
        let conditions = grant.when.map(|when| {
            self.type_check(when, self.catalog.resolve(&grant.allow), ConditionScope::Call)
        });
        Ok(Arc::new(Clause {
            place: grant.location.to_string(),
            is_permit: true,
            callers: Some(grant.from.clone()),
            capabilities: grant.allow.clone(),
            onward: grant.onward.clone(),
            conditions: conditions.transpose()?.flatten(),
            constraints: grant.constraints.clone(),
            source: ClauseSource::Grant(grant.when.map(Node::text).transpose()?.map(str::to_owned)),
        }))
    }

    fn compile_file(&self, file: &Arc<Source>) -> Result<Vec<Arc<Clause>>, Diagnostic> {
        let policies = PolicySet::from_str_with_depth_limit(file.text(), MAX_EXPRESSION_DEPTH)
            .map_err(|errors| diagnostics::in_file(&errors, file))?;
        let place_of = |text: String| file.location(file.text().find(&text).unwrap_or(0), 1);
        if let Some(template) = policies.templates().next() {
            return Err(place_of(template.to_string())
                .diagnostic(
                    "Cedar templates are not supported, because nothing can fill their slots",
                )
                .help("replace `?principal` and `?resource` with `Agent::\"name\"`"));
        }
        let validator = self.validator(
            self.catalog.capabilities().iter(),
            ConditionScope::Call,
            &file.location(0, 0),
        )?;
        let result = validator.validate(&policies, ValidationMode::Strict);
        // A misspelled name also causes a vaguer "no applicable action" error, so prefer any other.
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
            // The schema says that the end user is always present, so Cedar misjudges a policy that
            // tests for one.
            let is_checkable = |policy: &cedar_policy::Policy| {
                let text = policy.to_string();
                !is_permit(policy) && !text.contains("subject") && !text.contains("claims")
            };
            if never_applies && policies.policy(warning.policy_id()).is_some_and(is_checkable) {
                return Err(diagnostics::in_file(warning, file)
                    .help("this `forbid` would never stop a call: correct or remove it"));
            }
        }
        policies
            .policies()
            .map(|policy| self.compile_clause(policy, &place_of(policy.to_string())))
            .collect()
    }

    fn compile_clause(
        &self,
        policy: &cedar_policy::Policy,
        place: &SourceLocation,
    ) -> Result<Arc<Clause>, Diagnostic> {
        let onward = self.parse_onward(policy, place)?;
        let caller = match policy.principal_constraint() {
            PrincipalConstraint::Eq(agent)
            | PrincipalConstraint::In(agent)
            | PrincipalConstraint::IsIn(_, agent) => Some(Name::from(agent.id().unescaped())),
            PrincipalConstraint::Any | PrincipalConstraint::Is(_) => None,
        };
        let covered: Vec<_> =
            self.catalog.capabilities().iter().filter(|c| in_scope(policy, c)).collect();
        let caller_exists = caller.as_ref().is_none_or(|c| self.catalog.callers().any(|a| a == c));
        if covered.is_empty() || !caller_exists {
            return Err(place.diagnostic("no call can fit the scope of this policy").help(
                "the principal must be an agent with `auth`, and the resource must be the agent \
                 that has the action",
            ));
        }
        Ok(Arc::new(Clause {
            place: place.to_string(),
            is_permit: is_permit(policy),
            callers: caller.map(|caller| vec![caller]),
            capabilities: Arc::new(
                covered.iter().map(|capability| capability.name.clone()).collect(),
            ),
            onward,
            conditions: ParsedConditions::parse(policy.clone(), place)?,
            constraints: Vec::new(),
            source: ClauseSource::Cedar(
                policy.to_string(),
                policy.annotation("onward").unwrap_or("").to_owned(),
            ),
        }))
    }

    fn parse_onward(
        &self,
        policy: &cedar_policy::Policy,
        place: &SourceLocation,
    ) -> Result<Selection, Diagnostic> {
        let is_typo =
            |key: &str| key != "onward" && strsim::damerau_levenshtein(key, "onward") <= 2;
        if let Some((key, _)) = policy.annotations().find(|(key, _)| is_typo(key)) {
            let diagnostic = place.diagnostic(format!("unknown annotation `@{key}`"));
            return Err(diagnostic.help("did you mean `@onward`?"));
        }
        match policy.annotation("onward").map(str::trim).filter(|text| !text.is_empty()) {
            None => Ok(Selection::default()),
            Some(selectors) if is_permit(policy) => self.catalog.select(&[(selectors, place)]),
            Some(_) => Err(place.diagnostic("`@onward` belongs on a `permit`")),
        }
    }

    fn validator<'c>(
        &self,
        capabilities: impl Iterator<Item = &'c Arc<Capability>>,
        scope: ConditionScope,
        place: &SourceLocation,
    ) -> Result<Validator, Diagnostic> {
        let description = schema::to_json(
            self.catalog,
            capabilities.map(|c| &**c),
            scope == ConditionScope::Approval,
        );
        let schema = Schema::from_json_value(description);
        Ok(Validator::new(schema.map_err(|error| diagnostics::at_place(&error, place))?))
    }
}

fn is_permit(policy: &cedar_policy::Policy) -> bool {
    policy.effect() == cedar_policy::Effect::Permit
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

/// Wraps a condition in `when { }`. It is parsed alone first, so that it cannot close the braces
/// and inject other policy text.
fn when_clause(node: &Node) -> Result<String, Diagnostic> {
    let text = node.text()?;
    Expression::parse_with_depth_limit(text, MAX_EXPRESSION_DEPTH)
        .map_err(|errors| diagnostics::at_place(&errors, node.location()))?;
    Ok(format!(" when {{\n{text}\n}}"))
}

fn parse(
    text: &str,
    id: PolicyId,
    place: &SourceLocation,
) -> Result<cedar_policy::Policy, Diagnostic> {
    cedar_policy::Policy::parse(Some(id), text)
        .map_err(|errors| diagnostics::at_place(&errors, place))
}
