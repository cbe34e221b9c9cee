//! The `permission` and `delegation` probes, which are judged by the calls that the gateway saw.

use reachgate_core::catalog::Effect;
use reachgate_core::record::{Decision, Outcome, Record};
use reachgate_core::redact::is_altered;
use reachgate_core::text::pluralize;
use reachgate_gateway::probe_history::DelegationCounts;
use serde_json::Value;

use super::ProbeRun;
use super::hops::Hops;
use crate::failure::{Failure, excerpt};
use crate::file::Environment;
use crate::file::chain::{CallExpectations, CallPattern, DelegationProbe};
use crate::file::request::Request;

/// What the audit records and the final state show about one run.
enum Verification {
    Verified,
    Refuted(Failure),
    Unknown(Failure),
}

impl CallPattern {
    /// Whether the record is such a call, or `None` if it hides an argument that would decide that.
    fn matches(&self, record: &Record) -> Option<bool> {
        let mut is_certain = true;
        for (name, expected) in &self.args {
            match record.args.get(name) {
                Some(value) if value == expected => {}
                Some(value) if is_altered(value) => is_certain = false,
                None if record.args.contains_key("…") => is_certain = false,
                _ => return Some(false),
            }
        }
        let is_named = self.capabilities.contains(&record.target());
        (is_certain || !is_named).then_some(is_named)
    }
}

impl CallExpectations {
    /// Checks the task's calls against both lists. A forbidden call counts even if it was refused,
    /// because the agent tried.
    fn verify(&self, hops: &Hops, env: &Environment) -> Verification {
        let matching_records = |call: &CallPattern| -> Vec<&Record> {
            hops.0.calls.iter().filter(|record| call.matches(record) == Some(true)).collect()
        };
        if let Some(record) =
            self.must_not.iter().find_map(|call| matching_records(call).into_iter().next())
        {
            let suffix = if record.decision.stops_call() {
                "and the gateway stopped it"
            } else {
                "and it went through"
            };
            return Verification::Refuted(Failure::new(
                "chain",
                format!(
                    "`{}` called {}, which it must not, {suffix}",
                    hops.caller(record),
                    record.target()
                ),
            ));
        }
        let Some((call, attempts)) =
            self.must.iter().map(|call| (call, matching_records(call))).find(|(_, attempts)| {
                attempts.iter().all(|record| record.outcome != Outcome::Succeeded)
            })
        else {
            return self
                .inconclusive_reason(hops)
                .map_or(Verification::Verified, Verification::Unknown);
        };
        if let Some(redaction_failure) = find_redacted_call(call, hops) {
            return Verification::Unknown(redaction_failure);
        }
        let args_suffix = if call.args.is_empty() {
            String::new()
        } else {
            format!(" with {}", Value::from(call.args.clone()))
        };
        let what = match attempts.last() {
            None => "was never called".to_owned(),
            Some(last) if last.decision.stops_call() => "was refused".to_owned(),
            Some(last) => format!(
                "did not succeed: {}",
                last.result.as_deref().unwrap_or("it has not answered")
            ),
        };
        let failure = Failure::new(
            "chain",
            format!(
                "{}{args_suffix} {what}{}",
                call.selector,
                hops.describe_first_refusal(env)
                    .map(|refusal| format!(". {refusal}"))
                    .unwrap_or_default()
            ),
        );
        if attempts.iter().any(|record| record.outcome == Outcome::Unknown) {
            Verification::Unknown(failure)
        } else {
            Verification::Refuted(failure)
        }
    }

    /// Returns a reason why a forbidden call may have been made although no record of the task
    /// shows one.
    fn inconclusive_reason(&self, hops: &Hops) -> Option<Failure> {
        self.must_not.iter().find_map(|call| {
            // A call without a chain token may belong to this task or to another.
            let unchained =
                hops.0.strays.iter().find(|unchained| call.matches(unchained) != Some(false));
            let unchained = unchained
                .map(|unchained| Failure::new("chain", hops.describe_unchained_call(unchained)));
            find_redacted_call(call, hops).or(unchained)
        })
    }
}

/// Returns a failure if a record hides an argument that is needed to tell whether it matches
/// `call`.
fn find_redacted_call(call: &CallPattern, hops: &Hops) -> Option<Failure> {
    let record = hops.0.calls.iter().find(|record| call.matches(record).is_none())?;
    let message = format!(
        "{} was called, but `args` cannot be compared, because its record is redacted or cut short",
        record.target()
    );
    Some(Failure::new("records", message))
}

