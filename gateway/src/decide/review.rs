//! Step two: classification, parameters and grants. None of it depends on earlier calls.

use std::sync::Arc;

use super::classify::{apply_types, check_spelling, classify};
use super::trace::{Fault, Traced};
use crate::call::Ask;
use crate::config::{Capability, Config, Effect, Endpoint, Method, Mode};
use crate::keys::Digest;
use crate::policy::{Clause, Facts};
use crate::refusal::{Code, Refusal};
use crate::rules::Rule;
use crate::text::quoted;

pub(crate) struct Review<'a> {
    pub(crate) traced: Traced<'a>,
    pub(crate) capability: Option<Arc<Capability>>,
    /// The grants and policies that admitted the call, or that denied it.
    pub(crate) clauses: Vec<Arc<Clause>>,
    /// Stops the call in every mode.
    pub(super) bar: Option<Refusal>,
    /// Stops the call in enforce mode.
    pub(super) objection: Option<Refusal>,
    /// The rules that are about this call, each with its key or the reason that it has none.
    pub(super) rules: Vec<(&'a Rule, Result<Digest, Refusal>)>,
}

impl<'a> Traced<'a> {
    pub(crate) fn review(mut self) -> Review<'a> {
        let call = &mut self.case.call;
        let capability = match &call.ask {
            Ask::Invoke(method) => classify(self.case.endpoint, method, call).cloned(),
            Ask::Discover | Ask::FollowUp => None,
        };
        if let Some(capability) = &capability {
            apply_types(capability, call);
        }
        let ambiguity = check_spelling(capability.as_deref(), &call.args).err();
        let fault = self.fault.take();
        let mut review = Review {
            traced: self,
            capability,
            clauses: Vec::new(),
            bar: ambiguity.map(Refusal::bad_request),
            objection: None,
            rules: Vec::new(),
        };
        if review.traced.chain.read_only && review.may_write() {
            review.bar =
                Some(Refusal::not_allowed("the chain is read-only, and this may be a write"));
        }
        match fault {
            Some(Fault::Bad(refusal)) => review.bar = Some(refusal),
            Some(Fault::Missing(refusal)) => review.objection = Some(refusal),
            None => review.objection = review.authorize().err(),
        }
        review
    }
}

impl Review<'_> {
    /// True for a `write`, and for a call that fits no capability and so could be one.
    pub(crate) fn may_write(&self) -> bool {
        matches!(self.traced.case.call.ask, Ask::Invoke(_))
            && self.capability.as_ref().is_none_or(|capability| capability.effect == Effect::Write)
    }

    fn authorize(&mut self) -> Result<(), Refusal> {
        let Traced { case, chain, .. } = &self.traced;
        let (config, caller) = (case.config, &case.caller.agent);
        let capability = match (&case.call.ask, &self.capability) {
            (Ask::Invoke(_), Some(capability)) => capability,
            (Ask::Invoke(_), None) => {
                let (label, agent) = (quoted(&case.call.label), &case.endpoint.agent);
                let cause = format!("this call of {label} fits no capability of `{agent}`");
                return Err(Refusal::not_allowed(cause));
            }
            (Ask::Discover | Ask::FollowUp, _) => {
                return config.check_access(caller, case.endpoint);
            }
        };
        let name = &capability.name;
        // These come before the parameters, whose errors would describe what is out of reach.
        if !config.policy.could_admit(caller, name) {
            return Err(Refusal::not_allowed(format!("no grant allows `{name}` to `{caller}`")));
        }
        if let Some(hop) = chain.barrier(name) {
            let cause = format!("a request from `{}` may not lead to `{name}`", hop.caller);
            return Err(Refusal::not_allowed(cause));
        }
        if let Some(params) = &capability.params {
            let checked = params.check(&case.call.args, capability);
            checked.map_err(|cause| Refusal::new(Code::InvalidParam, cause))?;
        }
        let facts = Facts { caller, capability, args: &case.call.args, chain };
        match config.policy.authorize(&facts) {
            Ok(permits) => self.clauses = permits,
            Err(denial) => {
                self.clauses = denial.clauses;
                return Err(denial.refusal);
            }
        }
        let keyed = |rule| Some((rule, Rule::key(rule, &facts, case.keys).transpose()?));
        self.rules = config.rules.iter().filter_map(keyed).collect();
        Ok(())
    }
}

impl Config {
    fn check_access(&self, caller: &str, endpoint: &Endpoint) -> Result<(), Refusal> {
        if endpoint.capabilities.iter().any(|c| self.policy.could_admit(caller, &c.name)) {
            return Ok(());
        }
        let agent = &endpoint.agent;
        Err(Refusal::not_allowed(format!("no grant allows anything of `{agent}` to `{caller}`")))
    }

    /// Whether `method` belongs in the lists that `caller` gets from this agent.
    pub(crate) fn lists(&self, caller: &str, endpoint: &Endpoint, method: &Method) -> bool {
        self.mode == Mode::Observe
            || endpoint.serving(method).any(|c| self.policy.could_admit(caller, &c.name))
    }
}
