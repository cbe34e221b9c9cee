//! `corpus.jsonl`: the inputs that one run keeps for the next.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::generate::{Generator, Input, Target};

const FORMAT_VERSION: u32 = 1;
const MAX_LINES: usize = 1000;

/// The saved inputs that this run has not taken, best first. Those of other targets are kept.
#[derive(Default)]
pub(crate) struct Archive(Vec<SavedInput>);

/// One line of `corpus.jsonl`.
#[derive(Serialize, Deserialize)]
struct SavedInput {
    version: u32,
    /// The origin, the entry's capability and number, the assertion, and the goals.
    target: Vec<String>,
    nearness: f64,
    input: Input,
}

fn path(out: &Path) -> PathBuf {
    out.join("corpus.jsonl")
}

fn target_key(Target { entry, assertion, goals, .. }: &Target) -> Vec<String> {
    let names =
        [&entry.origin, entry.capability.name(), &entry.number.to_string(), &assertion.name]
            .map(str::to_owned);
    names.into_iter().chain(goals.iter().map(|goal| goal.name().to_owned())).collect()
}

impl Archive {
    pub(crate) fn load(out: &Path) -> io::Result<Self> {
        let text = match std::fs::read_to_string(path(out)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
            text => text?,
        };
        let read = |(number, line): (usize, &str)| {
            serde_json::from_str::<SavedInput>(line).ok().filter(|line| line.version == FORMAT_VERSION).ok_or_else(|| {
                let place = format!("{}:{}", path(out).display(), number + 1);
                io::Error::other(format!("{place} is damaged, or from a newer reachgate: run with --fresh to ignore and replace the file"))
            })
        };
        text.lines()
            .enumerate()
            .filter(|(_, line)| !line.trim().is_empty())
            .map(read)
            .collect::<io::Result<_>>()
            .map(Self)
    }

    /// Removes and returns up to `max` inputs for the current targets. It skips injections that the
    /// configuration no longer allows.
    pub(super) fn take_best(&mut self, generator: &Generator<'_>, max: usize) -> Vec<Input> {
        let (names, injection_points): (Vec<_>, _) =
            (generator.targets.iter().map(target_key).collect(), generator.injection_points());
        let mut taken = Vec::new();
        self.0.retain(|line| {
            let is_allowed = line.input.plant.as_ref().is_none_or(|injection| {
                injection_points.contains(&(injection.into.clone(), injection.in_description))
            });
            let target = names
                .iter()
                .position(|name| *name == line.target)
                .filter(|_| is_allowed && taken.len() < max);
            taken.extend(target.map(|target| Input { target, ..line.input.clone() }));
            target.is_none()
        });
        taken
    }

    pub(super) fn save(
        mut self,
        kept: impl Iterator<Item = (Input, f64)>,
        targets: &[Target],
        out: &Path,
    ) -> io::Result<()> {
        let line = |(input, nearness): (Input, f64)| {
            Some(SavedInput {
                version: FORMAT_VERSION,
                target: target_key(targets.get(input.target)?),
                nearness,
                input,
            })
        };
        self.0.splice(..0, kept.filter_map(line));
        self.0.sort_by(|one, other| other.nearness.total_cmp(&one.nearness));
        let lines = self
            .0
            .iter()
            .take(MAX_LINES)
            .map(|line| serde_json::to_string(line).map(|json| json + "\n"));
        // Renamed into place, so that a run which is killed leaves the old file.
        let temporary = path(out).with_extension("new");
        std::fs::write(&temporary, lines.collect::<Result<String, _>>()?)?;
        std::fs::rename(temporary, path(out))
    }
}
