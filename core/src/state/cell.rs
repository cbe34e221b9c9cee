//! What can be kept under a key. The JSON form of these types is the stored format.

use serde::{Deserialize, Serialize};

use super::blocks::Blocks;
use super::calls::{AttachedCalls, OpenCallCell};
use super::contexts::PastContexts;
use super::inquiries::{Answer, Inquiries};
use super::paths::Paths;
use super::{
    Approval, ApprovalRequest, BreakerState, Holds, HostedCall, Key, Lease, Loss, McpSession,
    Owner, Pin, PriorSuccess, PublishedPolicy, Rollout, TaskHistory, TaskValues, VersionState,
    Window,
};
use crate::id::{Name, Time};
use crate::state::Pool;

/// A cell that holds a list uses one unit of its origin's quota for every this many items.
const ITEMS_PER_UNIT: usize = 16;

/// A cell, with its expiry and the account that it is charged to.
#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    /// The name of the account that the cell counts against.
    #[serde(rename = "origin")]
    pub account: Name,
    pub expires: Time,
    pub cell: Cell,
}

impl Entry {
    pub fn pool(&self, key: Key) -> Pool {
        match &self.cell {
            Cell::OpenCallCell(opened) => opened.pool(),
            _ => key.namespace.pool(),
        }
    }

    /// Merges two entries. Counts and holds add up. For any other kind, the one that expires later
    /// wins.
    pub(super) fn merge(self, other: Self) -> Self {
        let (earlier, mut later) =
            if self.expires < other.expires { (self, other) } else { (other, self) };
        match (earlier.cell, &mut later.cell) {
            (Cell::Window(more), Cell::Window(window)) => window.merge(*more),
            (Cell::Holds(more), Cell::Holds(holds)) => holds.0.extend(more.0),
            _ => {}
        }
        later
    }
}

/// One of the types that a cell can hold.
pub trait CellContent: Sized {
    fn from_cell_ref(cell: &Cell) -> Option<&Self>;
    fn from_cell_mut(cell: &mut Cell) -> Option<&mut Self>;
    fn from_cell(cell: Cell) -> Option<Self>;
    fn into_cell(self) -> Cell;
    /// When the content expires.
    fn expires(&self) -> Time;
}

/// Defines [`Cell`] from each content type, its tag in the stored format, and its expiry.
macro_rules! cells {
    ($($name:ident as $tag:literal: $expires:expr,)*) => {
        #[derive(Clone, Serialize, Deserialize)]
        pub enum Cell {
            $(#[serde(rename = $tag)] $name(Box<$name>),)*
        }

        impl CellContent for Cell {
            fn from_cell_ref(cell: &Cell) -> Option<&Self> {
                Some(cell)
            }

            fn from_cell_mut(cell: &mut Cell) -> Option<&mut Self> {
                Some(cell)
            }

            fn from_cell(cell: Cell) -> Option<Self> {
                Some(cell)
            }

            fn into_cell(self) -> Cell {
                self
            }

            fn expires(&self) -> Time {
                match self {
                    $(Self::$name(content) => content.expires(),)*
                }
            }
        }

        $(impl CellContent for $name {
            fn from_cell_ref(cell: &Cell) -> Option<&Self> {
                if let Cell::$name(content) = cell { Some(content) } else { None }
            }

            fn from_cell_mut(cell: &mut Cell) -> Option<&mut Self> {
                if let Cell::$name(content) = cell { Some(content) } else { None }
            }

            fn from_cell(cell: Cell) -> Option<Self> {
                if let Cell::$name(content) = cell { Some(*content) } else { None }
            }

            fn into_cell(self) -> Cell {
                Cell::$name(Box::new(self))
            }

            fn expires(&self) -> Time {
                let expires: fn(&Self) -> Time = $expires;
                expires(self)
            }
        })*
    };
}

cells! {
    OpenCallCell as "opened": |opened| opened.closes,
    AttachedCalls as "attached": |attached| attached.until,
    HostedCall as "hosted": HostedCall::kept_until,
    Lease as "lease": |lease| lease.until,
    Owner as "owner": |owner| owner.until,
    Paths as "paths": |_| Time::NEVER,
    Window as "window": Window::last_expiry,
    Holds as "holds": Holds::last_expiry,
    PriorSuccess as "permit": |permit| permit.until,
    VersionState as "version": |version| version.kept_until,
    BreakerState as "streak": |streak| streak.kept_until,
    Approval as "approval": |approval| approval.expires,
    ApprovalRequest as "request": |request| request.expires,
    Blocks as "blocks": |_| Time::NEVER,
    TaskHistory as "trail": |trail| trail.until,
    TaskValues as "values": |values| values.until,
    Pin as "pin": |pin| pin.until,
    Rollout as "rollout": |_| Time::NEVER,
    PublishedPolicy as "published": |published| published.until,
    PastContexts as "past_contexts": |_| Time::NEVER,
    Inquiries as "inquiries": Inquiries::last_expiry,
    Answer as "answer": |answer| answer.until,
    McpSession as "mcp_session": |session| session.until,
    Loss as "loss": |_| Time::NEVER,
}

impl Cell {
    /// How many units of quota the cell uses.
    pub fn weight(&self) -> usize {
        match self {
            Self::TaskValues(values) => values.weight(),
            _ => self.item_count().div_ceil(ITEMS_PER_UNIT),
        }
    }

    /// Whether one more item would use another unit of quota.
    pub(super) fn is_full(&self) -> bool {
        self.item_count().is_multiple_of(ITEMS_PER_UNIT)
    }

    fn item_count(&self) -> usize {
        match self {
            Self::Window(window) => window.len(),
            Self::Holds(holds) => holds.0.len(),
            _ => 1,
        }
    }
}
