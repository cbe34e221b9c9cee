//! Tests the rules against a model that keeps the whole history and rereads it for every call.

use std::cell::RefCell;
use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};
use proptest::test_runner::{Config as Runs, RngSeed, TestRunner};
use serde_json::json;

use super::Completion;
use crate::decide::Admitted;
use crate::decide::testing::Core;
use crate::id::{ApprovalId, ReplicaId};
use crate::policy::testing::load;
use crate::record::Outcome;
use crate::refusal::Code;
use crate::state::{Change, Pool};

const BANK: &str = "version: 1
agents:
  user: {auth: {token: u}, starts_tasks: true}
  other: {auth: {token: o}, starts_tasks: true}
  bank:
    url: http://127.0.0.1:1
    protocol: jsonrpc
    capabilities:
      look: {effect: read}
      mail: {effect: read}
      cancel: {}
      pay: {params: {id: integer, amount: integer, version: integer}}
grants: {from: [user, other], allow: 'bank/*'}
";

/// In seconds, for every rule.
const WINDOW: u64 = 10;

#[rustfmt::skip]
const RULES: &[(&str, Code, &str)] = &[
    ("rate", Code::RateLimited, "calls: bank/pay, limit: 3, per: 10s"),
    ("concurrency", Code::RateLimited, "calls: bank/pay, limit: 2"),
    ("budget", Code::RateLimited, "calls: bank/pay, sum: args.amount, limit: 12, per: 10s"),
    ("conflict", Code::BusinessConflict, "calls: [bank/pay, bank/cancel], within: 10s"),
    ("requires", Code::BusinessConflict, "calls: bank/pay, after: bank/look, within: 10s"),
    ("not_after", Code::BusinessConflict, "calls: bank/pay, after: bank/mail, within: 10s"),
    ("fresh", Code::StaleState, "calls: bank/pay, after: bank/look, within: 10s, seen: result.v, sent: args.version"),
    ("breaker", Code::CircuitOpen, "calls: bank/pay, failures: 2, cooldown: 10s"),
    ("reconcile", Code::OutcomeUnknown, "calls: bank/pay, after: bank/look"),
    ("approval", Code::ApprovalRequired, "calls: bank/pay, when: context.args.amount > 5, expires: 10s"),
];

