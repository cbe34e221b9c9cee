//! Remembers when the gateway has asked each MCP server for its tools, and how that went.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use reachgate_core::fast_hash::FastMap;
use reachgate_core::id::Name;
use reachgate_core::keys::sha256;

/// How long an answer counts, for the tool about which the gateway asked.
const INTERVAL: Duration = Duration::from_secs(10);
/// A caller can name any number of unknown tools, so a server is asked only this often in an interval.
const MAX_REQUESTS: usize = 20;

#[derive(Default)]
pub(crate) struct ToolListings(Mutex<FastMap<Name, Listing>>);

/// A server's answer to `tools/list`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Answer {
    List,
    /// The server has no schemas to wait for.
    NoList,
    Failure,
}

struct Listing {
    answer: Answer,
    time: Instant,
    /// The digests of the tools for which a list was fetched lately.
    asked: Vec<([u8; 32], Instant)>,
}

/// What is known about a tool that the lists so far do not describe.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Knowledge {
    /// A new list would say no more.
    Current,
    Outdated,
    /// It is outdated, and the server must not be asked again yet.
    Unavailable,
}

impl ToolListings {
    pub(crate) fn has_answered(&self, agent: &str) -> bool {
        self.0.lock().get(agent).is_some_and(|listing| listing.answer != Answer::Failure)
    }

    pub(crate) fn knowledge_of(&self, agent: &str, tool: &str) -> Knowledge {
        let mut listings = self.0.lock();
        let Some(listing) = listings.get_mut(agent).filter(|it| it.time.elapsed() < INTERVAL)
        else {
            return Knowledge::Outdated;
        };
        listing.asked.retain(|(_, time)| time.elapsed() < INTERVAL);
        match listing.answer {
            Answer::NoList => Knowledge::Current,
            Answer::Failure => Knowledge::Unavailable,
            Answer::List => {
                let tool = sha256(tool);
                if listing.asked.iter().any(|(known, _)| *known == tool) {
                    Knowledge::Current
                } else if listing.asked.len() < MAX_REQUESTS {
                    Knowledge::Outdated
                } else {
                    Knowledge::Unavailable
                }
            }
        }
    }

    /// `tool` is the one that the gateway wanted to know about, if any.
    pub(crate) fn note(&self, agent: &Name, tool: Option<&str>, answer: Answer) {
        let (mut listings, time) = (self.0.lock(), Instant::now());
        let mut asked = listings.remove(agent).map(|it| it.asked).unwrap_or_default();
        asked.retain(|(_, time)| time.elapsed() < INTERVAL);
        asked.extend(tool.filter(|_| answer == Answer::List).map(|tool| (sha256(tool), time)));
        listings.insert(agent.clone(), Listing { answer, time, asked });
    }
}
