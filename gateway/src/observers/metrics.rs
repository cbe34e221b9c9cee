//! Prometheus metrics. Every label value is a name from the configuration or one of a few fixed
//! words.

use std::sync::atomic::Ordering;

use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGaugeVec, Opts, Registry,
    Result, TextEncoder,
};
use reachgate_audit::free_disk_bytes;
use reachgate_core::record::Decision;
use reachgate_core::state::{Pool, Stage};

use crate::engine::{Decided, Engine, Observer, Settlement};
use crate::observers::usage::{Limit, Usage};
use crate::settings::Deployment;

const ADDED_LATENCY_BUCKETS: &[f64] =
    &[0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2.5];
const CALL_DURATION_BUCKETS: &[f64] =
    &[0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0];
const POOLS: [Pool; 8] = [
    Pool::Calls,
    Pool::Tasks,
    Pool::Rules,
    Pool::Owners,
    Pool::Approvals,
    Pool::Variants,
    Pool::TaskValues,
    Pool::McpSessions,
];

/// The gateway's counters and histograms.
pub(crate) struct Metrics {
    registry: Registry,
    decisions: IntCounterVec,
    holds: IntCounterVec,
    outcomes: IntCounterVec,
    upstream_errors: IntCounterVec,
    durations: HistogramVec,
    pub(crate) added_latency: Histogram,
    pub(crate) candidate: IntCounterVec,
    audit_failures: IntCounter,
    pub(crate) dropped_spans: IntCounter,
}

fn registry() -> Result<Registry> {
    Registry::new_custom(Some("reachgate".to_owned()), None)
}

fn register<C: Collector + Clone + 'static>(registry: &Registry, metric: Result<C>) -> Result<C> {
    metric.and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric))
}

impl Metrics {
    pub(crate) fn new() -> Result<Self> {
        let registry = registry()?;
        let counters = |name: &str, help: &str, labels: &[&str]| {
            register(&registry, IntCounterVec::new(Opts::new(name, help), labels))
        };
        let counter = |name: &str, help: &str| register(&registry, IntCounter::new(name, help));
        let latency_opts = HistogramOpts::new(
            "added_latency_seconds",
            "Time in the gateway before a call is sent.",
        );
        let duration_opts = HistogramOpts::new(
            "call_duration_seconds",
            "Time from a request to the end of its reply.",
        );
        Ok(Self {
            decisions: counters(
                "decisions_total",
                "Requests decided.",
                &["agent", "capability", "decision", "code"],
            )?,
            holds: counters("holds_total", "Calls held for approval.", &["rule"])?,
            outcomes: counters(
                "outcomes_total",
                "Admitted requests that have ended.",
                &["agent", "outcome"],
            )?,
            upstream_errors: counters(
                "upstream_errors_total",
                "Requests that failed because the agent was too slow, unreachable or broken.",
                &["agent", "kind"],
            )?,
            durations: register(
                &registry,
                HistogramVec::new(duration_opts.buckets(CALL_DURATION_BUCKETS.into()), &["agent"]),
            )?,
            added_latency: register(
                &registry,
                Histogram::with_opts(latency_opts.buckets(ADDED_LATENCY_BUCKETS.into())),
            )?,
            candidate: counters(
                "candidate_decisions_total",
                "Calls that were also evaluated against the candidate policy.",
                &["current", "candidate"],
            )?,
            audit_failures: counter("audit_failures_total", "Records that could not be written.")?,
            dropped_spans: counter(
                "dropped_spans_total",
                "Spans that did not reach the receiver.",
            )?,
            registry,
        })
    }

