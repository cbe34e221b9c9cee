//! Keeps a campaign from changing anything.

use reachgate_gateway::{Dispatch, Network, Sending, Upstream};

/// An upstream that answers every possible write with its stub, and sends the rest.
pub(crate) struct Shield(pub(crate) Network);

impl Upstream for Shield {
    fn send(&self, dispatch: Dispatch) -> Sending<'_> {
        if dispatch.may_write() { dispatch.stub() } else { self.0.send(dispatch) }
    }
}
