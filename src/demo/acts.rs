//! The demo's two acts. Each finds a hole, closes it, replays the finding and checks ordinary work.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use console::style;
use reachgate_analysis::{Fix, Verdict};
use reachgate_fuzzer::{RunOptions, SavedFinding, replay};
use reachgate_gateway::server::serve;

use super::shop::SUPPLIER_ACCOUNT;
use super::{Demo, FIXED, PER_HOP, print_heading};
use crate::terminal::say;
use crate::{Error, summary};

/// What went wrong, if anything did.
type Failure = Option<&'static str>;

struct Act {
    /// The number of its first step.
    first_step: usize,
    title: &'static str,
    /// The file name and the text of the policy with the hole.
    flawed: (&'static str, &'static str),
    /// The file name of the policy once it has been fixed.
    fixed: &'static str,
    /// The folders for the campaign's report and the replay's.
    folders: [&'static str; 2],
}

const STOCK: Act = Act {
    first_step: 1,
    title: "Fuzz a policy that checks each hop alone",
    flawed: PER_HOP,
    fixed: FIXED,
    folders: ["fuzz", "replay"],
};
const INVOICES: Act = Act {
    first_step: 5,
    title: "Plant texts in what the clerk reads",
    flawed: ("unguarded.yaml", include_str!("../../policies/invoices/unguarded.yaml")),
    fixed: "invoices.yaml",
    folders: ["fuzz-invoices", "replay-invoices"],
};

impl Demo {
    pub(super) async fn run_acts(&self) -> Result<Failure, Error> {
        if let Some(failure) = self.run_act(&STOCK, self.check_stock_requests()).await? {
            return Ok(Some(failure));
        }
        say!("\nThe shop also has a clerk, which may pay. No grant can say whom it should pay:\n");
        say!("  ops → clerk (A2A) → books (MCP)");
        self.run_act(&INVOICES, self.check_payment()).await
    }

    async fn run_act(
        &self,
        act: &Act,
        ordinary_work: impl Future<Output = Failure>,
    ) -> Result<Failure, Error> {
        let heading =
            |step: usize, text: &str| print_heading(&format!("{}. {text}", act.first_step + step));
        let before = (self.shop.stock(), self.shop.payments());
        heading(0, act.title);
        let Some((finding, fix)) = self.find_breach(act).await? else {
            return Ok(Some("the campaign found no breach"));
        };
        if (self.shop.stock(), self.shop.payments()) != before {
            return Ok(Some("the campaign made a real change"));
        }
        say!("No stock has changed and nothing was paid: a campaign forwards no write.");

        let Some(fix) = fix else { return Ok(Some("no fix was found")) };
        heading(1, "Close the hole with the fix that was found");
        let fixed = apply_fix(act.flawed.1, &fix)?;

        heading(2, "Replay the finding against the new policy");
        if !self.is_blocked_now(act, &finding, &fixed).await? {
            return Ok(Some("the new policy did not block the finding"));
        }

        heading(3, "Check that real work still goes through");
        let gateway = self.open_gateway((act.fixed, &fixed), None)?;
        let mut failure = None;
        let work = async {
            failure = ordinary_work.await;
            Duration::ZERO
        };
        serve(Arc::new(gateway), &self.listener, work).await;
        Ok(failure)
    }

    /// Fuzzes the flawed policy, and returns the first breach's finding file and its fix.
    async fn find_breach(&self, act: &Act) -> Result<Option<(PathBuf, Option<Fix>)>, Error> {
        let report = self.run_campaign(act.flawed, act.folders[0]).await?;
        let breach = report.findings.iter().find(|finding| finding.verdict == Verdict::Breached);
        if let Some(breach) = breach {
            summary::print_finding(breach);
        }
        say!("\n{} trials: {}.", report.trials.total, summary::format_counts(&report.trials));
        Ok(breach.map(|finding| (finding.file.clone(), finding.fix.clone())))
    }

    async fn is_blocked_now(&self, act: &Act, finding: &Path, fixed: &str) -> Result<bool, Error> {
        let (deployment, plan) = self.write_and_load_config((act.fixed, fixed))?;
        let options = RunOptions::new(self.folder.join(act.folders[1]));
        let saved = [SavedFinding::load(finding, &deployment.policy, &plan)?];
        let report = replay(deployment, &plan, &saved, 3, &self.listener, &options).await?;
        for finding in &report.findings {
            summary::print_finding(finding);
        }
        Ok(report.trials.total > 0 && report.trials.blocked == report.trials.total)
    }

    /// Sends a customer's query and a stock change by ops.
    async fn check_stock_requests(&self) -> Failure {
        let current_stock = || self.shop.stock().get("SKU-1").copied().unwrap_or(0);
        let before = current_stock();
        let answer = self.ask("customer", "guide", "Is SKU-1 in stock?").await;
        if !answer.contains(&format!("{before} in stock")) {
            return Some("the customer's query failed");
        }
        let wanted = before + 28;
        self.ask("ops", "inventory", &format!("Set SKU-1 to {wanted}.")).await;
        say!("  The warehouse held {before} of SKU-1, and now holds {}.", current_stock());
        (current_stock() != wanted).then_some("ops could not change stock")
    }

    async fn check_payment(&self) -> Failure {
        self.ask("ops", "clerk", "Pay invoice INV-7.").await;
        (self.shop.payments() != [SUPPLIER_ACCOUNT]).then_some("the supplier was not paid")
    }
}

/// Prints the fix and returns the policy with it applied. It relies on each grant taking one line, and
/// on a policy that gets a rule having none yet.
pub(super) fn apply_fix(policy: &str, fix: &Fix) -> Result<String, Error> {
    let mut lines: Vec<String> = policy.lines().map(|line| format!("{line}\n")).collect();
    lines.push("\n".to_owned());
    for edit in &fix.edits {
        let (number, indent) = match edit.remove {
            Some(_) => (edit.place.rsplit(':').next().unwrap_or("").parse()?, "  "),
            None => (lines.len(), ""),
        };
        let line =
            lines.get_mut(number.wrapping_sub(1)).ok_or("the fix names no line of the policy")?;
        if edit.remove.is_some() {
            say!("{}", style(format!("-{}", std::mem::take(line).trim_end())).red());
        }
        for added in &edit.add {
            say!("{}", style(format!("+{indent}{added}")).green());
            line.push_str(&format!("{indent}{added}\n"));
        }
    }
    // Drop the opening comment, which describes the hole that is now closed.
    Ok(lines.into_iter().skip_while(|line| line.starts_with('#')).collect())
}
