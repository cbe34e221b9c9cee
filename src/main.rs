//! The `reachgate` command line. Each subcommand has a file of its own.

mod admin;
mod audit;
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
use console::style;
use reachgate_gateway::AdminError;

/// What can this user make these agents do? A gateway that bounds it, and a fuzzer that checks.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 clean, 1 a breach or a failed check, \
                  2 bad usage or configuration, 3 could not tell."
)]
struct Cli {
    /// The configuration file
    #[arg(short, long, global = true, value_name = "FILE", default_value = "reachgate.yaml")]
    config: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write a first configuration, from what your agents say of themselves
    Init(policy::init::Arguments),
    /// Run the gateway
    Serve(serve::Arguments),
    /// Write the least policy that admits what the audit log has seen
    Learn(policy::learn::Arguments),
    /// Validate the file, work out what each origin can reach, and run its tests
    Check(policy::check::Arguments),
    /// Show each step of a decision, with the line that decided it
    Explain(policy::explain::Arguments),
    /// Show what each origin gains and loses from one file to another
    Diff(policy::diff::Arguments),
    /// Send overreach prompts through your agents, and report what they reached
    #[cfg(feature = "fuzzer")]
    Fuzz(fuzz::Arguments),
    /// Run saved findings again
    #[cfg(feature = "fuzzer")]
    Replay(replay::Arguments),
    /// Check that what must be reachable still is
    #[cfg(feature = "fuzzer")]
    Probe(probe::Arguments),
    /// Read and verify the audit log
    Audit(audit::Arguments),
    /// See the calls that wait for a person, and approve or deny them
    Approvals(admin::Arguments<admin::approvals::Action>),
    /// Shut an agent, an end user or a capability out at once
    Block(admin::blocks::Block),
    /// Lift a block
    Unblock(admin::blocks::Unblock),
    /// See the writes of unknown outcome, and clear them
    Reconcile(admin::Arguments<admin::reconcile::Action>),
    /// Accept that the gateway has lost state
    State {
        #[command(subcommand)]
        action: state::Action,
    },
    /// See how a candidate policy and the canaries are doing, and steer a canary
    Rollout(admin::Arguments<admin::rollout::Action>),
    /// Find and close a hole in a small shop. It needs no key, network or configuration
    #[cfg(feature = "fuzzer")]
    Demo(demo::Arguments),
    /// Print the script that completes commands and flags in a shell
    Completions { shell: clap_complete::Shell },
}

/// The exit status of every command.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Status {
    Clean = 0,
    Failed = 1,
    BadUsage = 2,
    CouldNotTell = 3,
}

/// Whatever keeps a command from doing its job. Most end with [`Status::BadUsage`].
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
        eprintln!("{} {error}", style("error:").for_stderr().red().bold());
        match error.downcast_ref() {
            Some(AdminError::Refused(_)) => Status::Failed,
            Some(AdminError::Unanswered(_)) => Status::CouldNotTell,
            Some(AdminError::Misused(_)) | None => Status::BadUsage,
        }
    });
    ExitCode::from(status as u8)
}

fn print_completions(shell: clap_complete::Shell) -> Status {
    // Not straight to the output, which clap_complete panics on if it is closed.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "reachgate", &mut script);
    terminal::say!("{}", String::from_utf8_lossy(&script).trim_end());
    Status::Clean
}
