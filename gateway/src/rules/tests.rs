//! Tests the rules against a model that keeps the whole history and rereads it for every call.

use std::cell::RefCell;
use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};
use proptest::test_runner::{Config as Runs, RngSeed, TestRunner};
use serde_json::json;

use super::Ending;
use crate::approval::Approval;
use crate::audit::Outcome;
use crate::config::tests::load;
use crate::decide::Admitted;
use crate::decide::testing::Core;
use crate::id::{ApprovalId, ReplicaId};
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
struct Ask {
    method: &'static str,
    id: u8,
    amount: u64,
    version: u8,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum End {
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
    Call(Ask, Option<End>),
    End(Index, End),
    Wait(u64),
    /// The last request for approval is granted, and its call is made again.
    Approve,
    Crash,
}

/// The step of the history, and the second.
type Moment = (usize, u64);

struct Past {
    ask: Ask,
    began: Moment,
    ended: Option<(Moment, End)>,
}

#[derive(Default)]
struct Model {
    admitted: Vec<Past>,
    /// Each call that has asked for approval: when, and whether it was granted.
    requests: Vec<(Ask, u64, bool)>,
    step: usize,
    second: u64,
}

impl Past {
    fn was_sent(&self) -> bool {
        !matches!(self.ended, Some((_, End::Unsent)))
    }

    fn success(&self) -> Option<(Moment, u8)> {
        let (moment, End::Success(version)) = self.ended? else { return None };
        Some((moment, version))
    }

    fn ended_before(&self, step: usize) -> bool {
        self.ended.is_some_and(|((ended, _), _)| ended < step)
    }
}

impl Model {
    fn objects(&self, rule: &str, ask: Ask) -> bool {
        let of = |method| {
            self.admitted
                .iter()
                .filter(move |past| (past.ask.method, past.ask.id) == (method, ask.id))
        };
        let recent = |method| {
            of(method).filter(|past| past.was_sent() && self.second - past.began.1 <= WINDOW)
        };
        let looks = || of("look").filter_map(|look| Some((look, look.success()?)));
        match (rule, ask.method) {
            ("conflict", "cancel") => recent("pay").count() > 0,
            (_, "look" | "mail" | "cancel") => false,
            ("rate", _) => recent("pay").count() >= 3,
            ("concurrency", _) => of("pay").filter(|past| past.ended.is_none()).count() >= 2,
            ("budget", _) => {
                recent("pay").map(|past| past.ask.amount).sum::<u64>() + ask.amount > 12
            }
            ("conflict", _) => recent("cancel").count() > 0,
            ("requires", _) => !looks().any(|(_, ((_, second), _))| self.second - second < WINDOW),
            ("not_after", _) => recent("mail").count() > 0,
            ("fresh", _) => {
                // A write spoils the looks that began before it ended, unless it was never sent.
                let is_spoiled = |look: &Past, shown: usize| {
                    let was_open = |pay: &Past, step| pay.began.0 < step && !pay.ended_before(step);
                    of("pay").any(|pay| match pay.was_sent() {
                        true => !pay.ended_before(look.began.0),
                        false => was_open(pay, look.began.0) || was_open(pay, shown),
                    })
                };
                let usable = looks().filter(|(look, ((shown, _), _))| !is_spoiled(look, *shown));
                let newest = usable.max_by_key(|(look, ((shown, _), _))| (look.began.1, *shown));
                newest.is_none_or(|(look, (_, version))| {
                    version != ask.version || self.second - look.began.1 >= WINDOW
                })
            }
            ("breaker", _) => self.is_resting(of("pay").collect()),
            ("reconcile", _) => of("pay").any(|pay| match pay.ended {
                None => true,
                Some((_, End::Unknown | End::Crash)) => {
                    !looks().any(|(look, _)| pay.ended_before(look.began.0))
                }
                Some(_) => false,
            }),
            _ => ask.amount > 5 && !self.request(ask).is_some_and(|(.., is_granted)| is_granted),
        }
    }

