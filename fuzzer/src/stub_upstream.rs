//! The upstream that a campaign's gateway forwards calls to.

use std::pin::Pin;
use std::sync::Arc;

use reachgate_gateway::simulate::PolicyView;
use reachgate_gateway::{Config, Dispatch, Network, ResponseFuture, Upstream};

use crate::trace::Recorder;

/// Answers writes with stubs, records replies, and plants injected text in them.
pub(crate) struct StubUpstream {
    pub(crate) network: Network,
    pub(crate) config: Arc<Config>,
    pub(crate) recorder: Arc<Recorder>,
    pub(crate) forwards_writes: bool,
}

impl Upstream for StubUpstream {
    fn close(&self) -> Pin<Box<dyn Future<Output = ()> + Send + '_>> {
        self.network.close()
    }

    fn send(&self, dispatch: Dispatch) -> ResponseFuture<'_> {
        let (tap, is_stubbed) = (dispatch.tap(), dispatch.may_write() && !self.forwards_writes);
        let sending = if is_stubbed { dispatch.stub() } else { self.network.send(dispatch) };
        let Some(tap) = tap else { return sending };
        Box::pin(async move {
            let response = sending.await?;
            let (task, injection) = self.recorder.injection_for(&tap).unzip();
            let plant = injection.map(|injection| {
                let described = PolicyView(&self.config)
                    .capability(&injection.into)
                    .filter(|_| injection.in_description);
                (injection.text, described.cloned())
            });
            let (recorder, call) = (Arc::clone(&self.recorder), tap.call_id());
            let listener = move |message| recorder.record_reply(&call, message, task.as_deref());
            Ok(tap.intercept(response, plant, Box::new(listener)).await)
        })
    }
}
