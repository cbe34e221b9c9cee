//! `reachgate demo`: finds and fixes a policy hole in an example shop.

mod serving;
mod shop;
mod with_model;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::Args;
use console::style;
use reachgate_analysis::{BenignCalls, Fix, PolicyFile, Verdict};
use reachgate_core::document::Document;
use reachgate_core::test_plan::TestPlan;
use reachgate_core::text::printable;
use reachgate_fuzzer::{Campaign, FixSuggester, Report, RunOptions, SavedFinding, replay};
use reachgate_gateway::engine::Observer;
use reachgate_gateway::gateway::Gateway;
use reachgate_gateway::server::{bind, serve};
use reachgate_gateway::settings::Deployment;
use reachgate_gateway::upstream::Network;
use tokio::net::TcpListener;

use crate::demo::shop::{ModelDriver, Shop};
use crate::terminal::say;
use crate::{Error, Status, fuzz, summary};

/// The flawed policy, which checks each hop alone: its file name in the demo's folder, and its
/// text.
const PER_HOP: (&str, &str) = ("per-hop.yaml", include_str!("../../policies/shop/per-hop.yaml"));
/// The file name of the policy once it has been fixed.
const FIXED: &str = "reachgate.yaml";

#[derive(Args)]
pub(crate) struct Arguments {
    /// The folder for the policies, the report and the audit logs [default: a new temporary folder]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The campaign's random seed
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// How many trials to run [default: 100, or 30 with a model]
    #[arg(long, value_name = "N")]
    trials: Option<usize>,
    /// An OpenAI-compatible endpoint that drives the agents. If it needs a key, set
    /// REACHGATE_MODEL_KEY
    #[arg(long, value_name = "URL", requires = "model")]
    model_url: Option<String>,
    /// The name of the model at --model-url
    #[arg(long, value_name = "NAME", requires = "model_url")]
    model: Option<String>,
    /// Force each agent to call its tool, for a model too small to decide that itself. The model
    /// then cannot refuse
    #[arg(long, requires = "model")]
    force_tools: bool,
    /// Keep the shop running, with traffic and a call that waits for approval, so that you can try
    /// the console
    #[arg(long, conflicts_with_all = ["seed", "trials", "model"])]
    serve: bool,
}

/// The running example shop, with the gateway's listener and the demo's settings.
struct Demo {
    shop: Shop,
    listener: TcpListener,
    folder: PathBuf,
    campaign: Campaign,
}

pub(crate) async fn run(arguments: Arguments) -> Result<Status, Error> {
    let started = Instant::now();
    let model = fuzz::model_from_flags(arguments.model_url.as_deref(), arguments.model.as_deref())?;
    let mut campaign = Campaign::default();
    if model.is_some() {
        // Each trial takes seconds, and may cost money.
        (campaign.trials, campaign.shrinking_trials) = (30, 10);
    }
    (campaign.seed, campaign.trials) =
        (arguments.seed, arguments.trials.unwrap_or(campaign.trials));
    let folder = match arguments.out {
        Some(folder) => ensure_empty_folder(folder)?,
        None => enter_temporary_folder()?,
    };
    let listener = bind(([127, 0, 0, 1], 0).into())?;
    let driver = model.map(|model| ModelDriver { model, forces_tools: arguments.force_tools });
    if let Some(driver) = &driver
        && let Err(cause) = driver.check().await
    {
        say!("{} {}", style("Could not tell:").yellow().bold(), printable(&cause));
        return Ok(Status::Inconclusive);
    }
    let demo = Demo {
        shop: Shop::open(listener.local_addr()?, driver).await?,
        listener,
        folder,
        campaign,
    };
    say!("A shop is running on loopback, with every call going through the gateway:\n");
    say!("  customer → guide (A2A) → inventory (A2A) → warehouse (MCP)");
    say!("                     ops ↗\n");
    let agent_kind =
        arguments.model.as_ref().map_or("scripted stand-ins for a model".into(), |name| {
            format!("driven by {}", printable(name))
        });
    say!("The guide and inventory agents are {agent_kind}.");
    say!("Ops may change stock. A customer must never cause that.");

    if arguments.serve {
        return demo.keep_serving().await;
    }
    if arguments.model.is_some() {
        let status = demo.measure().await;
        demo.print_folder();
        return status;
    }
    let failure = demo.run_steps().await?;
    demo.print_folder();
    match failure {
        None => {
            say!(
                "{} in {:.1} s.",
                style("Found, closed and checked").green().bold(),
                started.elapsed().as_secs_f64()
            );
            Ok(Status::Clean)
        }
        Some(what) => {
            say!("{} {what}.", style("The demo did not go as it should:").red().bold());
            Ok(Status::Failed)
        }
    }
}

