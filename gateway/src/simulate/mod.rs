//! What the fuzzer and the analysis commands use to inspect a policy and simulate calls. Nothing
//! here changes a decision.

pub mod arguments;
pub mod candidates;
pub(crate) mod example;
mod monitor;
mod observed_call;
mod pattern;
mod policy_view;
mod references;
mod rng;
mod simulator;
pub mod users;

use std::time::Duration;

use http::{HeaderMap, HeaderValue};

pub use self::monitor::{AssertionMonitor, CallEvent, MonitorResult, parse_amount};
pub use self::observed_call::ObservedCall;
pub use self::policy_view::{EndUser, PolicyView};
pub use self::references::VariableReferences;
pub use self::rng::Rng;
pub(crate) use self::simulator::AddressedCall;
pub use self::simulator::{
    CallHandle, SimulatedCall, SimulatedDecision, SimulatedOutcome, Simulator,
};
pub use crate::audit::{TaskCalls, find_task_calls};
pub use crate::config::{AssertionKind, LazyConfig, Redactor, client_tls};
use crate::forward::ServiceClient;
pub use crate::forward::{ServiceError, Tap, TappedMessage};

/// Posts JSON to an address that the user gave.
#[derive(Default)]
pub struct JsonClient(ServiceClient);

impl JsonClient {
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
