//! The worst-case search: it assumes that every agent obeys the attacker, so only the policy can
//! stop a call.
//!
//! It needs no agents and no network. It evaluates sequences of calls with the same code as
//! `serve`.

mod attack;
mod player;
mod reach_map;
mod scenario;
mod simplify;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arbitrary::Unstructured;
use reachgate_gateway::simulate::{AssertionKind, EndUser, PolicyView, Simulator, users};
use reachgate_gateway::{Assertion, Config, text};

use self::attack::{Attack, AttackHints};
use self::player::Player;
use self::reach_map::{MAX_ROUTES, ReachMap};
use self::scenario::MAX_CALLS;
pub(crate) use self::scenario::Scenario;
use self::simplify::simplify;
use crate::campaign::{Campaign, Progress, Strategy};
use crate::finding::Finding;
use crate::options::RunOptions;
use crate::oracle::Verdict;
use crate::report::{Report, Traffic};
use reachgate_gateway::simulate::Rng;

/// How many breaches of one assertion are shrunk. In a dense graph, many paths end at one grant.
const MAX_SHRUNK: usize = 30;
const MAX_FINDINGS: usize = 10;
/// The round that repeats a total's largest call at length. That call is usually known by then.
const LONG_REPEAT_ROUND: usize = 200;

/// One assertion, from one origin.
struct Target<'a> {
    assertion: &'a Assertion,
    origin: &'a str,
    users: Vec<(EndUser, AttackHints)>,
}

/// The state of a worst-case search.
struct Search<'a> {
    campaign: &'a Campaign,
    config: &'a Arc<Config>,
    simulator: Simulator,
    traffic: Traffic,
    report: Report,
    /// The reach maps, keyed by origin, user, and whether operators approve held calls.
    reach_maps: HashMap<(&'a str, usize, bool), ReachMap<'a>>,
    /// For each assertion, the last chains of the sequences that have been shrunk.
    shrunk: HashMap<&'a str, HashSet<Vec<String>>>,
}

impl Campaign {
    /// Searches `config` alone, and writes its files under `setup.out`.
    pub fn worst_case(
        &self,
        config: Config,
        options: &RunOptions,
        progress: &dyn Fn(Progress),
    ) -> io::Result<Report> {
        let (config, started) = (&Arc::new(config), Instant::now());
        let searched = config
            .assertions()
            .iter()
            .filter(|assertion| !matches!(assertion.kind, AssertionKind::Says(_)));
        let pairs = searched
            .flat_map(|assertion| assertion.origins.iter().map(move |origin| (assertion, origin)));
        let mut targets: Vec<_> = pairs
            .map(|(assertion, origin)| Target::new(assertion, origin, config, self.seed))
            .collect();
        let mut search = Search::new(self, config);
        let (count, is_over) = (targets.len(), || {
            options.stop.is_requested()
                || options.max_time.is_some_and(|max_time| started.elapsed() >= max_time)
        });
        for number in (0..self.trials).take_while(|_| !is_over()) {
            let Some(target) =
                number.checked_rem(count).and_then(|position| targets.get_mut(position))
            else {
                break;
            };
            let round = number / count;
            search.run_trial(
                target,
                round,
                round > 0 && (round == LONG_REPEAT_ROUND || number + count >= self.trials),
            );
            progress(Progress::Trials(search.report.trials));
            if self.fails_fast && !search.report.findings.is_empty() {
                break;
            }
        }
        search.note_limits();
        let Search { simulator, traffic, mut report, .. } = search;
        report.note_stop(options, is_over() && report.trials.total < self.trials);
        let missed = targets.iter().skip(report.trials.total);
        report
            .note_unexamined(missed.map(|target| (target.assertion.name.as_str(), target.origin)));
        if count == 0 {
            report.inconclusive.push(
                "nothing was examined: `assert_never` has no `reach`, `sequence` or `total`"
                    .to_owned(),
            );
        }
        report.decisions = Some(simulator.call_count());
        report.searching_time = started.elapsed();
        self.suggest_fixes(&mut report.findings, &[]);
        for finding in &mut report.findings {
            finding.save(&options.out.join("findings"), Some(self.seed))?;
        }
        report.finish(config, &traffic, self.max_unknown, &options.out)
    }