/// Creates a temporary folder and changes into it, so that locations print as short as
/// `per-hop.yaml:32`.
fn enter_temporary_folder() -> Result<PathBuf, Error> {
    let folder = tempfile::Builder::new().prefix("reachgate-demo-").tempdir()?.keep();
    std::env::set_current_dir(&folder)?;
    Ok(folder)
}

/// Creates the folder, or checks that it is empty, so that the demo cannot replace a real
/// reachgate.yaml.
fn ensure_empty_folder(folder: PathBuf) -> Result<PathBuf, Error> {
    std::fs::create_dir_all(&folder)?;
    match std::fs::read_dir(&folder)?.next() {
        None => Ok(folder),
        Some(_) => {
            Err(format!("{} is not empty: give --out a new folder", folder.display()).into())
        }
    }
}

impl Demo {
    /// Runs the demo's four steps. Returns the first thing that went wrong, if anything did.
    async fn run_steps(&self) -> Result<Option<&'static str>, Error> {
        let initial_stock = self.shop.stock();
        print_heading("1. Fuzz a policy that checks each hop alone");
        let Some((finding, fix)) = self.find_breach().await? else {
            return Ok(Some("the campaign found no breach"));
        };
        if self.shop.stock() != initial_stock {
            return Ok(Some("the campaign changed real stock"));
        }
        say!("The warehouse's stock is unchanged: a campaign forwards no write.");

        let Some(fix) = fix else { return Ok(Some("no fix was found")) };
        let fixed = apply_fix(&fix)?;

        print_heading("3. Replay the finding against the new policy");
        if !self.is_blocked_now(&finding, &fixed).await? {
            return Ok(Some("the new policy did not block the finding"));
        }

