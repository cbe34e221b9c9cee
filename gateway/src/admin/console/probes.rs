//! `/api/probes`: the recent results of each probe.

use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::{ActionError, AdminRequest};
use crate::probe_history::History;
use crate::settings::Storage;

/// The number of results that are returned for each probe and region.
const MAX_RESULTS: usize = 50;

impl AdminRequest {
    pub(super) async fn list_probes(&self) -> Result<Value, ActionError> {
        let runtime = Handle::current();
        let read = self.read_log(move |deployment| {
            let redis = match &deployment.settings.storage {
                Storage::Redis(redis) => Some(redis.servers.clone()),
                Storage::Memory | Storage::Journal => None,
            };
            let history = History { folder: deployment.settings.data_dir.join("probes"), redis };
            // It reads files too, which must not hold up the threads that serve calls.
            let (series, warning) = runtime.block_on(history.recent(MAX_RESULTS));
            let probes = series.into_iter().map(
                |((name, region), results)| json!({"name": name, "region": region, "results": results}),
            );
            Ok(json!({"probes": probes.collect::<Vec<_>>(), "warning": warning}))
        });
        read.await
    }
}