#[derive(Debug, Clone, Copy, PartialEq)]
struct TestCall {
    method: &'static str,
    id: u8,
    amount: u64,
    version: u8,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum TestOutcome {
    /// A success, with the version that it returns.
    Success(u8),
    Error(&'static str),
    /// A time-out.
    Unknown,
    Unsent,
    Crash,
}

#[derive(Debug, Clone)]
enum Event {
    /// A call, with its outcome if it is answered at once.
    Call(TestCall, Option<TestOutcome>),
    End(Index, TestOutcome),
    Wait(u64),
    /// The last request for approval is granted, and its call is made again.
    Approve,
    Crash,
}

/// The step of the history, and the second.
type Moment = (usize, u64);

struct PastCall {
    call: TestCall,
    began: Moment,
    ended: Option<(Moment, TestOutcome)>,
}

#[derive(Default)]
struct Model {
    admitted: Vec<PastCall>,
    /// Each call that has asked for approval: when, and whether it was granted.
    requests: Vec<(TestCall, u64, bool)>,
    step: usize,
    second: u64,
}

impl PastCall {
    fn was_sent(&self) -> bool {
        !matches!(self.ended, Some((_, TestOutcome::Unsent)))
    }

    fn success(&self) -> Option<(Moment, u8)> {
        let (moment, TestOutcome::Success(version)) = self.ended? else { return None };
        Some((moment, version))
    }

    fn ended_before(&self, step: usize) -> bool {
        self.ended.is_some_and(|((ended, _), _)| ended < step)
    }
}

impl Model {
    fn denies(&self, rule: &str, test_call: TestCall) -> bool {
        let of = |method| {
            self.admitted
                .iter()
                .filter(move |past| (past.call.method, past.call.id) == (method, test_call.id))
        };
        let recent = |method| {
            of(method).filter(|past| past.was_sent() && self.second - past.began.1 <= WINDOW)
        };
        let looks = || of("look").filter_map(|look| Some((look, look.success()?)));
        match (rule, test_call.method) {
            ("conflict", "cancel") => recent("pay").count() > 0,
            (_, "look" | "mail" | "cancel") => false,
            ("rate", _) => recent("pay").count() >= 3,
            ("concurrency", _) => of("pay").filter(|past| past.ended.is_none()).count() >= 2,
            ("budget", _) => {
                recent("pay").map(|past| past.call.amount).sum::<u64>() + test_call.amount > 12
            }
            ("conflict", _) => recent("cancel").count() > 0,
            ("requires", _) => !looks().any(|(_, ((_, second), _))| self.second - second < WINDOW),
            ("not_after", _) => recent("mail").count() > 0,
            ("fresh", _) => {
                // A write spoils the looks that began before it ended, unless it was never sent.
                let is_stale = |look: &PastCall, shown: usize| {
                    let was_open =
                        |pay: &PastCall, step| pay.began.0 < step && !pay.ended_before(step);
                    of("pay").any(|pay| match pay.was_sent() {
                        true => !pay.ended_before(look.began.0),
                        false => was_open(pay, look.began.0) || was_open(pay, shown),
                    })
                };
                let usable = looks().filter(|(look, ((shown, _), _))| !is_stale(look, *shown));
                let newest = usable.max_by_key(|(look, ((shown, _), _))| (look.began.1, *shown));
                newest.is_none_or(|(look, (_, version))| {
                    version != test_call.version || self.second - look.began.1 >= WINDOW
                })
            }
            ("breaker", _) => self.is_breaker_open(of("pay").collect()),
            ("reconcile", _) => of("pay").any(|pay| match pay.ended {
                None => true,
                Some((_, TestOutcome::Unknown | TestOutcome::Crash)) => {
                    !looks().any(|(look, _)| pay.ended_before(look.began.0))
                }
                Some(_) => false,
            }),
            _ => {
                test_call.amount > 5
                    && !self.request(test_call).is_some_and(|(.., is_granted)| is_granted)
            }
        }
    }

    fn is_breaker_open(&self, calls: Vec<&PastCall>) -> bool {
        let beginnings = calls.iter().map(|call| (call.began, call.began, None));
        let ends = calls
            .iter()
            .filter_map(|call| call.ended.map(|(moment, end)| (moment, call.began, Some(end))));
        let mut events: Vec<_> = beginnings.chain(ends).collect();
        events.sort_by_key(|(moment, ..)| *moment);
        let (mut errors, mut open_until, mut trials) = (Vec::new(), None, Vec::new());
        for ((_, second), call, end) in events {
            let is_trial = trials.contains(&call);
            match (end, open_until) {
                (None, Some(_)) => {
                    trials.push(call);
                    open_until = Some(second + WINDOW);
                }
                (Some(TestOutcome::Success(_)), _) if is_trial || open_until.is_none() => {
                    (errors, open_until) = (vec![], None)
                }
                (Some(TestOutcome::Error(_) | TestOutcome::Unknown), Some(_)) if is_trial => {
                    open_until = Some(second + WINDOW)
                }
                (Some(TestOutcome::Unsent), Some(_)) if is_trial => open_until = Some(second),
                (Some(error @ (TestOutcome::Error(_) | TestOutcome::Unknown)), None) => {
                    open_until = (errors.last() == Some(&error)).then_some(second + WINDOW);
                    errors.push(error);
                }
                _ => {}
            }
        }
        open_until.is_some_and(|until| self.second < until)
    }

    fn request(&self, test_call: TestCall) -> Option<(TestCall, u64, bool)> {
        self.requests
            .iter()
            .copied()
            .find(|(asked, since, _)| *asked == test_call && self.second - since < WINDOW)
    }

    fn tick(&mut self) -> Moment {
        self.step += 1;
        (self.step, self.second)
    }
}

/// The real core and the model, side by side.
struct Harness<'a> {
    rules: &'a [(&'static str, Code, &'static str)],
    core: Core,
    model: Model,
    /// The open calls, each with its index in the model.
    open: Vec<(usize, Admitted)>,
    last_held: Option<(TestCall, ApprovalId)>,
    /// Each rule that was the only one to object to some call, or that let a payment through.
    seen: &'a RefCell<BTreeSet<(&'static str, bool)>>,
}