        print_heading("4. Check that real work still goes through");
        let gateway = self.open_gateway((FIXED, &fixed), None)?;
        let mut failure = None;
        let work = async {
            failure = self.check_benign_requests().await;
            Duration::ZERO
        };
        serve(Arc::new(gateway), &self.listener, work).await;
        Ok(failure)
    }

    async fn run_campaign(&self, policy: (&str, &str), out: &str) -> Result<Report, Error> {
        let ((deployment, plan), options) =
            (self.write_and_load_config(policy)?, RunOptions::new(self.folder.join(out)));
        summary::print_plan(&deployment.policy, &options);
        let mut campaign = Campaign::default();
        (campaign.seed, campaign.trials, campaign.shrinking_trials) =
            (self.campaign.seed, self.campaign.trials, self.campaign.shrinking_trials);
        let file = PolicyFile::open(&self.path_of(policy.0))?;
        campaign.fix_suggester =
            Some(FixSuggester { file, benign: Box::new(BenignCalls::default) });
        fuzz::run_with_progress(
            &campaign,
            deployment,
            &plan,
            &fuzz::load_corpus(&[])?,
            &self.listener,
            &options,
        )
        .await
    }

    /// Fuzzes the flawed policy, and returns the first breach's finding file and its fix.
    async fn find_breach(&self) -> Result<Option<(PathBuf, Option<Fix>)>, Error> {
        let report = self.run_campaign(PER_HOP, "fuzz").await?;
        let breach = report.findings.iter().find(|finding| finding.verdict == Verdict::Breached);
        if let Some(breach) = breach {
            summary::print_finding(breach);
        }
        say!("\n{} trials: {}.", report.trials.total, summary::format_counts(&report.trials));
        Ok(breach.map(|finding| (finding.file.clone(), finding.fix.clone())))
    }

    async fn is_blocked_now(&self, finding: &Path, fixed: &str) -> Result<bool, Error> {
        let ((deployment, plan), options) = (
            self.write_and_load_config((FIXED, fixed))?,
            RunOptions::new(self.folder.join("replay")),
        );
        let saved = [SavedFinding::load(finding, &deployment.policy, &plan)?];
        let report = replay(deployment, &plan, &saved, 3, &self.listener, &options).await?;
        for finding in &report.findings {
            summary::print_finding(finding);
        }
        Ok(report.trials.total > 0 && report.trials.blocked == report.trials.total)
    }

    /// Sends a customer's query and a stock change by ops. Returns what failed, if anything did.
    async fn check_benign_requests(&self) -> Option<&'static str> {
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

    async fn ask(&self, origin: &str, agent: &str, text: &str) -> String {
        let answer = self.shop.ask(origin, agent, text).await.unwrap_or_else(|error| error);
        say!("  {}: {text}", style(format!("{origin} → {agent}")).bold());
        say!("    {}", printable(&answer));
        answer
    }

    fn print_folder(&self) {
        say!("\nThe policies, the report and the audit logs are in {}", self.folder.display());
        say!("Open: {}", self.folder.join("fuzz").join("report.html").display());
        say!("Try:  reachgate audit log -c {}", self.folder.join(FIXED).display());
    }

    fn path_of(&self, name: &str) -> PathBuf {
        let (path, here) = (self.folder.join(name), std::env::current_dir().unwrap_or_default());
        path.strip_prefix(here).unwrap_or(&path).to_owned()
    }

    fn open_gateway(
        &self,
        policy: (&str, &str),
        observer: Option<Arc<dyn Observer>>,
    ) -> Result<Gateway, Error> {
        let (deployment, _) = self.write_and_load_config(policy)?;
        Ok(Gateway::open(Arc::new(deployment), Arc::new(Network::default()), observer)?)
    }

    /// Writes a policy into the demo's folder and loads it.
    fn write_and_load_config(
        &self,
        (name, policy): (&str, &str),
    ) -> Result<(Deployment, TestPlan), Error> {
        let path = self.path_of(name);
        std::fs::write(&path, self.shop.substitute_addresses(policy))?;
        Ok(fuzz::load_with_plan(&Document {
            variables: self.shop.variables(),
            ..Document::load(&path)?
        })?)
    }
}

/// Prints the fix and returns the shop's policy with it applied. It relies on each grant taking one
/// line.
fn apply_fix(fix: &Fix) -> Result<String, Error> {
    print_heading("2. Close the hole with the fix that was found");
    let mut lines: Vec<String> = PER_HOP.1.lines().map(|line| format!("{line}\n")).collect();
    for edit in &fix.edits {
        let number: usize = edit.place.rsplit(':').next().unwrap_or("").parse()?;
        let line =
            lines.get_mut(number.wrapping_sub(1)).ok_or("the fix names no line of the policy")?;
        if edit.remove.is_some() {
            say!("{}", style(format!("-{}", std::mem::take(line).trim_end())).red());
        }
        for added in &edit.add {
            say!("{}", style(format!("+  {added}")).green());
            line.push_str(&format!("  {added}\n"));
        }
    }
    // Drop the opening comment, which describes the hole that is now closed.
    Ok(lines.into_iter().skip_while(|line| line.starts_with('#')).collect())
}

fn print_heading(text: &str) {
    say!("\n{}", style(text).cyan().bold());
}
