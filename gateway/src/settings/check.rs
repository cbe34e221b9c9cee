//! Checks the file's addresses, credentials and programs on a machine that may lack some of them.

use std::path::Path;

use reachgate_core::document::{Document, Variables};
use reachgate_core::yaml::{Diagnostic, Node};

use super::Deployment;

/// Stands for an address that only the real deployment has. The `.invalid` domain never resolves.
const PLACEHOLDER_URL: &str = "https://offline.invalid";

/// What [`check_settings`] found in settings that have no error.
pub struct SettingsCheck {
    /// The location and key of each value that could not be checked, because a key file or a
    /// program is not on this machine.
    pub unchecked: Vec<(String, String)>,
    pub rules_without_approvers: Vec<String>,
}

/// Checks the settings in `document`, as far as this machine allows.
pub fn check_settings(document: &Document) -> Result<SettingsCheck, Diagnostic> {
    // The settings do not depend on these sections, which can be slow to compile.
    let mut root = document
        .sections(|key| !["grants", "cedar", "assert_never", "fuzz", "tests"].contains(&key))?;
    let mut placeholders = Placeholders {
        variables: &document.variables,
        folder: document.folder(),
        count: 0,
        unchecked: Vec::new(),
    };
    placeholders.fill(&mut root, "")?;
    // A `certificate` needs `tls.client_ca`, which may just have been left out.
    if root.get("tls").is_none_or(|tls| tls.get("client_ca").is_none())
        && !placeholders.unchecked.is_empty()
    {
        for (_, agent) in root.get_mut("agents").into_iter().flat_map(Node::entries_mut) {
            if let Some(auth) =
                agent.get_mut("auth").filter(|auth| auth.get("certificate").is_some())
            {
                auth.retain(|key, _| key != "certificate");
                auth.set("token", &placeholders.placeholder_for("token"));
            }
        }
    }
    let deployment = Deployment::read(&Document { root, ..document.clone() })?;
    Ok(SettingsCheck {
        unchecked: placeholders.unchecked,
        rules_without_approvers: deployment.rules_without_approvers().map(str::to_owned).collect(),
    })
}

/// Substitutes harmless placeholders for values that only the real deployment has.
struct Placeholders<'a> {
    variables: &'a Variables,
    folder: &'a Path,
    count: usize,
    unchecked: Vec<(String, String)>,
}

impl Placeholders<'_> {
    fn fill(&mut self, node: &mut Node, key: &str) -> Result<(), Diagnostic> {
        // Under these keys the operator chooses the names, so `tls` or `command` is not a setting.
        let has_user_keys =
            ["agents", "capabilities", "operators", "headers", "env"].contains(&key);
        if !has_user_keys && let Some(tls) = node.get("tls") {
            let files = tls.fields(&["cert", "key", "ca", "client_ca"]).and(tls.entries())?;
            if let Some((key, _)) = files.iter().find(|(_, file)| self.is_missing_file(file)) {
                self.unchecked.push((tls.location().to_string(), format!("tls.{}", key.name)));
                node.retain(|key, _| key != "tls");
            }
        }
        if !has_user_keys
            && let Some(jwks) = node.get("jwks").filter(|jwks| {
                jwks.text().is_ok_and(|text| !text.contains("://")) && self.is_missing_file(jwks)
            })
        {
            self.unchecked.push((jwks.location().to_string(), "jwks".to_owned()));
            node.set("jwks", PLACEHOLDER_URL);
        }
        if !has_user_keys
            && let Some(command) = node.get("command").filter(|command| {
                !super::Program::is_installed(command, node.get("env"), self.folder)
            })
        {
            self.unchecked.push((command.location().to_string(), "command".to_owned()));
            node.retain(|key, _| !["command", "env", "sandbox", "cwd"].contains(&key));
            node.set("url", PLACEHOLDER_URL);
            if node.get("protocol").is_none() {
                node.set("protocol", "mcp");
            }
        }
        if node.entries().is_ok() {
            let mut entries =
                node.entries_mut().filter(|(name, _)| has_user_keys || *name != "capabilities");
            return entries.try_for_each(|(name, node)| {
                self.fill(node, if has_user_keys { "" } else { name })
            });
        }
        if node.text().is_ok() {
            node.edit_text(&mut |text, _| {
                if self.variables.has_unset_reference(text) {
                    // Keep the reference as text, so that two uses of a variable stay equal.
                    *text = match key {
                        "issuer" | "subject_prefix" => text.replace("${", "$${"),
                        _ => self.placeholder_for(key),
                    };
                }
            });
        } else if node.is_list() {
            return node.items_mut().iter_mut().try_for_each(|item| self.fill(item, key));
        }
        Ok(())
    }

    fn is_missing_file(&self, node: &Node) -> bool {
        node.text().is_ok_and(|name| {
            name.contains("${") || std::fs::File::open(self.folder.join(name)).is_err()
        })
    }

    fn placeholder_for(&mut self, key: &str) -> String {
        self.count += 1;
        match key {
            "listen" => "127.0.0.1:0".to_owned(),
            "redis" => "rediss://offline.invalid".to_owned(),
            "url" | "public_url" | "scorer" | "jwks" | "notify" | "allowed_origins"
            | "allow_webhooks" | "allow_file_urls" | "allow_redirects" => {
                PLACEHOLDER_URL.to_owned()
            }
            "keep_for" | "min_interval" | "timeout" => "1d".to_owned(),
            "keep_size" => "1024GiB".to_owned(),
            "rotate_size" => "1MiB".to_owned(),
            "cwd" => ".".to_owned(),
            "http2" | "sandbox" => "true".to_owned(),
            "interfaces" => "/offline".to_owned(),
            _ => format!("offline-placeholder-{}", self.count),
        }
    }
}