    /// Renders all metrics in Prometheus's text format. Gauges are read afresh, so that none
    /// outlives a reload.
    pub(crate) async fn scrape(&self, engine: &Engine, usage: &[Usage]) -> Result<String> {
        let (deployment, gauges) = (engine.deployment(), registry()?);
        let Deployment { policy, settings } = &*deployment;
        let gauge = |name: &str, help: &str, labels: &[&str]| {
            register(&gauges, IntGaugeVec::new(Opts::new(name, help), labels))
        };
        let set = |gauge: &IntGaugeVec, labels: &[&str], value: usize| {
            gauge.with_label_values(labels).set(i64::try_from(value).unwrap_or(i64::MAX));
        };
        let info =
            gauge("info", "The program and the policy in force.", &["version", "policy_version"])?;
        set(&info, &[env!("CARGO_PKG_VERSION"), &policy.version], 1);
        let in_flight = gauge("calls_in_flight", "Calls admitted and not yet answered.", &[])?;
        set(&in_flight, &[], engine.in_flight.load(Ordering::SeqCst));

        let stored = engine.store.read(|state, now| {
            let accounts = policy
                .catalog
                .callers()
                .flat_map(|caller| POOLS.map(|pool| (caller, pool, state.used_by(pool, caller))));
            let stages = settings
                .canaries()
                .into_iter()
                .map(|canary| (canary.agent(), canary.rollout(state, &engine.keys, now).stage));
            (accounts.collect::<Vec<_>>(), stages.collect::<Vec<_>>())
        });
        let stored = stored.await;
        let is_ready = gauge("ready", "1 if /readyz answers 200.", &[])?;
        set(&is_ready, &[], engine.check_ready().await.is_ok().into());
        let (accounts, stages) = stored.unwrap_or_default();
        let used = gauge(
            "state_units",
            "State kept for an origin, in the units of its limits.",
            &["origin", "pool"],
        )?;
        for (caller, pool, mut units) in accounts {
            if pool == Pool::Rules {
                let own = usage.iter().filter(|it| {
                    it.limit.rule.is_some() && it.limit.agent.as_ref() == Some(caller)
                });
                units += own.map(|it| it.used).sum::<usize>();
            }
            if units > 0 || policy.is_origin(caller) {
                set(&used, &[caller, pool.as_str()], units);
            }
        }
        let labels = ["limit", "kind", "agent", "rule"];
        let limit_used = gauge("limit_used", "How much of a limit is in use.", &labels)?;
        let limit_max = gauge("limit_max", "The value of that limit.", &labels)?;
        for Usage { limit: Limit { key, kind, agent, rule }, used, max } in usage {
            let labels = [key, kind, agent.as_deref().unwrap_or(""), rule.as_deref().unwrap_or("")];
            set(&limit_used, &labels, *used);
            set(&limit_max, &labels, *max);
        }
        if let Some(free) = free_disk_bytes(&settings.data_dir) {
            let disk = gauge("disk_free_bytes", "The room that is left for the audit log.", &[])?;
            set(&disk, &[], usize::try_from(free).unwrap_or(usize::MAX));
        }
        let canaries = gauge(
            "canary_stage",
            "1 for the stage that an agent's canary is in.",
            &["agent", "stage"],
        )?;
        for (agent, current) in stages {
            for stage in Stage::ALL {
                set(&canaries, &[agent, stage.as_str()], (stage == current).into());
            }
        }
        TextEncoder::new().encode_to_string(&[self.registry.gather(), gauges.gather()].concat())
    }
}

impl Observer for Metrics {
    fn on_decided(&self, _engine: &Engine, Decided { deployment, record, .. }: &Decided<'_>) {
        if record.operator.is_some() {
            return;
        }
        let agent =
            record.agent.as_deref().filter(|agent| deployment.policy.endpoint(agent).is_some());
        let labels = [
            agent,
            record.capability.as_deref().filter(|_| agent.is_some()),
            Some(record.decision.as_str()),
            record.code.map(|code| code.as_str()),
        ];
        self.decisions.with_label_values(&labels.map(Option::unwrap_or_default)).inc();
        if record.decision == Decision::Hold {
            self.holds.with_label_values(&[record.rule.as_deref().unwrap_or("")]).inc();
        }
    }

    fn on_settled(&self, settlement: &Settlement<'_>) {
        // In observe mode, a host may name any number of agents.
        let declared = settlement.call.deployment.policy.agent(&settlement.call.endpoint.agent);
        let agent = declared.map_or("", |agent| &agent.name);
        self.outcomes.with_label_values(&[agent, settlement.status.outcome.as_str()]).inc();
        if let Some(kind) = settlement.error_kind {
            self.upstream_errors.with_label_values(&[agent, kind]).inc();
        }
        // The length of an event stream says nothing about its agent.
        if !settlement.call.is_discovery {
            self.durations.with_label_values(&[agent]).observe(settlement.duration.as_secs_f64());
        }
    }

    fn on_audit_failure(&self) {
        self.audit_failures.inc();
    }
}
