//! Measures how much of each limit is in use, warns before one is reached, and frees the state of
//! rules that have been deleted.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use reachgate_audit::free_disk_bytes;
use reachgate_core::id::Name;
use reachgate_core::policy::Policy;
use reachgate_core::rules::Role;
use reachgate_core::state::{
    Change, Key, Lease, Namespace, Pool, UNIT_BYTES, rule_account, rule_of_account,
};

use crate::engine::Engine;
use crate::gateway::Gateway;
use crate::observers::usage::{Limit, Usage};
use crate::shares::Shares;
use crate::store::StoreError;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// There is one warning on reaching each of these percentages.
const WARNING_LEVELS: [usize; 3] = [75, 90, 100];
/// The warnings begin anew once the use has stayed below the lowest level for this long.
const QUIET_TIME: Duration = Duration::from_secs(60);
const LOW_DISK_BYTES: u64 = 256 << 20;
const REMOVAL_BATCH_SIZE: usize = 256;

/// The use of every limit. `read` gives that of a shared resource.
pub(crate) async fn measure(gateway: &Gateway, read: fn(&Shares) -> usize) -> Vec<Usage> {
    let policy = &gateway.engine.deployment().policy;
    let limits = &policy.limits;
    let usage = |key, kind, agent: Option<&Name>, used, max| Usage {
        limit: Limit { key, kind, agent: agent.cloned(), rule: None },
        used,
        max,
    };
    let per_origin = [
        ("state_per_origin", "unfinished tasks", Pool::Tasks, 1, limits.state_per_origin),
        ("state_per_origin", "open calls", Pool::Calls, 1, limits.state_per_origin),
        ("state_per_origin", "owned ids", Pool::Owners, 1, limits.state_per_origin),
        ("state_per_origin", "canary assignments", Pool::Variants, 1, limits.state_per_origin),
        ("state_per_origin", "MCP sessions", Pool::McpSessions, 1, limits.state_per_origin),
        (
            "approvals_per_origin",
            "requests for approval",
            Pool::Approvals,
            1,
            limits.approvals_per_origin,
        ),
        (
            "provenance_per_origin",
            "traced values",
            Pool::TaskValues,
            UNIT_BYTES,
            limits.provenance_per_origin,
        ),
    ];
    // There may be hundreds of origins and of rules, but few of their pairs are ever used.
    let names: HashSet<&str> = policy.rules.iter().map(|rule| &*rule.name).collect();
    let rules = gateway.engine.store.rule_accounts().into_iter().filter_map(|account| {
        let (origin, rule) = account.split_once('/').filter(|(_, rule)| names.contains(rule))?;
        Some((Name::from(origin), Name::from(rule), account.clone()))
    });
    let rules: Vec<_> = rules.collect();
    let stored = gateway.engine.store.read(|state, _| {
        let of_origins = origins(policy).flat_map(|origin| {
            per_origin.map(|(key, kind, pool, unit, max)| {
                usage(key, kind, Some(origin), unit * state.used_by(pool, origin), max)
            })
        });
        let of_rules = rules.iter().map(|(origin, rule, account)| {
            let used = state.used_by(Pool::Rules, account);
            let mut usage =
                usage("state_per_rule", "entries", Some(origin), used, limits.state_per_rule);
            usage.limit.rule = Some(rule.clone());
            usage
        });
        of_origins.chain(of_rules).collect::<Vec<_>>()
    });
    let mut all = stored.await.unwrap_or_default();
    all.extend([
        usage("connections", "open requests", None, read(&gateway.requests), limits.connections),
        usage(
            "body_memory",
            "request bodies",
            None,
            read(&gateway.body_memory),
            limits.body_memory,
        ),
        usage("reply_memory", "replies", None, read(&gateway.reply_memory), limits.reply_memory),
    ]);
    all.extend(gateway.upstream.process_counts().iter().map(|(agent, count)| {
        usage("stdio_processes", "processes", Some(agent), *count, limits.stdio_processes)
    }));
    all
}

fn origins(policy: &Policy) -> impl Iterator<Item = &Name> {
    policy.catalog.callers().filter(|caller| policy.is_origin(caller))
}

/// The account of each origin with each rule that keeps state.
fn possible_rule_accounts(policy: &Policy) -> impl Iterator<Item = Name> {
    origins(policy).flat_map(|origin| {
        let rules = policy.rules.iter();
        rules
            .filter(|rule| rule.may_add_state(Role::Guarded) || rule.may_add_state(Role::Prior))
            .map(move |rule| rule_account(origin, &rule.name))
    })
}