impl Harness<'_> {
    fn call(&mut self, test_call: TestCall) -> bool {
        let denying: Vec<_> =
            self.rules.iter().filter(|(rule, ..)| self.model.denies(rule, test_call)).collect();
        let args =
            json!({"id": test_call.id, "amount": test_call.amount, "version": test_call.version});
        match self.core.call("user", &format!("bank/{}", test_call.method), args, None) {
            Ok(admitted) => {
                assert!(denying.is_empty(), "{test_call:?} passed, against {denying:?}");
                let passed =
                    self.rules.iter().filter(|_| test_call.method == "pay" && test_call.amount > 5);
                self.seen.borrow_mut().extend(passed.map(|(rule, ..)| (*rule, true)));
                self.model.requests.retain(|(asked, ..)| *asked != test_call);
                self.open.push((self.model.admitted.len(), admitted));
                let began = self.model.tick();
                self.model.admitted.push(PastCall { call: test_call, began, ended: None });
                true
            }
            Err(refusal) => {
                let is_blamed = |(rule, code, _): &&(&str, Code, &str)| {
                    (Some(*rule), *code) == (refusal.rule.as_deref(), refusal.code)
                };
                assert!(
                    denying.iter().any(is_blamed),
                    "{test_call:?} got {refusal:?}, for {denying:?}"
                );
                assert_eq!(refusal.retryable, refusal.code == Code::RateLimited);
                if let [(only, ..)] = denying[..] {
                    self.seen.borrow_mut().insert((only, false));
                }
                if let Some(id) = refusal.approval {
                    assert_eq!(denying.len(), 1, "a denial beats a hold");
                    self.last_held = Some((test_call, id));
                    let is_new = self.model.request(test_call).is_none();
                    self.model.requests.extend(is_new.then_some((
                        test_call,
                        self.model.second,
                        false,
                    )));
                }
                false
            }
        }
    }

    fn end(&mut self, position: usize, end: TestOutcome) {
        let (index, admitted) = self.open.remove(position);
        self.model.admitted[index].ended = Some((self.model.tick(), end));
        let (outcome, error, result) = match end {
            TestOutcome::Success(version) => {
                (Outcome::Succeeded, None, Some(json!({"v": version})))
            }
            TestOutcome::Error(error) => (Outcome::Failed, Some(error), None),
            TestOutcome::Unknown => (Outcome::Unknown, Some("TIMEOUT"), None),
            TestOutcome::Unsent => (Outcome::NotDispatched, None, None),
            TestOutcome::Crash => return,
        };
        let (is_success, result) = (result.is_some(), result.as_ref());
        self.core.complete(
            &admitted,
            &Completion {
                outcome,
                is_success,
                is_in_doubt: outcome == Outcome::Unknown,
                is_unfinished: false,
                error,
                result,
            },
        );
    }

    fn approve(&mut self) {
        let Some((test_call, id)) = self.last_held.take() else { return };
        let Core { state, policy, now, .. } = &mut self.core;
        if let Some((request, approval)) = state.approval_request(id.request_key(), *now) {
            let decided = policy.answer_approval(approval, &"anyone".into(), false, true).unwrap();
            let change = Change::set(request.approval, &"user".into(), decided);
            state.apply(&[change], *now);
        }
        self.model
            .requests
            .iter_mut()
            .filter(|(asked, ..)| *asked == test_call)
            .for_each(|request| request.2 = true);
        self.call(test_call);
    }

    fn apply_event(&mut self, event: Event) {
        match event {
            Event::Call(test_call, end) => {
                if let (true, Some(end)) = (self.call(test_call), end) {
                    self.end(self.open.len() - 1, end);
                }
            }
            Event::End(which, end) if !self.open.is_empty() => {
                self.end(which.index(self.open.len()), end)
            }
            Event::End(..) => {}
            Event::Wait(seconds) => {
                self.model.second += seconds;
                self.core.now.0 += 1000 * seconds;
            }
            Event::Approve => self.approve(),
            Event::Crash => {
                (0..self.open.len()).for_each(|_| self.end(0, TestOutcome::Crash));
                self.core.state.replica = ReplicaId(self.core.state.replica.0 + 1);
            }
        }
    }
}

