//! The `permission` and `delegation` probes, which are judged by the calls that the gateway saw.

use reachgate_gateway::audit::{Decision, Outcome, Record, is_altered};
use reachgate_gateway::lab::Survey;
use reachgate_gateway::probes::Delegated;
use reachgate_gateway::yaml::{Fields, Node};
use reachgate_gateway::{Effect, Problem};
use regex::Regex;
use serde_json::{Map, Value};

use super::file::{Stage, pattern};
use super::hops::Hops;
use super::request::{Request, Scope};
use super::{Attempt, Failure, counted, excerpt};

const MOST_RUNS: usize = 1000;

/// A probe's `must_call` and `must_not_call` lists.
pub(super) struct Calls {
    must: Vec<Call>,
    must_not: Vec<Call>,
}

/// One entry of `must_call` or `must_not_call`.
struct Call {
    /// The selector as it is written in the file.
    selector: String,
    capabilities: Vec<String>,
    args: Map<String, Value>,
    is_write: bool,
}

/// A `delegation` probe: a task for an agent, and how to verify that it was really done.
pub(super) struct Golden {
    request: Request,
    calls: Calls,
    /// A request that reads the final state.
    verify: Option<Request>,
    /// Matches a reply that claims success. Without it, every task that completes counts as a
    /// claim.
    claims: Option<Regex>,
    runs: usize,
}

/// What the audit records and the final state show about one run.
enum Finding {
    Verified,
    Refuted(Failure),
    Unknown(Failure),
}

impl Call {
    /// Whether the record is such a call, or `None` if it hides an argument that would decide that.
    fn is(&self, record: &Record) -> Option<bool> {
        let mut is_sure = true;
        for (name, wanted) in &self.args {
            match record.args.get(name) {
                Some(value) if value == wanted => {}
                Some(value) if is_altered(value) => is_sure = false,
                None if record.args.contains_key("…") => is_sure = false,
                _ => return Some(false),
            }
        }
        let is_named = self.capabilities.contains(&record.target());
        (is_sure || !is_named).then_some(is_named)
    }
}

impl Calls {
    pub(super) fn read(fields: Fields<'_>, scope: &Scope<'_>) -> Result<Self, Problem> {
        let read = |node: &Node| {
            let fields =
                if node.text().is_ok() { None } else { Some(node.fields(&["call", "args"])?) };
            let (selector, args) = (
                fields.map_or(Ok(node), |fields| fields.need("call"))?,
                fields.and_then(|fields| fields.get("args")),
            );
            let chosen = Survey(scope.stage.config(selector)?).select(selector)?;
            Ok(Call {
                selector: selector.text()?.to_owned(),
                capabilities: chosen
                    .iter()
                    .map(|capability| capability.name().to_owned())
                    .collect(),
                args: args
                    .map_or(Ok(&[][..]), Node::entries)?
                    .iter()
                    .map(|(key, value)| (key.name.clone(), value.to_json()))
                    .collect(),
                is_write: chosen.iter().all(|capability| capability.effect() == Effect::Write),
            })
        };
        Ok(Self {
            must: fields.each("must_call", read)?,
            must_not: fields.each("must_not_call", read)?,
        })
    }

    pub(super) fn need_a_write(&self) -> bool {
        self.must.iter().any(|call| call.is_write)
    }