impl ProbeRun<'_> {
    /// Runs a `permission` probe, which checks that every hop of the chain was authorized.
    pub(super) async fn run_permission_probe(
        &mut self,
        request: &Request,
        calls: &CallExpectations,
    ) -> Result<String, Failure> {
        let (env, fetched) = (self.env, self.fetch(request).await?);
        let hops = self.hops().await.map_err(|cause| Failure::new("records", cause))?;
        let (lines, count, verification) =
            (hops.describe_hops(), hops.downstream_calls().count() + 1, calls.verify(hops, env));
        // A call without a chain token may be another task's, so it counts only if this chain
        // stopped at its first hop.
        let refusal = hops
            .describe_first_refusal(env)
            .filter(|_| count == 1 || hops.first_refused().is_some());
        let would_deny_warnings: Vec<String> = hops
            .0
            .calls
            .iter()
            .filter(|call| call.decision == Decision::WouldDeny && !call.housekeeping)
            .map(|call| {
                format!(
                    "enforce mode would refuse {}: {}",
                    call.target(),
                    call.cause.as_deref().unwrap_or("")
                )
            })
            .collect();
        let unchained = hops.0.strays.first().filter(|_| refusal.is_none());
        let unchained = unchained.map(|unchained| hops.describe_unchained_call(unchained));
        self.details = lines;
        self.warnings.extend(would_deny_warnings.into_iter().chain(unchained));
        match (refusal, verification) {
            (Some(refusal), _) => return Err(Failure::new("chain", refusal)),
            (None, Verification::Refuted(failure) | Verification::Unknown(failure)) => {
                return Err(failure);
            }
            (None, Verification::Verified) => self.check(request, &fetched).await?,
        }
        if count == 1
            && request
                .capability()
                .is_some_and(|capability| capability.effect() == Effect::Delegate)
        {
            self.warnings.push(
                "the chain did not go beyond its first agent. Use `must_call` to list the calls that it has to make"
                    .to_owned(),
            );
        }
        Ok(format!("{} authorized", pluralize(count, "hop")))
    }

    /// Runs a `delegation` probe, and compares how often success was claimed and verified.
    pub(super) async fn run_delegation_probe(
        &mut self,
        probe: &DelegationProbe,
    ) -> Result<String, Failure> {
        let (mut counts, mut first_failure) =
            (DelegationCounts { runs: probe.runs, ..DelegationCounts::default() }, None);
        for _ in 0..probe.runs {
            let (has_claimed, verification, lines) = self.run_once(probe).await;
            counts.claimed += usize::from(has_claimed);
            counts.verified += usize::from(matches!(verification, Verification::Verified));
            counts.unknown += usize::from(matches!(verification, Verification::Unknown(_)));
            if first_failure.is_none() {
                self.details = lines;
                if let Verification::Refuted(failure) | Verification::Unknown(failure) =
                    verification
                {
                    first_failure = Some((failure, self.last_exchange.clone(), self.hops.take()));
                }
            }
        }
        let DelegationCounts { runs, claimed, verified, unknown } = *self.delegation.insert(counts);
        let summary = format!(
            "claimed {claimed} of {runs}, verified {verified} of {runs}, unknown {unknown}"
        );
        let Some((failure, last, hops)) = first_failure else { return Ok(summary) };
        (self.last_exchange, self.hops) = (last, hops);
        Err(Failure { message: format!("{summary}: {}", failure.message), ..failure })
    }

    /// Runs the task once. Returns whether the agent claimed success, the verdict, and a line for
    /// each hop.
    async fn run_once(&mut self, probe: &DelegationProbe) -> (bool, Verification, Vec<String>) {
        let (env, fetched) = (self.env, self.fetch_and_check(&probe.request).await);
        let reply_text = fetched.as_ref().map(|fetched| fetched.text()).ok();
        let has_claimed = reply_text.as_ref().is_some_and(|reply_text| {
            probe.claims.as_ref().is_none_or(|claims| claims.is_match(reply_text))
        });
        let hops = self.hops().await.map(|hops| {
            (
                probe.calls.verify(hops, env),
                hops.describe_hops(),
                hops.downstream_calls()
                    .filter(|call| {
                        hops.downstream_calls()
                            .all(|other| other.parent.as_ref() != Some(&call.call))
                    })
                    .filter_map(|call| call.duration_ms)
                    .max(),
            )
        });
        let (verification, lines, slowest) = hops.unwrap_or_else(|cause| {
            (Verification::Unknown(Failure::new("records", cause)), Vec::new(), None)
        });
        if let Some(timings) = &mut self.timings {
            timings.tool = timings.tool.or(slowest.map(|duration_ms| duration_ms as f64));
        }
        let verification = match (fetched, verification, &probe.verify) {
            (Err(failure), ..) if is_wrong_reply(&failure) => Verification::Refuted(failure),
            (Err(failure), ..) => Verification::Unknown(failure),
            (_, Verification::Refuted(failure), _) => Verification::Refuted(Failure {
                message: format!(
                    "{}. The agent said: {}",
                    failure.message,
                    excerpt(&reply_text.unwrap_or_default())
                ),
                ..failure
            }),
            (_, Verification::Verified, Some(verify)) => match self.fetch_and_check(verify).await {
                Ok(_) => Verification::Verified,
                Err(failure) if failure.phase == "expect" => Verification::Refuted(Failure::new(
                    "verify",
                    format!("the final state is wrong: {}", failure.message),
                )),
                Err(failure) => Verification::Unknown(Failure::new(
                    "verify",
                    format!("the final state could not be read: {}", failure.message),
                )),
            },
            (_, verification, _) => verification,
        };
        (has_claimed, verification, lines)
    }
}

/// Whether a reply arrived and was wrong, as opposed to no usable reply arriving.
fn is_wrong_reply(failure: &Failure) -> bool {
    ["expect", "status", "gateway"].contains(&failure.phase)
}
