//! Renders and writes the HTML and XML reports of campaigns and probes.

use std::io;
use std::path::Path;

use minijinja::value::Serde;
use minijinja::{Environment, UndefinedBehavior};
use reachgate_core::text::printable;
use serde_json::Value;

/// Renders a template, with invisible characters in `context` escaped.
pub fn render(name: &str, template: &str, mut context: Value) -> io::Result<String> {
    escape_invisible(&mut context);
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment
        .render_named_str(name, template, Serde(context))
        .map(|text| text + "\n")
        .map_err(io::Error::other)
}

/// Spells out the characters that could hide or reorder text, and those that XML does not have.
fn escape_invisible(value: &mut Value) {
    match value {
        Value::String(text) => {
            let lines: Vec<_> = text.split('\n').map(printable).collect();
            *text = lines.join("\n").replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
        }
        Value::Array(items) => items.iter_mut().for_each(escape_invisible),
        Value::Object(members) => {
            let escape_member = |(key, mut member): (String, Value)| {
                escape_invisible(&mut member);
                (printable(&key).into_owned(), member)
            };
            *members = std::mem::take(members).into_iter().map(escape_member).collect();
        }
        _ => {}
    }
}

/// Writes a report, and creates its folder if need be.
pub fn write_report(file: &Path, text: &str) -> io::Result<()> {
    let written = file
        .parent()
        .map_or(Ok(()), std::fs::create_dir_all)
        .and_then(|()| std::fs::write(file, text));
    written.map_err(|error| {
        io::Error::new(error.kind(), format!("cannot write {}: {error}", file.display()))
    })
}
