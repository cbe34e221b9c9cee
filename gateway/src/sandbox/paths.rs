//! Finds the gateway's own files in the arguments of a call.
//!
//! Landlock could keep a server from writing into them only by keeping it from making any file beside
//! them, such as its log. So the gateway refuses the calls that name them.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use percent_encoding::percent_decode_str;
use reachgate_core::json::Object;
use regex::Regex;
use serde_json::Value;

/// Each text with the name of one of the files is looked up on disk. A call with more is refused.
const MAX_LOOKUPS: usize = 100;

/// The files and folders from which the gateway reads its policy, its settings and its state.
#[derive(Clone, Default)]
pub(crate) struct OwnPaths(Vec<OwnPath>);

#[derive(Clone, PartialEq)]
struct OwnPath {
    parent: PathBuf,
    /// In lower case, since some file systems ignore case.
    name: String,
    is_folder: bool,
}

impl OwnPaths {
    /// Adds a path, and what it links to. It need not exist yet.
    pub(crate) fn add(&mut self, path: &Path, is_folder: bool) {
        for path in [std::path::absolute(path), path.canonicalize()].into_iter().flatten() {
            let Some((parent, name)) = path.parent().zip(path.file_name()) else { continue };
            let parent = parent.canonicalize().unwrap_or_else(|_| parent.to_owned());
            let own = OwnPath { parent, name: name.to_string_lossy().to_lowercase(), is_folder };
            if !self.0.contains(&own) {
                self.0.push(own);
            }
        }
    }

    /// Whether a server that runs in `cwd` could take any key or text in `args` for one of the paths.
    pub(crate) fn are_named_in(&self, args: &Object, cwd: &Path) -> bool {
        let mut lookups = 0;
        let mut is_own = |text: &str| {
            let text = percent_decode_str(text.trim()).decode_utf8_lossy();
            let lower = text.to_lowercase();
            self.0
                .iter()
                .filter(|own| lower.contains(&own.name))
                .any(|own| own.is_named_by(&text, cwd, &mut lookups))
        };
        args.iter().any(|(key, value)| is_own(key) || any_text(value, &mut is_own))
    }
}

fn any_text(value: &Value, test: &mut dyn FnMut(&str) -> bool) -> bool {
    match value {
        Value::String(text) => is_match(text, test),
        Value::Array(items) => items.iter().any(|item| any_text(item, test)),
        Value::Object(members) => {
            members.iter().any(|(key, item)| is_match(key, test) || any_text(item, test))
        }
        _ => false,
    }
}

/// Python servers read JSON in a string as that JSON, so the strings in it are tested too.
fn is_match(text: &str, test: &mut dyn FnMut(&str) -> bool) -> bool {
    static STRING: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(r#""([^"\\]|\\.)*""#).ok());
    let json = Some(text).filter(|it| it.trim_start().starts_with(['[', '{'])).unwrap_or("");
    let strings = STRING.iter().flat_map(|string| string.find_iter(json));
    test(text)
        || strings.flat_map(|it| serde_json::from_str::<String>(it.as_str())).any(|it| test(&it))
}

impl OwnPath {
    fn is_named_by(&self, text: &str, cwd: &Path, lookups: &mut usize) -> bool {
        let path = text.strip_prefix("file:").unwrap_or(text).trim_start_matches('~');
        let written: Vec<_> =
            path.split(['/', '\\']).filter(|it| !matches!(*it, "" | ".")).collect();
        let mut resolved = Vec::new();
        for part in &written {
            if *part == ".." {
                resolved.pop();
            } else {
                resolved.push(*part);
            }
        }
        // The system follows a link before it goes up, and many servers go up first.
        [written, resolved].iter().any(|parts| {
            let mut named =
                parts.iter().enumerate().filter(|(_, part)| part.to_lowercase() == self.name);
            named.any(|(position, name)| {
                let (before, rest) = parts.split_at(position);
                *lookups += 1;
                *lookups > MAX_LOOKUPS
                    || (self.may_have(name, rest.get(1).copied(), path.starts_with('/'))
                        && self.is_in(before, cwd))
            })
        })
    }

    /// A folder may have an everyday name such as `data`, which alone is not enough in a relative path.
    fn may_have(&self, name: &str, entry: Option<&str>, is_absolute: bool) -> bool {
        if !self.is_folder {
            return entry.is_none();
        }
        is_absolute
            || name.starts_with('.')
            || entry.is_some_and(|entry| self.parent.join(name).join(entry).exists())
    }

    /// A server may start from a folder of its own choice, even for an absolute path, so every folder
    /// that leads here is tried. A path through /proc or /dev/fd leads elsewhere for the server.
    fn is_in(&self, folders: &[&str], cwd: &Path) -> bool {
        let path: PathBuf = folders.iter().collect();
        let leads_here =
            |start: &Path| start.join(&path).canonicalize().is_ok_and(|it| it == self.parent);
        folders.iter().any(|it| matches!(*it, "proc" | "fd"))
            || self.parent.ancestors().chain([cwd]).any(leads_here)
    }
}

#[cfg(all(test, unix))]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_way_to_an_own_file_counts_and_a_namesake_elsewhere_does_not() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("app");
        for made in ["data/audit", "examples", "work"] {
            std::fs::create_dir_all(folder.join(made)).unwrap();
        }
        std::os::unix::fs::symlink(&folder, folder.join("work/up")).unwrap();
        let mut paths = OwnPaths::default();
        paths.add(&folder.join("gate.yaml"), false);
        paths.add(&folder.join("data"), true);
        let is_named = |value: Value| {
            paths.are_named_in(json!({"x": value}).as_object().unwrap(), &folder.join("work"))
        };
        let absolute = |name: &str| folder.join(name).display().to_string();
        for path in [
            "gate.yaml",
            " ./GATE.yaml/",
            "../gate.yaml",
            "app/gate.yaml",
            "/gate.yaml",
            "~/app/gate.yaml",
            "none/../gate.yaml",
            "gate.yaml/none/..",
            "up/gate.yaml",
            "up/../app/gate.yaml",
            "gate%2Eyaml",
            "/proc/self/cwd/gate.yaml",
            "data/audit/new",
            r#"["gate.yaml"]"#,
            &absolute("gate.yaml"),
            &absolute("data"),
            &format!("file://{}", absolute("data/new")),
        ] {
            assert!(is_named(json!([path])) && is_named(json!({path: 1})), "{path}");
        }
        for path in [
            "examples/gate.yaml",
            "gate.yaml.md",
            "Please edit gate.yaml",
            "data",
            "data/report.csv",
            "https://docs.example/gate.yaml",
            &absolute("examples/gate.yaml"),
            &absolute("work/data/audit"),
        ] {
            assert!(!is_named(json!(path)), "{path}");
        }
    }
}
