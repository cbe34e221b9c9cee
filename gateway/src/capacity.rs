//! Measures how much of each limit is in use, warns before one is reached, and frees the state of
//! rules that have been deleted.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use reachgate_audit::free_disk_bytes;
use reachgate_core::id::Name;
use reachgate_core::policy::Policy;
use reachgate_core::rules::Role;
use reachgate_core::state::{Change, Namespace, Pool, UNIT_BYTES, rule_account, rule_of_account};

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
    let stored = gateway.engine.store.read(|state, _| {
        let of_origins = origins(policy).flat_map(|origin| {
            per_origin.map(|(key, kind, pool, unit, max)| {
                usage(key, kind, Some(origin), unit * state.used_by(pool, origin), max)
            })
        });
        let of_rules = rule_accounts(policy).map(|(origin, rule, account)| {
            let used = state.used_by(Pool::Rules, &account);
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

/// Each origin with each rule that keeps state, and the account of that pair.
fn rule_accounts(policy: &Policy) -> impl Iterator<Item = (&Name, &Name, Name)> {
    origins(policy).flat_map(|origin| {
        let rules = policy.rules.iter();
        rules
            .filter(|rule| rule.may_add_state(Role::Guarded) || rule.may_add_state(Role::Prior))
            .map(move |rule| (origin, &rule.name, rule_account(origin, &rule.name)))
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

/// Removes a rule's entries once it has been out of the policy for as long as a chain can last. Until
/// then another replica may still have the rule, or an operator may put it back.
pub(crate) async fn free_deleted_rules(engine: &Engine) {
    let (mut last_seen, mut kept_for) = (HashMap::<Name, Instant>::new(), Duration::ZERO);
    // Redis cannot list the accounts, so there only the rules of this run are known.
    engine.store.peek(|state, _| {
        let accounts = state.accounts_in(Pool::Rules).filter(|it| rule_of_account(it).is_some());
        last_seen.extend(accounts.map(|account| (account.clone(), Instant::now())));
    });
    loop {
        let policy = &engine.deployment().policy;
        kept_for = kept_for.max(policy.longest_chain_ttl());
        last_seen.extend(rule_accounts(policy).map(|(.., account)| (account, Instant::now())));
        // A rule may count the calls of several origins together, so only its name matters.
        let names: HashSet<&str> = policy.rules.iter().map(|rule| &*rule.name).collect();
        for (account, seen) in last_seen.clone() {
            if rule_of_account(&account).is_some_and(|rule| names.contains(rule)) {
                last_seen.insert(account, Instant::now());
            } else if seen.elapsed() > kept_for && remove_entries(engine, &account).await.is_ok() {
                tracing::info!("removed the entries of {account}, since the rule is gone");
                last_seen.remove(&account);
            }
        }
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
}

async fn remove_entries(engine: &Engine, account: &Name) -> Result<(), StoreError> {
    let mut keys = engine.store.keys_of((Pool::Rules, account.clone())).await?;
    // An operator still has to find out what became of these.
    keys.retain(|key| key.namespace != Namespace::UnknownWrites);
    for batch in keys.chunks(REMOVAL_BATCH_SIZE) {
        engine.store.submit(batch.iter().copied().map(Change::remove).collect()).wait().await?;
        tokio::task::yield_now().await;
    }
    Ok(())
}
