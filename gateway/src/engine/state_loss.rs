//! Reports a loss of state to the operator, and lets them accept it.
//!
//! It works through two files in `data_dir`, so that it needs no admin API.

use std::path::Path;
use std::{fs, io};

use reachgate_core::id::Time;
use reachgate_core::record::{Outcome, Record};
use reachgate_core::state::Change;

use super::Engine;
use crate::store::{back_up_blocks, backed_up_blocks};

/// This file exists while a loss has not been accepted. It holds the time of the loss.
const LOST_FILE: &str = "state.lost";
/// This file accepts a loss. It holds the time of the loss, and then the operator's reason.
const ACCEPTED_FILE: &str = "state.accepted";

/// The time at which the gateway that uses `data_dir` noticed a loss that is not yet accepted.
pub fn unaccepted_loss(data_dir: &Path) -> io::Result<Option<String>> {
    match fs::read_to_string(data_dir.join(LOST_FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(|time| Some(time.trim().to_owned())),
    }
}

/// Accepts the loss that was noticed at the given time. The gateway acts on that within a second,
/// or when it next starts.
pub fn accept_loss(data_dir: &Path, noticed: &str, reason: Option<&str>) -> io::Result<()> {
    let temp_path = data_dir.join(ACCEPTED_FILE).with_extension("accepting");
    fs::write(&temp_path, format!("{noticed}\n{}", reason.unwrap_or("")))?;
    fs::rename(temp_path, data_dir.join(ACCEPTED_FILE))
}

impl Engine {
    /// Backs up the blocks, reports a loss, and applies the operator's acceptance of it.
    pub(crate) async fn check_for_loss(&self, reported: &mut Option<Time>) -> io::Result<()> {
        let deployment = self.deployment();
        let read =
            self.store.read(|state, now| (state.unaccepted_loss(now), state.blocks(now).to_vec()));
        // An outage has been logged already.
        let Ok((mut loss, mut blocks)) = read.await else { return Ok(()) };
        let folder = &deployment.settings.data_dir;
        if loss.is_some() && unaccepted_loss(folder)?.is_none() {
            // The replica that noticed the loss may not have had the latest blocks yet.
            let mut missing = backed_up_blocks(folder);
            missing.retain(|block| blocks.iter().all(|known| known.target != block.target));
            let restore = missing
                .iter()
                .map(|block| Change::set_block(block.target.clone(), Some(block.clone())));
            if self.store.submit(restore.collect()).wait().await.is_err() {
                return Ok(());
            }
            blocks.append(&mut missing);
        }
        back_up_blocks(folder, &blocks)?;
        if let Ok(acceptance) = fs::read_to_string(folder.join(ACCEPTED_FILE)) {
            let (time, reason) = acceptance.split_once('\n').unwrap_or((&acceptance, ""));
            if let Some(noticed) = loss.take_if(|noticed| noticed.rfc3339() == time) {
                let record = Record {
                    outcome: Outcome::Succeeded,
                    result: Some(format!("the loss of state that was noticed at {time}")),
                    ..self.action_record(
                        &deployment,
                        "local",
                        "accept loss",
                        Some(reason).filter(|it| !it.is_empty()),
                    )
                };
                self.log.make_durable(self.record(&deployment, &record)?).await?;
                if self.store.submit(vec![Change::accept_loss(noticed)]).wait().await.is_err() {
                    return Ok(());
                }
                tracing::info!("the loss of state has been accepted");
            }
            fs::remove_file(folder.join(ACCEPTED_FILE))?;
        }
        let noticed = loss.map(Time::rfc3339);
        let written = match &noticed {
            _ if noticed == unaccepted_loss(folder)? => Ok(()),
            None => fs::remove_file(folder.join(LOST_FILE)),
            Some(noticed) => fs::write(folder.join(LOST_FILE), format!("{noticed}\n")),
        };
        if std::mem::replace(reported, loss) != loss && loss.is_some() {
            tracing::error!(
                "the state has been lost, or set back to an earlier time. Calls that a rule \
                 counts are refused until you run `reachgate state accept-loss`"
            );
        }
        written
    }
}
