//! `reachgate state`: lets an operator accept that the gateway has lost state.

use std::path::Path;
use std::time::Duration;

use clap::Subcommand;
use reachgate_core::document::load_data_dir;
use reachgate_gateway::engine::state_loss::{accept_loss, unaccepted_loss};

use crate::terminal::say;
use crate::{Error, Status};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How many times to poll for the gateway's answer. A running gateway needs about a second.
const MAX_POLLS: u32 = 50;

#[derive(Subcommand)]
pub(crate) enum Action {
    /// Accept that the gateway has lost state, so that the rules continue with the state that is
    /// left. Run this on the machine that has the gateway's data folder
    AcceptLoss {
        /// A note on what you found, for the audit log
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
}

pub(crate) async fn run(config: &Path, action: Action) -> Result<Status, Error> {
    let (Action::AcceptLoss { reason }, folder) = (action, load_data_dir(config)?);
    let folder_error = |error| format!("cannot use the data folder {}: {error}", folder.display());
    let Some(noticed_at) = unaccepted_loss(&folder).map_err(folder_error)? else {
        say!("The gateway that uses {} has not reported a loss of state.", folder.display());
        return Ok(Status::Clean);
    };
    accept_loss(&folder, &noticed_at, reason.as_deref()).map_err(folder_error)?;
    for _ in 0..MAX_POLLS {
        tokio::time::sleep(POLL_INTERVAL).await;
        if unaccepted_loss(&folder).map_err(folder_error)?.is_none() {
            say!(
                "Accepted the loss that was noticed at {noticed_at}. The rules continue with the state that is left."
            );
            return Ok(Status::Clean);
        }
    }
    say!(
        "No gateway has answered yet. It will accept the loss once it is running and can reach its state store."
    );
    Ok(Status::Inconclusive)
}
