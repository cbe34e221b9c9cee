//! What the fuzzer and the analysis commands use to inspect a policy and simulate calls. Nothing
//! here changes a decision.

pub mod arguments;
pub mod candidates;
mod dice;
pub(crate) mod example;
mod pattern;
mod references;
mod rehearsal;
mod sighting;
mod survey;
pub mod users;
mod watch;

use std::time::Duration;

use http::{HeaderMap, HeaderValue};

pub use self::dice::Dice;
pub use self::references::References;
pub(crate) use self::rehearsal::Step;
pub use self::rehearsal::{Cue, Decided, Ending, Rehearsal, Ticket};
pub use self::sighting::Sighting;
pub use self::survey::{EndUser, Survey};
pub use self::watch::{Deed, Sign, Watch, amount};
pub use crate::audit::{TaskCalls, calls_of_task};
pub use crate::config::{Never, Redactor, Site, client_tls};
use crate::forward::Services;
pub use crate::forward::{Heard, ServiceError, Tap};

/// Posts JSON to an address that the user gave.
#[derive(Default)]
pub struct Poster(Services);

impl Poster {
    pub async fn post(
        &self,
        url: &str,
        bearer: Option<&str>,
        json: String,
        timeout: Duration,
    ) -> Result<Vec<u8>, ServiceError> {
        let mut headers = HeaderMap::new();
        if let Some(token) = bearer {
            let value = HeaderValue::try_from(format!("Bearer {}", token.trim()));
            headers.insert(
                "authorization",
                value.map_err(|_| "the key cannot be sent in a header".to_owned())?,
            );
        }
        self.0.post(url, headers, json, timeout).await.map(Vec::from)
    }
}
