//! Finds the sources of a call's values, and which of them its `provenance` rules do not trust.

use std::borrow::Cow;
use std::collections::BTreeMap;

use smallvec::SmallVec;

use super::{CallRequest, Evaluation, ResolvedCall};
use crate::call::{Operation, ValueTracing};
use crate::catalog::Effect;
use crate::field_path::{FieldPath, for_each_argument, keys_of};
use crate::id::{ApprovalId, Name, Time};
use crate::policy::Policy;
use crate::protocol::rebuild::propose_capability;
use crate::provenance::{TaskRecorder, find_sources};
use crate::redact::is_altered;
use crate::rules::{Provenance, Rule};
use crate::sources::{Place, Sighting, ValueSource};
use crate::state::{Change, Key, MessageKind, State, TaskValues};
use crate::value::{TracedValue, for_each_value};

/// The most guarded values of one call that are looked up. Further ones are not vouched for.
const MAX_GUARDED_VALUES: usize = 1000;
/// The most values whose sources a record has.
const MAX_RECORDED_SOURCES: usize = 64;

/// Most calls have no more values than this, and need no map to find them.
const FEW_VALUES: usize = 4;

/// A list that allocates nothing for its first item.
type OftenOne<T> = SmallVec<[T; 1]>;

/// How the values of a call are traced.
#[derive(Clone)]
pub struct Tracer {
    pub(super) recorder: TaskRecorder,
    /// Whether every argument is traced, and not only those that a rule guards.
    traces_all: bool,
    /// The task's earlier values. The caller of [`ResolvedCall::start_tracing`] loads them.
    pub task: Option<TaskValues>,
}

/// What was found out about a call's values.
#[derive(Default)]
pub(super) struct ValueTrace {
    pub(super) sources: Vec<ValueSource>,
    untrusted: Vec<UntrustedValue>,
    /// The changes that add the call's own values to its task.
    pub(super) changes: OftenOne<Change>,
    /// Whether a replayed call's record lacks a source that a rule needs.
    is_uncertain: bool,
}

struct UntrustedValue {
    rule: Name,
    /// The entry of the rule's `args` that the value is under.
    path: FieldPath,
    text: String,
}

/// One value in the arguments, and the rules that guard it.
struct Argument<'a> {
    place: String,
    text: String,
    value: TracedValue,
    guards: OftenOne<Guard<'a>>,
}

/// The distinct values of a call. Several rules may guard the same one.
#[derive(Default)]
struct Arguments<'a> {
    list: OftenOne<Argument<'a>>,
    /// The positions in `list` of the values at each place, apart from the first few.
    by_place: BTreeMap<String, Vec<usize>>,
}

impl<'a> Arguments<'a> {
    fn position(&self, place: &str, text: &str) -> Option<usize> {
        let is_same = |position: &usize| {
            self.list.get(*position).is_some_and(|it| it.place == place && it.text == text)
        };
        (0..FEW_VALUES).chain(self.by_place.get(place).into_iter().flatten().copied()).find(is_same)
    }

    fn has(&self, place: &str, text: &str) -> bool {
        self.position(place, text).is_some()
    }