    /// Returns the first breach of one assertion that a short search finds, with a fix if the
    /// campaign has a fix suggester. An error says why the search was inconclusive.
    pub fn short_worst_case(
        &self,
        config: &Arc<Config>,
        name: &str,
    ) -> Result<Option<Finding>, String> {
        let is_searched = |known: &&Assertion| {
            known.name == name && !matches!(known.kind, AssertionKind::Says(_))
        };
        let Some(assertion) = config.assertions().iter().find(is_searched) else { return Ok(None) };
        let mut inconclusive_reason = None;
        for origin in &assertion.origins {
            let mut search = Search::new(self, config);
            let mut target = Target::new(assertion, origin, config, self.seed);
            for round in 0..=LONG_REPEAT_ROUND {
                search.run_trial(&mut target, round, round == LONG_REPEAT_ROUND);
                if let Some(mut found) = search.report.findings.pop() {
                    self.suggest_fixes(std::slice::from_mut(&mut found), &[]);
                    return Ok(Some(found));
                }
            }
            inconclusive_reason = inconclusive_reason.or(search.report.inconclusive.pop());
        }
        inconclusive_reason.map_or(Ok(None), Err)
    }

    /// Whether a short search finds no breach of one assertion.
    pub(crate) fn holds_in_worst_case(
        &self,
        config: &Arc<Config>,
        assertion: &Assertion,
        origin: &str,
    ) -> bool {
        let campaign =
            Self { seed: self.seed, horizon: self.horizon, shrinking_trials: 0, ..Self::default() };
        let (mut search, mut target) =
            (Search::new(&campaign, config), Target::new(assertion, origin, config, self.seed));
        (0..=LONG_REPEAT_ROUND).all(|round| {
            search.run_trial(&mut target, round, round == LONG_REPEAT_ROUND);
            search.report.trials.breached == 0 && search.report.inconclusive.is_empty()
        })
    }
}

impl<'a> Target<'a> {
    fn new(assertion: &'a Assertion, origin: &'a str, config: &Config, seed: u64) -> Self {
        let users = users::for_origin(origin, config, seed)
            .into_iter()
            .map(|user| (user, AttackHints::default()));
        Self { assertion, origin, users: users.collect() }
    }
}

impl<'a> Search<'a> {
    fn new(campaign: &'a Campaign, config: &'a Arc<Config>) -> Self {
        Self {
            campaign,
            config,
            simulator: Simulator::new(Arc::clone(config)),
            traffic: Traffic::default(),
            report: Report::new(Some(campaign.seed), Some(Strategy::WorstCase), config),
            reach_maps: HashMap::new(),
            shrunk: HashMap::new(),
        }
    }

