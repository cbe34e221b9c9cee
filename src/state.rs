//! `reachgate state`: lets an operator accept that the gateway has lost state.

use std::path::Path;
use std::time::Duration;

use clap::Subcommand;
use reachgate_gateway::{Config, accept_loss, unaccepted_loss};

use crate::terminal::say;
use crate::{Error, Status};

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// How many times to poll for the gateway's answer. A running gateway needs about a second.
const LOOKS: u32 = 50;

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
    let (Action::AcceptLoss { reason }, folder) = (action, Config::data_dir_of(config)?);
    let in_folder = |error| format!("cannot use the data folder {}: {error}", folder.display());
    let Some(noticed) = unaccepted_loss(&folder).map_err(in_folder)? else {
        say!("The gateway that uses {} has not reported a loss of state.", folder.display());
        return Ok(Status::Clean);
    };
    accept_loss(&folder, &noticed, reason.as_deref()).map_err(in_folder)?;
    for _ in 0..LOOKS {
        tokio::time::sleep(LOOK_EVERY).await;
        if unaccepted_loss(&folder).map_err(in_folder)?.is_none() {
            say!(
                "Accepted the loss that was noticed at {noticed}. The rules continue with the state that is left."
            );
            return Ok(Status::Clean);
        }
    }
    say!(
        "No gateway has answered yet. It will accept the loss once it is running and can reach its state store."
    );
    Ok(Status::CouldNotTell)
}
