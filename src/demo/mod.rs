//! `reachgate demo`: finds and fixes two policy holes in an example shop.

mod acts;
mod serving;
mod shop;
mod with_model;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use clap::Args;
use console::style;
use reachgate_analysis::{BenignCalls, PolicyFile};
use reachgate_core::document::Document;
use reachgate_core::test_plan::TestPlan;
use reachgate_core::text::printable;
use reachgate_fuzzer::{Campaign, FixSuggester, Report, RunOptions};
use reachgate_gateway::engine::Observer;
use reachgate_gateway::gateway::Gateway;
use reachgate_gateway::server::bind;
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
    let failure = demo.run_acts().await?;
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

fn print_heading(text: &str) {
    say!("\n{}", style(text).cyan().bold());
}