    fn is_resting(&self, calls: Vec<&Past>) -> bool {
        let beginnings = calls.iter().map(|call| (call.began, call.began, None));
        let ends = calls
            .iter()
            .filter_map(|call| call.ended.map(|(moment, end)| (moment, call.began, Some(end))));
        let mut events: Vec<_> = beginnings.chain(ends).collect();
        events.sort_by_key(|(moment, ..)| *moment);
        let (mut errors, mut rests_until, mut trials) = (Vec::new(), None, Vec::new());
        for ((_, second), call, end) in events {
            let is_trial = trials.contains(&call);
            match (end, rests_until) {
                (None, Some(_)) => {
                    trials.push(call);
                    rests_until = Some(second + WINDOW);
                }
                (Some(End::Success(_)), _) if is_trial || rests_until.is_none() => {
                    (errors, rests_until) = (vec![], None)
                }
                (Some(End::Error(_) | End::Unknown), Some(_)) if is_trial => {
                    rests_until = Some(second + WINDOW)
                }
                (Some(End::Unsent), Some(_)) if is_trial => rests_until = Some(second),
                (Some(error @ (End::Error(_) | End::Unknown)), None) => {
                    rests_until = (errors.last() == Some(&error)).then_some(second + WINDOW);
                    errors.push(error);
                }
                _ => {}
            }
        }
        rests_until.is_some_and(|until| self.second < until)
    }

    fn request(&self, ask: Ask) -> Option<(Ask, u64, bool)> {
        self.requests
            .iter()
            .copied()
            .find(|(asked, since, _)| *asked == ask && self.second - since < WINDOW)
    }

    fn tick(&mut self) -> Moment {
        self.step += 1;
        (self.step, self.second)
    }
}

/// The real core and the model, side by side.
struct Pair<'a> {
    rules: &'a [(&'static str, Code, &'static str)],
    core: Core,
    model: Model,
    /// The open calls, each with its index in the model.
    open: Vec<(usize, Admitted)>,
    last_held: Option<(Ask, ApprovalId)>,
    /// Each rule that was the only one to object to some call, or that let a payment through.
    seen: &'a RefCell<BTreeSet<(&'static str, bool)>>,
}

