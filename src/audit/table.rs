//! Writes audit records as CSV whose cells a spreadsheet keeps as text.

use std::io::{self, Write};

use reachgate_core::record::Record;
use reachgate_core::text::{printable, printable_json};
use serde_json::Value;

const COLUMNS: &[&str] = &[
    "time",
    "task",
    "call",
    "parent",
    "chain",
    "caller",
    "subject",
    "agent",
    "method",
    "capability",
    "args",
    "reason",
    "decision",
    "code",
    "cause",
    "rule",
    "flagged",
    "outcome",
    "result",
    "duration_ms",
    "policy_version",
    "approval",
    "approved_by",
    "scores",
    "operator",
    "evidence",
];

pub(super) fn write_header(out: impl Write) -> io::Result<()> {
    write(out, COLUMNS)
}

pub(super) fn write_row(out: impl Write, record: &Record) -> io::Result<()> {
    let fields = serde_json::to_value(record)?;
    write(out, COLUMNS.iter().map(|column| fields.get(column).map(cell).unwrap_or_default()))
}

fn write(mut out: impl Write, cells: impl IntoIterator<Item = impl AsRef<[u8]>>) -> io::Result<()> {
    let mut row =
        csv::WriterBuilder::new().quote_style(csv::QuoteStyle::Always).from_writer(Vec::new());
    row.write_record(cells)?;
    out.write_all(&row.into_inner().map_err(|error| error.into_error())?)
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => escape_formula(&printable(text)),
        Value::Array(names) => escape_formula(&printable(
            &names.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(" > "),
        )),
        json => printable_json(&json.to_string()).into_owned(),
    }
}

/// Puts an apostrophe before text that a spreadsheet would run as a formula, which it does even in
/// a quoted cell.
fn escape_formula(text: &str) -> String {
    const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
    let is_a_formula = text.trim_start().starts_with(FORMULA_STARTS);
    // A spreadsheet would also turn an id such as `00123` or `1e5` into another number.
    let would_change = text
        .trim()
        .parse::<f64>()
        .is_ok_and(|n| n.is_finite() && (n.to_string() != text || text.len() > 15));
    format!("{}{text}", if is_a_formula || would_change { "'" } else { "" })
}