fn events() -> impl Strategy<Value = Event> {
    let end = || {
        prop_oneof![
            5 => (0..2_u8).prop_map(TestOutcome::Success),
            4 => select(&[TestOutcome::Error("a"), TestOutcome::Error("a"), TestOutcome::Error("b"), TestOutcome::Unknown, TestOutcome::Unsent][..]),
        ]
    };
    let method = select(
        &["pay", "pay", "pay", "pay", "pay", "pay", "look", "look", "look", "mail", "cancel"][..],
    );
    let test_call = (method, 0..2_u8, select(&[0, 1, 5, 6][..]), 0..2_u8)
        .prop_map(|(method, id, amount, version)| TestCall { method, id, amount, version });
    prop_oneof![
        24 => (test_call, prop::option::weighted(0.6, end())).prop_map(|(test_call, end)| Event::Call(test_call, end)),
        10 => (any::<Index>(), end()).prop_map(|(which, end)| Event::End(which, end)),
        6 => select(&[1, 1, 4, 5, 9, 10][..]).prop_map(Event::Wait),
        4 => Just(Event::Approve),
        1 => Just(Event::Crash),
    ]
}

#[test]
fn the_rules_agree_with_a_model_that_reads_the_whole_history() {
    let seen = RefCell::new(BTreeSet::new());
    let runs = Runs {
        cases: 250,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Runs::default()
    };
    let histories = (subsequence(RULES, 1..=3), prop::collection::vec(events(), 0..120));
    let outcome = TestRunner::new(runs).run(&histories, |(rules, history)| {
        let lines = rules.iter().map(|(kind, _, keys)| {
            format!("\n  - {{name: {kind}, kind: {kind}, by: args.id, {keys}}}")
        });
        let core = Core::new(load(&format!("{BANK}rules:{}", lines.collect::<String>())).unwrap());
        let mut harness = Harness {
            rules: &rules,
            core,
            model: Model::default(),
            open: Vec::new(),
            last_held: None,
            seen: &seen,
        };
        history.into_iter().for_each(|event| harness.apply_event(event));
        Ok(())
    });
    outcome.unwrap();
    assert_eq!(seen.borrow().len(), 2 * RULES.len(), "some rule never mattered: {seen:?}");
}

#[test]
#[ignore = "slow: tests/run runs it"]
fn a_million_keys_take_no_more_room_than_the_limit_and_push_none_out() {
    let rule = "rules: {name: r, kind: rate, calls: bank/cancel, by: args.id, limit: 1, per: 10m}";
    let mut core =
        Core::new(load(&format!("{BANK}{rule}\nlimits: {{state_per_rule: 100000}}")).unwrap());
    let mut evaluation = core.evaluate("user", "bank/cancel", json!({"id": 0}), None);
    let mut call = |core: &mut Core, id| {
        evaluation.rekey(id);
        let admitted = core.conclude(&evaluation).map_err(|refusal| refusal.code)?;
        core.complete(
            &admitted,
            &Completion { outcome: Outcome::Failed, ..Completion::NOT_DISPATCHED },
        );
        Ok(())
    };
    let mut admitted = 0;
    for id in 0..1_000_000 {
        // Twenty minutes in all, so that the state fills, empties and fills again.
        core.now.0 += 1 + u64::from(id % 5 == 0);
        match call(&mut core, id) {
            Ok(()) => admitted += 1,
            Err(code) => assert_eq!(code, Code::Unavailable),
        }
        if id % 100_000 == 0 {
            assert!(core.state.keys().count() <= 100_000);
        }
        if id == 400_000 {
            assert_eq!(call(&mut core, 0), Err(Code::RateLimited));
            let others = core.call("other", "bank/cancel", json!({"id": 1}), None).unwrap();
            core.complete(&others, &Completion::NOT_DISPATCHED);
        }
    }
    assert_eq!((admitted, core.state.used_by(Pool::Rules, &"user/r".into())), (200_000, 100_000));
}