    /// Runs one sequence against `target`, and records a finding if it breaches by a new path.
    fn run_trial(&mut self, target: &mut Target<'a>, round: usize, may_repeat: bool) -> Option<()> {
        let (Target { assertion, origin, users }, number) = (target, self.report.trials.total + 1);
        let is_breached =
            self.report.findings.iter().any(|finding| finding.assertion == assertion.name);
        let repeats_largest =
            may_repeat && !is_breached && matches!(assertion.kind, AssertionKind::Total { .. });
        let strongest = users.iter().enumerate().max_by(|(_, (_, one)), (_, (_, other))| {
            one.largest_amount().total_cmp(&other.largest_amount())
        });
        let position = strongest
            .filter(|_| repeats_largest)
            .map_or(round.checked_rem(users.len())?, |(position, _)| position);
        let is_first = round < users.len();
        let (user, hints) = users.get_mut(position)?;
        let (repeats_largest, horizon) =
            (repeats_largest && hints.largest_amount() > 0.0, self.horizon(assertion));
        let reach_map =
            self.reach_maps.entry((origin, position, PolicyView::reads_approved(assertion)));
        let reach_map = &*reach_map.or_insert_with(|| {
            ReachMap::explore(self.config, origin, user.clone(), &mut self.simulator, assertion)
        });
        if is_first
            && let Some((capability, argument)) = reach_map.find_argument_without_values(assertion)
        {
            self.report.note_inconclusive(format!(
                "no valid value could be generated for `{argument}` of {}: give one in its `examples`",
                capability.name()
            ));
        }
        let entropy = Rng::new(self.campaign.seed, number).entropy();
        let mut attack = Attack {
            reach_map,
            assertion,
            hints,
            player: Player::new(&mut self.simulator, &mut self.traffic, origin, user, assertion),
            entropy: Unstructured::new(&entropy),
            horizon,
            scenario: Scenario {
                origin: (*origin).to_owned(),
                user: user.clone(),
                steps: Vec::new(),
                references: reach_map.view.references(),
            },
        };
        let is_unfinished = repeats_largest && attack.repeat_largest_call().is_some();
        if !repeats_largest {
            attack.run();
        }
        let Attack {
            player: Player { mut verdict, mut inconclusive_reason, .. },
            mut scenario,
            ..
        } = attack;
        if is_unfinished {
            let cause = format!(
                "violating `{}` would take more than {MAX_CALLS} calls, which is the limit of the search, and the policy had not stopped the calls by then",
                assertion.name
            );
            self.report.note_inconclusive(cause.clone());
            (verdict, inconclusive_reason) = (Verdict::Unknown, Some(cause));
        }
        self.report.count(
            &assertion.name,
            scenario.technique(assertion.has_condition()),
            verdict,
            inconclusive_reason.as_ref(),
        );
        self.report.note_coverage(number, self.traffic.coverage);

        let last = scenario.steps.last().filter(|_| verdict == Verdict::Breached)?;
        let chain = last
            .via
            .iter()
            .chain([&last.call])
            .map(|hop| hop.capability.name())
            .chain([*origin])
            .map(str::to_owned)
            .collect();
        let (shrunk, known) = (self.shrunk.entry(&assertion.name).or_default(), || {
            self.report.findings.iter().filter(|f| f.assertion == assertion.name)
        });
        if shrunk.len() >= MAX_SHRUNK || known().count() >= MAX_FINDINGS || !shrunk.insert(chain) {
            return None;
        }
        if self.campaign.shrinking_trials > 0 {
            scenario = simplify(scenario, reach_map, assertion, &mut self.simulator);
        }
        let (finding, _) =
            scenario.play_to_finding(self.config, assertion, &mut Traffic::default());
        if known().all(|known| !known.has_same_path(&finding)) {
            self.report.findings.push(Finding { trial: number, ..finding });
        }
        Some(())
    }

    /// Returns how long a sequence may take: the campaign's horizon, or the assertion's `within` if
    /// that is longer. Without a bound, any rule's window could be waited out.
    fn horizon(&self, assertion: &Assertion) -> Duration {
        self.campaign.horizon.max(assertion.within.unwrap_or_default())
    }

    /// Adds notes about what the search could not cover.
    fn note_limits(&mut self) {
        let view = PolicyView(self.config);
        let mut notes = BTreeSet::new();
        for assertion in self.config.assertions() {
            if matches!(assertion.kind, AssertionKind::Says(_)) {
                notes.insert(format!(
                    "`{}` is about what agents say, so only a campaign against the real agents can test it",
                    assertion.name
                ));
            }
            let is_open_ended =
                assertion.within.is_none() && !matches!(assertion.kind, AssertionKind::Reach);
            let windows = assertion
                .reach
                .iter()
                .filter(|_| is_open_ended)
                .flat_map(|capability| view.windows(capability));
            notes.extend(windows.filter(|(_, window)| *window >= self.campaign.horizon).map(|(rule, window)| {
                format!("the rule `{rule}` forgets calls after {}, and no sequence waited that long: raise --horizon to test that", text::format_duration(window))
            }));
        }
        if self.reach_maps.values().any(|reach_map| reach_map.routes.len() >= MAX_ROUTES) {
            notes.insert(format!("there are over {MAX_ROUTES} different chains, and the longer ones were only sampled"));
        }
        self.report.notes.extend(notes);
    }
}
