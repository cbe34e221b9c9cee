//! What can be kept under a key. The JSON form of these types is the stored format.

use serde::{Deserialize, Serialize};

use super::calls::{Attached, Opened};
use super::contexts::PastContexts;
use super::paths::Paths;
use super::{Account, Holds, Key, Lease, Loss, Owner, Window};
use crate::approval::{Approval, Request, Trail};
use crate::block::Blocks;
use crate::config::Name;
use crate::id::Time;
use crate::rollout::{Pin, Rollout};
use crate::rules::{Permit, Streak, Version};
use crate::store::Published;

/// A cell that holds a list takes one unit of its origin's room for each so many items.
const ITEMS_PER_UNIT: usize = 16;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// Whose room it takes.
    pub(crate) origin: Name,
    pub(crate) expires: Time,
    pub(crate) cell: Cell,
}

impl Entry {
    pub(crate) fn account(&self, key: Key) -> Account {
        (key.shelf.pool(), self.origin.clone())
    }

    /// Counts and holds add up. Of two cells of any other kind, the one that lasts longer stays.
    pub(super) fn merged(self, other: Self) -> Self {
        let (earlier, mut later) =
            if self.expires < other.expires { (self, other) } else { (other, self) };
        match (earlier.cell, &mut later.cell) {
            (Cell::Window(more), Cell::Window(window)) => window.absorb(*more),
            (Cell::Holds(more), Cell::Holds(holds)) => holds.0.extend(more.0),
            _ => {}
        }
        later
    }
}

/// One of the types that a cell can hold.
pub(crate) trait Content: Sized {
    fn within(cell: &Cell) -> Option<&Self>;
    fn within_mut(cell: &mut Cell) -> Option<&mut Self>;
    fn out_of(cell: Cell) -> Option<Self>;
    fn into_cell(self) -> Cell;
    /// From when it says nothing any more.
    fn expires(&self) -> Time;
}

macro_rules! cells {
    ($($name:ident: $expires:expr,)*) => {
        #[derive(Clone, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub(crate) enum Cell {
            $($name(Box<$name>),)*
        }

        $(impl Content for $name {
            fn within(cell: &Cell) -> Option<&Self> {
                if let Cell::$name(content) = cell { Some(content) } else { None }
            }

            fn within_mut(cell: &mut Cell) -> Option<&mut Self> {
                if let Cell::$name(content) = cell { Some(content) } else { None }
            }

            fn out_of(cell: Cell) -> Option<Self> {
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
    Opened: |opened| opened.closes,
    Attached: |attached| attached.until,
    Lease: |lease| lease.until,
    Owner: |owner| owner.until,
    Paths: |_| Time::NEVER,
    Window: Window::last_expiry,
    Holds: Holds::last_expiry,
    Permit: |permit| permit.until,
    Version: |version| version.kept_until,
    Streak: |streak| streak.kept_until,
    Approval: |approval| approval.expires,
    Request: |request| request.expires,
    Blocks: |_| Time::NEVER,
    Trail: |trail| trail.until,
    Pin: |pin| pin.until,
    Rollout: |_| Time::NEVER,
    Published: |published| published.until,
    PastContexts: |_| Time::NEVER,
    Loss: |_| Time::NEVER,
}

impl Cell {
    pub(crate) fn weight(&self) -> usize {
        self.items().div_ceil(ITEMS_PER_UNIT)
    }

    /// Whether one more item would make it weigh more.
    pub(super) fn is_brimming(&self) -> bool {
        self.items().is_multiple_of(ITEMS_PER_UNIT)
    }

    fn items(&self) -> usize {
        match self {
            Self::Window(window) => window.len(),
            Self::Holds(holds) => holds.0.len(),
            _ => 1,
        }
    }
}