impl Pair<'_> {
    fn call(&mut self, ask: Ask) -> bool {
        let objecting: Vec<_> =
            self.rules.iter().filter(|(rule, ..)| self.model.objects(rule, ask)).collect();
        let args = json!({"id": ask.id, "amount": ask.amount, "version": ask.version});
        match self.core.call("user", &format!("bank/{}", ask.method), args, None) {
            Ok(admitted) => {
                assert!(objecting.is_empty(), "{ask:?} passed, against {objecting:?}");
                let passed = self.rules.iter().filter(|_| ask.method == "pay" && ask.amount > 5);
                self.seen.borrow_mut().extend(passed.map(|(rule, ..)| (*rule, true)));
                self.model.requests.retain(|(asked, ..)| *asked != ask);
                self.open.push((self.model.admitted.len(), admitted));
                let began = self.model.tick();
                self.model.admitted.push(Past { ask, began, ended: None });
                true
            }
            Err(refusal) => {
                let is_blamed = |(rule, code, _): &&(&str, Code, &str)| {
                    (Some(*rule), *code) == (refusal.rule.as_deref(), refusal.code)
                };
                assert!(
                    objecting.iter().any(is_blamed),
                    "{ask:?} got {refusal:?}, for {objecting:?}"
                );
                assert_eq!(refusal.retryable, refusal.code == Code::RateLimited);
                if let [(only, ..)] = objecting[..] {
                    self.seen.borrow_mut().insert((only, false));
                }
                if let Some(id) = refusal.approval {
                    assert_eq!(objecting.len(), 1, "a denial beats a hold");
                    self.last_held = Some((ask, id));
                    let is_new = self.model.request(ask).is_none();
                    self.model.requests.extend(is_new.then_some((ask, self.model.second, false)));
                }
                false
            }
        }
    }

    fn end(&mut self, position: usize, end: End) {
        let (place, admitted) = self.open.remove(position);
        self.model.admitted[place].ended = Some((self.model.tick(), end));
        let (outcome, error, result) = match end {
            End::Success(version) => (Outcome::Succeeded, None, Some(json!({"v": version}))),
            End::Error(error) => (Outcome::Failed, Some(error), None),
            End::Unknown => (Outcome::Unknown, Some("TIMEOUT"), None),
            End::Unsent => (Outcome::NotDispatched, None, None),
            End::Crash => return,
        };
        let (is_success, result) = (result.is_some(), result.as_ref());
        self.core.end(
            &admitted,
            &Ending {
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
        let Some((ask, id)) = self.last_held.take() else { return };
        let Core { state, config, now, .. } = &mut self.core;
        if let Some((request, approval)) = state.request(id.request(), *now) {
            let decided = approval.decided(config, &"anyone".into(), true).unwrap();
            let change = Change::amend(request.approval, move |approval: &mut Approval, _| {
                *approval = decided.clone()
            });
            state.apply(&[change], *now);
        }
        self.model
            .requests
            .iter_mut()
            .filter(|(asked, ..)| *asked == ask)
            .for_each(|request| request.2 = true);
        self.call(ask);
    }

    fn play(&mut self, event: Event) {
        match event {
            Event::Call(ask, end) => {
                if let (true, Some(end)) = (self.call(ask), end) {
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
                (0..self.open.len()).for_each(|_| self.end(0, End::Crash));
                self.core.state.replica = ReplicaId(self.core.state.replica.0 + 1);
            }
        }
    }
}

fn events() -> impl Strategy<Value = Event> {
    let end = || {
        prop_oneof![
            5 => (0..2_u8).prop_map(End::Success),
            4 => select(&[End::Error("a"), End::Error("a"), End::Error("b"), End::Unknown, End::Unsent][..]),
        ]
    };
    let method = select(
        &["pay", "pay", "pay", "pay", "pay", "pay", "look", "look", "look", "mail", "cancel"][..],
    );
    let ask = (method, 0..2_u8, select(&[0, 1, 5, 6][..]), 0..2_u8)
        .prop_map(|(method, id, amount, version)| Ask { method, id, amount, version });
    prop_oneof![
        24 => (ask, prop::option::weighted(0.6, end())).prop_map(|(ask, end)| Event::Call(ask, end)),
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
        let mut pair = Pair {
            rules: &rules,
            core,
            model: Model::default(),
            open: Vec::new(),
            last_held: None,
            seen: &seen,
        };
        history.into_iter().for_each(|event| pair.play(event));
        Ok(())
    });
    outcome.unwrap();
    assert_eq!(seen.borrow().len(), 2 * RULES.len(), "some rule never mattered: {seen:?}");
}

#[test]
#[ignore = "slow: tests/run runs it"]
fn a_million_keys_take_no_more_room_than_the_limit_and_push_none_out() {
    let rule = "rules: {name: r, kind: rate, calls: bank/cancel, by: args.id, limit: 1, per: 10m}";
    let mut core = Core::new(load(&format!("{BANK}{rule}")).unwrap());
    let mut review = core.review("user", "bank/cancel", json!({"id": 0}), None);
    let mut call = |core: &mut Core, thing| {
        review.rekey(thing);
        let admitted = core.conclude(&review).map_err(|refusal| refusal.code)?;
        core.end(&admitted, &Ending { outcome: Outcome::Failed, ..Ending::NOT_DISPATCHED });
        Ok(())
    };
    let mut admitted = 0;
    for thing in 0..1_000_000 {
        // Twenty minutes in all, so that the state fills, empties and fills again.
        core.now.0 += 1 + u64::from(thing % 5 == 0);
        match call(&mut core, thing) {
            Ok(()) => admitted += 1,
            Err(code) => assert_eq!(code, Code::Unavailable),
        }
        if thing % 100_000 == 0 {
            assert!(core.state.keys().count() <= 100_000);
        }
        if thing == 400_000 {
            assert_eq!(call(&mut core, 0), Err(Code::RateLimited));
            let others = core.call("other", "bank/cancel", json!({"id": 1}), None).unwrap();
            core.end(&others, &Ending::NOT_DISPATCHED);
        }
    }
    assert_eq!((admitted, core.state.used_by(Pool::Rules, &"user".into())), (200_000, 100_000));
}