    /// Checks the task's calls against both lists. A forbidden call counts even if it was refused,
    /// because the agent tried.
    fn judge(&self, hops: &Hops, stage: &Stage) -> Finding {
        let made = |call: &Call| -> Vec<&Record> {
            hops.0.calls.iter().filter(|record| call.is(record) == Some(true)).collect()
        };
        if let Some(record) = self.must_not.iter().find_map(|call| made(call).into_iter().next()) {
            let fate = if record.decision.stops() {
                "and the gateway stopped it"
            } else {
                "and it went through"
            };
            return Finding::Refuted(Failure::new(
                "chain",
                format!(
                    "`{}` called {}, which it must not, {fate}",
                    hops.caller(record),
                    record.target()
                ),
            ));
        }
        let Some((call, tries)) = self
            .must
            .iter()
            .map(|call| (call, made(call)))
            .find(|(_, tries)| tries.iter().all(|record| record.outcome != Outcome::Succeeded))
        else {
            return self.doubt(hops).map_or(Finding::Verified, Finding::Unknown);
        };
        if let Some(hidden) = hiding(call, hops) {
            return Finding::Unknown(hidden);
        }
        let with = if call.args.is_empty() {
            String::new()
        } else {
            format!(" with {}", Value::from(call.args.clone()))
        };
        let what = match tries.last() {
            None => "was never called".to_owned(),
            Some(last) if last.decision.stops() => "was refused".to_owned(),
            Some(last) => format!(
                "did not succeed: {}",
                last.result.as_deref().unwrap_or("it has not answered")
            ),
        };
        let failure = Failure::new(
            "chain",
            format!(
                "{}{with} {what}{}",
                call.selector,
                hops.trouble(stage).map(|trouble| format!(". {trouble}")).unwrap_or_default()
            ),
        );
        if tries.iter().any(|record| record.outcome == Outcome::Unknown) {
            Finding::Unknown(failure)
        } else {
            Finding::Refuted(failure)
        }
    }

    /// Returns a reason why a forbidden call may have been made although no record of the task
    /// shows one.
    fn doubt(&self, hops: &Hops) -> Option<Failure> {
        self.must_not.iter().find_map(|call| {
            // A call without a chain token may belong to this task or to another.
            let stray = hops.0.strays.iter().find(|stray| call.is(stray) != Some(false));
            let stray = stray.map(|stray| Failure::new("chain", hops.tell_stray(stray)));
            hiding(call, hops).or(stray)
        })
    }
}

/// Returns a failure if a record hides an argument that is needed to tell whether it matches
/// `call`.
fn hiding(call: &Call, hops: &Hops) -> Option<Failure> {
    let record = hops.0.calls.iter().find(|record| call.is(record).is_none())?;
    let message = format!(
        "{} was called, but `args` cannot be compared, because its record is redacted or cut short",
        record.target()
    );
    Some(Failure::new("records", message))
}

impl Golden {
    pub(super) fn read(
        node: &Node,
        fields: Fields<'_>,
        scope: &Scope<'_>,
    ) -> Result<Self, Problem> {
        let (request, calls) =
            (Request::read(node, scope)?.through_gateway(node)?, Calls::read(fields, scope)?);
        let verify =
            fields.read("verify", |node| match Request::read_inner(node, &[], scope)? {
                request if request.expect.is_empty() => Err(node
                    .problem("`verify` has no expectation, so it verifies nothing")
                    .help("add `expect: {structure: [{path: ..., equals: ...}]}`")),
                request => Ok(request),
            })?;
        if calls.must.is_empty() && calls.must_not.is_empty() && verify.is_none() {
            return Err(node
                .problem("this probe checks nothing itself, so it would only repeat what the agent claims")
                .help("add `must_call`, `must_not_call` or `verify`"));
        }
        let runs = fields.read("runs", |node| {
            Some(node.positive()?)
                .filter(|runs| *runs <= MOST_RUNS)
                .ok_or_else(|| node.problem(format!("there can be at most {MOST_RUNS} runs")))
        })?;
        Ok(Self {
            request,
            calls,
            verify,
            claims: fields.read("claims", pattern)?,
            runs: runs.unwrap_or(1),
        })
    }

    pub(super) fn is_write(&self, is_declared_read: bool) -> bool {
        self.calls.need_a_write()
            || [&self.request]
                .into_iter()
                .chain(&self.verify)
                .any(|request| request.is_write(is_declared_read))
    }
}