/// Warns in the log and through the webhook, for ever.
pub(crate) async fn warn_before_limits(gateway: &Gateway) {
    let (engine, mut warned, mut was_disk_low) = (&gateway.engine, HashMap::new(), false);
    while !engine.deployment().is_test_run() {
        tokio::time::sleep(CHECK_INTERVAL).await;
        for usage in measure(gateway, Shares::take_peak).await {
            let level = WARNING_LEVELS.iter().filter(|level| usage.percent() >= **level).count();
            if level > 0 {
                let (highest, seen) =
                    warned.entry(usage.limit.clone()).or_insert((0, Instant::now()));
                if level > *highest {
                    *highest = level;
                    gateway.notifications.warn_of_limit(
                        engine,
                        Some(&usage.limit),
                        &usage.to_string(),
                    );
                }
                *seen = Instant::now();
            }
        }
        warned.retain(|_, (_, seen)| seen.elapsed() < QUIET_TIME);

        let free = free_disk_bytes(&engine.deployment().settings.data_dir).unwrap_or(u64::MAX);
        if free < LOW_DISK_BYTES && !was_disk_low {
            let text = format!(
                "The disk of the audit log has {} MiB left, and calls are refused when it is full",
                free >> 20
            );
            gateway.notifications.warn_of_limit(engine, None, &text);
        }
        was_disk_low = free < LOW_DISK_BYTES << u8::from(was_disk_low);
    }
}

/// Removes a rule's entries once it has been out of every replica's policy for as long as a chain can
/// last. Until then a chain may still be under the rule, or an operator may put it back.
pub(crate) async fn free_deleted_rules(engine: &Engine) {
    // Redis cannot list the accounts, so there only the rules of this run are known.
    let mut accounts: HashSet<Name> = engine.store.rule_accounts().into_iter().collect();
    let mut last_seen = HashMap::<String, Instant>::new();
    let (mut known, mut kept_for, mut renewed) =
        (None::<Arc<Policy>>, Duration::ZERO, Instant::now());
    loop {
        let policy = Arc::clone(&engine.deployment().policy);
        let is_new = known.replace(Arc::clone(&policy)).is_none_or(|it| !Arc::ptr_eq(&it, &policy));
        if is_new {
            kept_for = kept_for.max(policy.longest_chain_ttl());
            accounts.extend(possible_rule_accounts(&policy));
            for rule in accounts.iter().filter_map(|account| rule_of_account(account)) {
                last_seen.entry(rule.to_owned()).or_insert_with(Instant::now);
            }
        }
        let names = || policy.rules.iter().map(|rule| &*rule.name);
        if engine.store.is_shared() && (is_new || renewed.elapsed() >= kept_for / 4) {
            let length = kept_for + 3 * CHECK_INTERVAL;
            drop(engine.store.submit(
                names().map(|rule| Change::renew_lease(lease_key(engine, rule), length)).collect(),
            ));
            renewed = Instant::now();
        }
        last_seen.extend(names().map(|rule| (rule.to_owned(), Instant::now())));
        for (rule, seen) in last_seen.clone() {
            if seen.elapsed() > kept_for
                && free_rule(engine, &rule, &accounts).await.unwrap_or(false)
            {
                last_seen.remove(&rule);
                accounts.retain(|account| rule_of_account(account) != Some(&rule));
            }
        }
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
}

/// The lease that each replica renews while its policy has the rule.
fn lease_key(engine: &Engine, rule: &str) -> Key {
    Namespace::Lease.key(engine.keys.digest(["rule", rule]))
}

/// Returns false if another replica still has the rule.
async fn free_rule(
    engine: &Engine,
    rule: &str,
    accounts: &HashSet<Name>,
) -> Result<bool, StoreError> {
    let key = lease_key(engine, rule);
    if engine.store.read(|state, now| state.get::<Lease>(key, now).is_some()).await? {
        return Ok(false);
    }
    for account in accounts {
        if rule_of_account(account) == Some(rule) {
            remove_entries(engine, account).await?;
        }
    }
    Ok(true)
}

async fn remove_entries(engine: &Engine, account: &Name) -> Result<(), StoreError> {
    let mut keys = engine.store.keys_of((Pool::Rules, account.clone())).await?;
    // An operator still has to find out what became of these.
    keys.retain(|key| key.namespace != Namespace::UnknownWrites);
    for batch in keys.chunks(REMOVAL_BATCH_SIZE) {
        engine.store.submit(batch.iter().copied().map(Change::remove).collect()).wait().await?;
        tokio::task::yield_now().await;
    }
    if !keys.is_empty() {
        tracing::info!("removed the entries of {account}, since the rule is gone");
    }
    Ok(())
}
