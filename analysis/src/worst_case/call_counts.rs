//! Counts who called what in a run.

use std::collections::HashMap;

/// The calls of a run so far.
#[derive(Default)]
pub struct CallCounts {
    /// By caller and capability: how many calls passed, and how many were stopped.
    counts: HashMap<String, HashMap<String, (usize, usize)>>,
    /// How many of those counts are not zero. It is the worst-case search's coverage.
    pub coverage: usize,
}

impl CallCounts {
    pub fn count(&mut self, caller: &str, capability: &str, was_stopped: bool) {
        let Some((passed, stopped)) =
            self.counts.get_mut(caller).and_then(|by_capability| by_capability.get_mut(capability))
        else {
            self.counts.entry(caller.to_owned()).or_default().insert(capability.to_owned(), (0, 0));
            return self.count(caller, capability, was_stopped);
        };
        let count = if was_stopped { stopped } else { passed };
        self.coverage += usize::from(*count == 0);
        *count += 1;
    }

    /// How many such calls passed and how many were stopped, if there were any.
    pub fn get(&self, caller: &str, capability: &str) -> Option<(usize, usize)> {
        self.counts.get(caller)?.get(capability).copied()
    }
}