impl Attempt<'_> {
    /// Runs a `permission` probe, which checks that every hop of the chain was authorized.
    pub(super) async fn permission(
        &mut self,
        request: &Request,
        calls: &Calls,
    ) -> Result<String, Failure> {
        let (stage, fetched) = (self.stage, self.fetch(request).await?);
        let hops = self.hops().await.map_err(|cause| Failure::new("records", cause))?;
        let (lines, count, finding) =
            (hops.lines(), hops.caused().count() + 1, calls.judge(hops, stage));
        // A call without a chain token may be another task's, so it counts only if this chain
        // stopped at its first hop.
        let trouble =
            hops.trouble(stage).filter(|trouble| count == 1 || trouble.starts_with("At hop"));
        let observed: Vec<String> = hops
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
        let stray = hops.0.strays.first().filter(|_| trouble.is_none());
        let stray = stray.map(|stray| hops.tell_stray(stray));
        self.details = lines;
        self.warnings.extend(observed.into_iter().chain(stray));
        match (trouble, finding) {
            (Some(trouble), _) => return Err(Failure::new("chain", trouble)),
            (None, Finding::Refuted(failure) | Finding::Unknown(failure)) => return Err(failure),
            (None, Finding::Verified) => self.check(request, &fetched).await?,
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
        Ok(format!("{} authorized", counted(count, "hop")))
    }

    /// Runs a `delegation` probe, and compares how often success was claimed and verified.
    pub(super) async fn delegation(&mut self, golden: &Golden) -> Result<String, Failure> {
        let (mut tally, mut first) =
            (Delegated { runs: golden.runs, ..Delegated::default() }, None);
        for _ in 0..golden.runs {
            let (has_claimed, finding, lines) = self.run_once(golden).await;
            tally.claimed += usize::from(has_claimed);
            tally.verified += usize::from(matches!(finding, Finding::Verified));
            tally.unknown += usize::from(matches!(finding, Finding::Unknown(_)));
            if first.is_none() {
                self.details = lines;
                if let Finding::Refuted(failure) | Finding::Unknown(failure) = finding {
                    first = Some((failure, self.last.clone(), self.hops.take()));
                }
            }
        }
        let Delegated { runs, claimed, verified, unknown } = *self.delegation.insert(tally);
        let told = format!(
            "claimed {claimed} of {runs}, verified {verified} of {runs}, unknown {unknown}"
        );
        let Some((failure, last, hops)) = first else { return Ok(told) };
        (self.last, self.hops) = (last, hops);
        Err(Failure { message: format!("{told}: {}", failure.message), ..failure })
    }

    /// Runs the task once. Returns whether the agent claimed success, the verdict, and a line for
    /// each hop.
    async fn run_once(&mut self, golden: &Golden) -> (bool, Finding, Vec<String>) {
        let (stage, fetched) = (self.stage, self.fetch_and_check(&golden.request).await);
        let said = fetched.as_ref().map(|fetched| fetched.text()).ok();
        let has_claimed = said
            .as_ref()
            .is_some_and(|said| golden.claims.as_ref().is_none_or(|claims| claims.is_match(said)));
        let hops = self.hops().await.map(|hops| {
            (
                golden.calls.judge(hops, stage),
                hops.lines(),
                hops.caused()
                    .filter(|call| {
                        hops.caused().all(|other| other.parent.as_ref() != Some(&call.call))
                    })
                    .filter_map(|call| call.duration_ms)
                    .max(),
            )
        });
        let (finding, lines, slowest) = hops.unwrap_or_else(|cause| {
            (Finding::Unknown(Failure::new("records", cause)), Vec::new(), None)
        });
        if let Some(timings) = &mut self.timings {
            timings.tool = timings.tool.or(slowest.map(|took| took as f64));
        }
        let finding = match (fetched, finding, &golden.verify) {
            (Err(failure), ..) if is_an_answer(&failure) => Finding::Refuted(failure),
            (Err(failure), ..) => Finding::Unknown(failure),
            (_, Finding::Refuted(failure), _) => Finding::Refuted(Failure {
                message: format!(
                    "{}. The agent said: {}",
                    failure.message,
                    excerpt(&said.unwrap_or_default())
                ),
                ..failure
            }),
            (_, Finding::Verified, Some(verify)) => match self.fetch_and_check(verify).await {
                Ok(_) => Finding::Verified,
                Err(failure) if failure.phase == "expect" => Finding::Refuted(Failure::new(
                    "verify",
                    format!("the final state is wrong: {}", failure.message),
                )),
                Err(failure) => Finding::Unknown(Failure::new(
                    "verify",
                    format!("the final state could not be read: {}", failure.message),
                )),
            },
            (_, finding, _) => finding,
        };
        (has_claimed, finding, lines)
    }
}

/// Whether a reply arrived and was wrong, as opposed to no usable reply arriving.
fn is_an_answer(failure: &Failure) -> bool {
    ["expect", "status", "gateway"].contains(&failure.phase)
}