    fn add(&mut self, place: &str, text: &str, guard: Option<Guard<'a>>) {
        match self.position(place, text).and_then(|position| self.list.get_mut(position)) {
            Some(known) => known.guards.extend(guard),
            None => {
                if self.list.len() >= FEW_VALUES {
                    self.by_place.entry(place.to_owned()).or_default().push(self.list.len());
                }
                self.list.push(Argument {
                    place: place.to_owned(),
                    value: TracedValue::new(text),
                    text: text.to_owned(),
                    guards: guard.into_iter().collect(),
                });
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Guard<'a> {
    rule: &'a Rule,
    settings: &'a Provenance,
    path: &'a FieldPath,
}

impl ResolvedCall {
    /// Turns tracing on if the policy has a `provenance` rule, or if `traces_all` is set. Returns the
    /// key of the task's values if they must be put into [`Tracer::task`] before the call is evaluated.
    pub fn start_tracing(&mut self, traces_all: bool) -> Option<Key> {
        let request = &self.request;
        if !traces_all && !request.policy.has_provenance_rule() {
            return None;
        }
        let recorder = TaskRecorder::new(&request.keys, &self.chain, &request.policy.limits);
        let is_guarded = request.endpoint.capability_for(&request.call).is_some_and(|capability| {
            request.policy.provenance_rules().any(|(rule, _)| rule.calls.contains(&capability.name))
        });
        let has_values =
            matches!(request.call.operation, Operation::Invoke(_)) && !request.call.args.is_empty();
        let key =
            (has_values && (traces_all || is_guarded)) || !request.call.implied_reads.is_empty();
        let key = key.then(|| recorder.key());
        self.tracer = Some(Box::new(Tracer { recorder, traces_all, task: None }));
        key
    }

    /// Like [`ResolvedCall::start_tracing`], for a caller that has the whole state at hand.
    pub(crate) fn trace_in(&mut self, state: &State, now: Time, traces_all: bool) {
        if let Some((key, tracer)) = self.start_tracing(traces_all).zip(self.tracer.as_mut()) {
            tracer.task = state.get(key, now).cloned();
        }
    }

    /// Whether the call's words are the end user's.
    fn is_from_origin(&self) -> bool {
        self.parent.is_none() && self.request.policy.is_origin(&self.request.caller.agent)
    }
}

impl Evaluation {
    /// Looks up the call's values in its task, and applies the matched `provenance` rules to them.
    pub(super) fn trace_values(&mut self) {
        // The store may change the values in place once this copy is gone.
        let task = self.resolved.tracer.as_mut().and_then(|tracer| tracer.task.take());
        let Some(tracer) = &self.resolved.tracer else { return };
        let arguments = self.collect_arguments(tracer.traces_all);
        let mut trace = ValueTrace {
            changes: self.record_arguments(&tracer.recorder),
            ..ValueTrace::default()
        };
        let sources = if arguments.is_empty() {
            OftenOne::new()
        } else {
            self.look_up(&arguments, tracer, &task.unwrap_or_default())
        };
        trace.sources.reserve_exact(sources.len());
        for (argument, source) in arguments.into_iter().zip(sources) {
            self.judge(argument, source, &mut trace);
        }
        for implied in self.implied_reads.iter().filter_map(|read| read.values.as_ref()) {
            trace.sources.extend(implied.sources.iter().cloned());
        }
        if trace.sources.len() > MAX_RECORDED_SOURCES {
            trace.sources.sort_by_key(|source| source.untrusted_by.is_empty());
            trace.sources.truncate(MAX_RECORDED_SOURCES);
        }
        self.values = Some(Box::new(trace));
    }

    /// The first entry of the rule's `args` that has an untrusted value.
    pub(super) fn untrusted_argument(&self, rule: &str) -> Option<&FieldPath> {
        let untrusted = self.values.as_ref()?.untrusted.iter().find(|it| &*it.rule == rule);
        untrusted.map(|untrusted| &untrusted.path)
    }

    /// Whether the origin has itself named a guarded value.
    pub(super) fn has_requested_value(&self) -> bool {
        let is_requested =
            |source: &ValueSource| source.seen.iter().any(|it| it.place == Place::Request);
        let guarded = self.collect_arguments(false);
        let mut sources =
            self.sources().iter().filter(|source| guarded.iter().any(|it| it.place == source.arg));
        !guarded.is_empty() && sources.any(is_requested)
    }

    /// Where the call's values came from, as far as they were traced.
    pub fn sources(&self) -> &[ValueSource] {
        self.values.as_ref().map_or(&[], |trace| &trace.sources)
    }

    /// Whether a rule needed the source of a replayed value, and the record does not have it.
    pub fn lacks_sources(&self) -> bool {
        self.values.as_ref().is_some_and(|trace| trace.is_uncertain)
    }

    /// The change that vouches for the call's untrusted values in the rest of its task. An approver who
    /// is not shown all of the arguments approves only the call.
    pub(super) fn vouch_by_approval(&self, approval: ApprovalId) -> Option<Change> {
        let ResolvedCall { request, tracer, .. } = &self.resolved;
        let asks = |name: &Name| {
            request.policy.rule(name).is_some_and(|it| it.approval_settings().is_some())
        };
        let traces =
            [self].into_iter().chain(&self.implied_reads).filter_map(|it| it.values.as_ref());
        let untrusted = traces.flat_map(|trace| &trace.untrusted).filter(|it| asks(&it.rule));
        let mut values = untrusted.map(|it| (&*it.rule, it.text.as_str())).peekable();
        values.peek().filter(|_| self.recorded_arguments() == self.untruncated_arguments())?;
        Some(tracer.as_ref()?.recorder.record_approval(&approval.to_string(), values))
    }

    /// The values that rules guard, and with `traces_all` the other texts and numbers too.
    fn collect_arguments(&self, traces_all: bool) -> OftenOne<Argument<'_>> {
        let call = &self.resolved.request.call;
        let mut arguments = Arguments::default();
        let rules =
            self.matched_rules.iter().filter(|it| it.implied_read.is_none()).map(|it| &*it.rule);
        for (rule, settings) in rules.filter_map(|rule| Some((rule, rule.provenance()?))) {
            for path in &settings.args {
                let mut has_excess = false;
                let mut add = |place: &str, text: &str| {
                    // Past the limit, one value that is not allowed is enough to stop the call.
                    if has_excess {
                        return;
                    }
                    let is_past_limit =
                        arguments.list.len() >= MAX_GUARDED_VALUES && !arguments.has(place, text);
                    if !is_past_limit || !settings.allows(&TracedValue::new(text)) {
                        arguments.add(place, text, Some(Guard { rule, settings, path }));
                        has_excess = is_past_limit;
                    }
                };
                path.for_each_leaf(&call.args, &mut |place, leaf| {
                    for_each_value(place, leaf, &mut add)
                });
            }
        }
        if traces_all && matches!(call.operation, Operation::Invoke(_)) {
            for_each_argument(&call.args, true, &mut |place, leaf| {
                if !leaf.is_boolean() && arguments.list.len() < MAX_RECORDED_SOURCES {
                    for_each_value(place, leaf, &mut |place, text| {
                        if arguments.list.len() < MAX_RECORDED_SOURCES {
                            arguments.add(place, text, None);
                        }
                    });
                }
            });
        }
        arguments.list
    }

    /// The source of each argument, or `None` for one that is taken to be vouched for.
    fn look_up(
        &self,
        arguments: &[Argument<'_>],
        tracer: &Tracer,
        task: &TaskValues,
    ) -> OftenOne<Option<ValueSource>> {
        let request = &self.resolved.request;
        if let ValueTracing::Recorded(recorded) = &request.call.value_tracing {
            let find = |argument: &Argument<'_>| {
                let place = self.recorded_place(&argument.place);
                let same_place = recorded.iter().filter(|source| source.arg == place);
                // Hidden values share a place, and then each of them must be vouched for.
                let worst =
                    same_place.min_by_key(|it| argument.is_vouched(&it.seen, &request.policy))?;
                Some(ValueSource { untrusted_by: Vec::new(), ..worst.clone() })
            };
            return arguments.iter().map(find).collect();
        }
        let values = arguments.iter().take(MAX_GUARDED_VALUES).map(|it| &it.value);
        let is_vouched = |position: usize, seen: &[Sighting]| {
            arguments.get(position).is_some_and(|it| it.is_vouched(seen, &request.policy))
        };
        let found = find_sources(&tracer.recorder, task, values, &is_vouched, !tracer.traces_all);
        let unsearched = std::iter::repeat(ValueSource { partial: true, ..ValueSource::default() });
        let complete = |(argument, mut source): (&Argument<'_>, ValueSource)| {
            if let ValueTracing::Assumed { untrusted } = &request.call.value_tracing
                && !untrusted.contains(&argument.value)
            {
                return None;
            }
            source.arg = self.recorded_place(&argument.place);
            if self.resolved.is_from_origin() {
                let (of, field) = (self.target_name().into_owned(), source.arg.clone());
                source.seen.push(Sighting { place: Place::Request, of, field, whole: true });
            }
            Some(source)
        };
        arguments.iter().zip(found.chain(unsearched)).map(complete).collect()
    }

    /// Adds the argument's source to the trace, and the argument itself if a rule does not trust it.
    fn judge(&self, argument: Argument<'_>, source: Option<ValueSource>, trace: &mut ValueTrace) {
        let request = &self.resolved.request;
        let is_replayed = matches!(request.call.value_tracing, ValueTracing::Recorded(_));
        let is_hidden = is_replayed && is_altered(&argument.text.as_str().into());
        let mut untrusted_by = Vec::new();
        for guard in argument.guards.iter().filter(|guard| !guard.settings.allows(&argument.value))
        {
            let is_untrusted = match &source {
                Some(source) => !guard.trusts_any(&source.seen, &request.policy),
                None => guard.settings.from.is_empty(),
            };
            let may_differ = match &source {
                Some(source) => is_untrusted && source.partial && !guard.settings.from.is_empty(),
                None => !is_untrusted,
            };
            trace.is_uncertain |= is_replayed
                && (may_differ || (is_untrusted && is_hidden && !guard.settings.allow.is_empty()));
            if is_untrusted {
                let (rule, path) = (guard.rule.name.clone(), guard.path.clone());
                untrusted_by.push(rule.to_string());
                trace.untrusted.push(UntrustedValue { rule, path, text: argument.text.clone() });
            }
        }
        untrusted_by.dedup();
        trace.sources.extend(source.map(|mut source| {
            let scrubber = &request.environment.scrubber;
            let seen = source.seen.iter_mut().flat_map(|it| [&mut it.of, &mut it.field]);
            seen.chain([&mut source.arg]).for_each(|name| scrubber.scrub_name_in_place(name));
            ValueSource { untrusted_by, ..source }
        }));
    }

    /// A value's place as the record has it. It ends at a redacted name, below which even keys are secret.
    fn recorded_place(&self, place: &str) -> String {
        let shown = keys_of(place).position(|key| self.hides(key)).map(|position| position + 1);
        match shown {
            Some(count) => {
                let kept = place.split('.').take(count).collect::<Vec<_>>().join(".");
                kept.trim_end_matches(|c: char| kept.ends_with(']') && "[]0123456789".contains(c))
                    .to_owned()
            }
            None => place.to_owned(),
        }
    }

    /// The changes that add what the call sends to the values of its task.
    fn record_arguments(&self, recorder: &TaskRecorder) -> OftenOne<Change> {
        let call = &self.resolved.request.call;
        let is_sent = matches!(call.operation, Operation::Invoke(_)) || !call.answers.is_empty();
        let delegates = self.capability.as_ref().is_some_and(|it| it.effect == Effect::Delegate);
        let kind = match (self.resolved.is_from_origin(), delegates) {
            (true, true) => MessageKind::Request,
            (true, false) => MessageKind::DirectRequest,
            (false, _) => MessageKind::AgentCall,
        };
        let mut changes = OftenOne::new();
        match &call.value_tracing {
            ValueTracing::Live if is_sent => {
                recorder.record_call(kind, &self.target_name(), call, &mut changes)
            }
            // Made-up arguments are nobody's words, but they begin the task all the same.
            ValueTracing::Assumed { .. } if self.resolved.is_from_origin() => {
                changes.push(recorder.record_start())
            }
            _ => {}
        }
        changes
    }

    /// The call's capability. Without one, it is the name that `learn` would give it, if it can tell.
    pub(super) fn target_name(&self) -> Cow<'_, str> {
        let CallRequest { endpoint, call, environment, .. } = &*self.resolved.request;
        match &self.capability {
            Some(capability) => (*capability.name).into(),
            None => match propose_capability(endpoint, call) {
                Some(proposed) => format!(
                    "{}/{}",
                    endpoint.agent,
                    environment.scrubber.scrub_name(&proposed.name)
                )
                .into(),
                None => (*endpoint.agent).into(),
            },
        }
    }
}

impl Argument<'_> {
    /// Whether every rule that guards the value is satisfied by these sightings.
    fn is_vouched(&self, seen: &[Sighting], policy: &Policy) -> bool {
        self.guards.iter().all(|it| it.settings.allows(&self.value) || it.trusts_any(seen, policy))
    }
}

impl Guard<'_> {
    /// An approval counts if those who gave it could have given it for this rule too.
    fn trusts_any(&self, seen: &[Sighting], policy: &Policy) -> bool {
        let has_same_approvers = |other: &str| {
            let others = policy.rule(other).and_then(Rule::approval_settings);
            others
                .zip(self.rule.approval_settings())
                .is_some_and(|(one, own)| one.approvers == own.approvers)
        };
        seen.iter().any(|sighting| match sighting.place {
            Place::Approval => has_same_approvers(&sighting.of),
            _ => self.settings.trusts(sighting),
        })
    }
}
