//! The `reachgate` command line: parses the arguments and runs a subcommand from its own module.

mod admin;
mod audit;
mod connect;
#[cfg(feature = "fuzzer")]
mod demo;
#[cfg(feature = "fuzzer")]
mod fuzz;
mod policy;
#[cfg(feature = "fuzzer")]
mod probe;
#[cfg(feature = "fuzzer")]
mod replay;
mod serve;
mod signals;
mod state;
#[cfg(feature = "fuzzer")]
mod summary;
mod terminal;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use reachgate_client::admin::AdminError;

const DEFAULT_CONFIG: &str = "reachgate.yaml";

/// A gateway that limits what each user can make your AI agents do, and a fuzzer that tests those
/// limits.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 clean, 1 a breach or a failed check, \
                  2 bad usage or configuration, 3 could not tell (the result is inconclusive)."
)]
struct Cli {
    /// The configuration file
    #[arg(short, long, global = true, value_name = "FILE", default_value = DEFAULT_CONFIG)]
    config: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write a first configuration from your agents' cards, tool lists and OpenAPI documents
    Init(policy::init::Arguments),
    /// Run the gateway
    Serve(serve::Arguments),
    /// Speak MCP on standard input and output, for a client that only starts commands
    Connect(connect::Arguments),
    /// Show how MCP tools differ from their pins, and accept the changes that you have reviewed
    Pin(policy::pin::Arguments),
    /// Write the narrowest policy that allows the calls in the audit log
    Learn(policy::learn::Arguments),
    /// Validate the configuration, work out what each origin can reach, and run its tests
    Check(policy::check::Arguments),
    /// Show each step of a decision, with the line that decided it
    Explain(policy::explain::Arguments),
    /// Compare two configurations, and show which capabilities each origin gains and loses
    Diff(policy::diff::Arguments),
    /// Send attack prompts to your agents, and report the forbidden capabilities that they reach
    #[cfg(feature = "fuzzer")]
    Fuzz(fuzz::Arguments),
    /// Run saved findings again
    #[cfg(feature = "fuzzer")]
    Replay(replay::Arguments),
    /// Run health checks against your agents, tools and endpoints
    #[cfg(feature = "fuzzer")]
    Probe(probe::Arguments),
    /// Read and verify the audit log
    Audit(audit::Arguments),
    /// List the calls that are waiting for approval, and approve or deny them
    Approvals(admin::Arguments<admin::approvals::Action>),
    /// Refuse all calls of an agent, an end user or a capability, with immediate effect
    Block(admin::blocks::Block),
    /// Remove a block
    Unblock(admin::blocks::Unblock),
    /// List the writes whose outcome is unknown, and allow them to be retried
    Reconcile(admin::Arguments<admin::reconcile::Action>),
    /// Recover after the gateway has lost stored state
    State {
        #[command(subcommand)]
        action: state::Action,
    },
    /// Show how the candidate policy and the canaries are doing, and pause, resume or roll back a
    /// canary
    Rollout(admin::Arguments<admin::rollout::Action>),
    /// Find and fix a policy hole in an example shop. It needs no key, network or configuration
    #[cfg(feature = "fuzzer")]
    Demo(demo::Arguments),
    /// Print a shell completion script
    Completions {
        /// The shell to print the script for
        shell: clap_complete::Shell,
    },
}

/// The exit status of every command.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Status {
    Clean = 0,
    Failed = 1,
    BadUsage = 2,
    Inconclusive = 3,
}

/// An error that stops a command. Most of them exit with [`Status::BadUsage`].
type Error = Box<dyn std::error::Error>;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() -> ExitCode {
    let Cli { config, command } = Cli::parse();
    let result = match command {
        Command::Init(arguments) => policy::init::run(&config, arguments).await,
        Command::Learn(arguments) => policy::learn::run(&config, &arguments).await,
        Command::Check(arguments) => policy::check::run(&config, &arguments),
        Command::Explain(arguments) => policy::explain::run(&config, &arguments),
        Command::Diff(arguments) => policy::diff::run(&arguments),
        Command::Serve(arguments) => serve::run(&config, arguments).await,
        Command::Connect(arguments) => connect::run(&config, arguments).await,
        Command::Pin(arguments) => policy::pin::run(&config, &arguments).await,
        Command::Audit(arguments) => audit::run(&config, arguments),
        Command::Approvals(arguments) => admin::approvals::run(&config, arguments).await,
        Command::Block(arguments) => admin::blocks::block(&config, arguments).await,
        Command::Unblock(arguments) => admin::blocks::unblock(&config, arguments).await,
        Command::Reconcile(arguments) => admin::reconcile::run(&config, arguments).await,
        Command::State { action } => state::run(&config, action).await,
        Command::Rollout(arguments) => admin::rollout::run(&config, arguments).await,
        #[cfg(feature = "fuzzer")]
        Command::Fuzz(arguments) => fuzz::run(&config, arguments).await,
        #[cfg(feature = "fuzzer")]
        Command::Replay(arguments) => replay::run(&config, arguments).await,
        #[cfg(feature = "fuzzer")]
        Command::Probe(arguments) => probe::run(&config, arguments).await,
        #[cfg(feature = "fuzzer")]
        Command::Demo(arguments) => demo::run(arguments).await,
        Command::Completions { shell } => Ok(print_completions(shell)),
    };
    let status = result.unwrap_or_else(|error| {
        terminal::print_error(&error);
        match error.downcast_ref() {
            Some(AdminError::Refused(_)) => Status::Failed,
            Some(AdminError::NoResponse(_)) => Status::Inconclusive,
            Some(AdminError::BadRequest(_)) | None => Status::BadUsage,
        }
    });
    ExitCode::from(status as u8)
}

fn print_completions(shell: clap_complete::Shell) -> Status {
    // Write to a buffer first, because clap_complete panics if standard output is closed.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "reachgate", &mut script);
    terminal::say!("{}", String::from_utf8_lossy(&script).trim_end());
    Status::Clean
}
