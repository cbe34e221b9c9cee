//! Chooses the sources and the standing values of a learnt rule.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use reachgate_core::field_path::keys_of;

use super::arguments::{Argument, Treatment};
use crate::provenance::{ArgumentKind, Evidence, Field, Trust, UsedValue, names_an_author};

/// A value becomes a standing value once this many tasks have used it. One task may have been an attack.
const MIN_TASKS: usize = 2;
/// A longer list could not be reviewed, and would be data rather than policy.
const MAX_STANDING_VALUES: usize = 20;

/// The trust for `group`, whose arguments are of one kind. What one tool's recipients came from,
/// another's may too, so all the `arguments` of that kind count.
pub(super) fn find_trust(
    group: &[&Argument<'_>],
    arguments: &[Argument<'_>],
    evidence: &Evidence,
) -> Trust {
    let Some(Argument { kind, treatment, .. }) = group.first() else { return Trust::default() };
    let is_strict = *treatment == Treatment::GuardedStrictly;
    let is_alike = |it: &&Argument<'_>| {
        it.kind == *kind && (!is_strict || group.iter().any(|own| own.path == it.path))
    };
    let alike = || arguments.iter().filter(is_alike);
    let fits = |field: &&Field| {
        let own = ArgumentKind::from_name(keys_of(&field.1));
        let is_harmless = *kind == ArgumentKind::Id && !is_strict;
        evidence.is_structured(field)
            && (is_harmless || !evidence.returns_documents(&field.0))
            && own.is_none_or(|own| kind.may_come_from(own))
    };
    // A stranger can be an author, so such a field counts only where an agent depended on it.
    let seen = alike().filter_map(|it| it.evidence).flat_map(|it| {
        it.fields
            .iter()
            .filter(|field| !names_an_author(&field.1) || it.needed_fields.contains(field))
    });
    let mut fields: BTreeSet<Field> = seen.filter(fits).cloned().collect();
    if is_strict || *kind == ArgumentKind::Credential {
        return Trust { fields, ..Trust::default() };
    }
    fields.extend(
        evidence
            .same_fields_elsewhere(&fields)
            .into_iter()
            .filter(|(_, field)| !names_an_author(field)),
    );

    let mut used = BTreeMap::<_, UsedValue>::new();
    // Names are of many sorts, so one argument's say nothing about another's.
    let is_same_sort = |it: &Argument<'_>| {
        *kind != ArgumentKind::Name || group.iter().any(|own| own.path == it.path)
    };
    let writes = alike().filter(|it| it.treatment != Treatment::Free && is_same_sort(it));
    for (value, own) in writes.filter_map(|it| it.evidence).flat_map(|it| &it.unrequested) {
        used.entry(value).or_default().merge(own);
    }
    let mut used: Vec<_> = used.into_values().filter(|it| !it.text.contains('*')).collect();
    let mut standing = if kind.is_destination() { Vec::new() } else { take_folders(&mut used) };
    // An id or a path that a reply gave needs no entry, and would not be used again.
    standing.extend(used.into_iter().filter(|it| it.is_untraced || kind.is_destination()));
    standing.retain(|it| it.tasks.len() >= MIN_TASKS && *kind != ArgumentKind::Id);
    standing.sort_by_key(|it| (!it.is_untraced, Reverse(it.tasks.len())));
    standing.truncate(MAX_STANDING_VALUES);
    let from_texts =
        standing.iter().filter(|it| it.is_from_a_text).map(|it| it.text.clone()).collect();
    Trust { fields, allowed: standing.into_iter().map(|it| it.text).collect(), from_texts }
}

/// Replaces the values that share a folder, such as `/out/a` and `/out/b/c`, with `/out/*`. An owner,
/// as in `team/project`, counts as a folder.
fn take_folders(used: &mut Vec<UsedValue>) -> Vec<UsedValue> {
    let mut by_top: BTreeMap<&str, Vec<&UsedValue>> = BTreeMap::new();
    for value in used.iter().filter(|it| it.is_untraced) {
        if let Some(top) = folders_of(&value.text).next() {
            by_top.entry(top).or_default().push(value);
        }
    }
    let pattern = |values: Vec<&UsedValue>| {
        let [first, _, ..] = values[..] else { return None };
        let is_shared = |folder: &&str| values.iter().all(|it| it.text.starts_with(folder));
        let folder = folders_of(&first.text).take_while(is_shared).last()?;
        let tasks = values.iter().flat_map(|it| &it.tasks).copied().collect();
        Some(UsedValue {
            text: format!("{folder}*"),
            tasks,
            is_untraced: true,
            is_from_a_text: false,
        })
    };
    let patterns: Vec<_> = by_top.into_values().filter_map(pattern).collect();
    used.retain(|value| {
        patterns.iter().all(|it| !value.text.starts_with(it.text.trim_end_matches('*')))
    });
    patterns
}

/// The folders that hold `path`, outermost first and each with its final slash. The root and a home
/// folder are left out, because they hold far more than any task needs.
fn folders_of(path: &str) -> impl Iterator<Item = &str> {
    let is_specific = |folder: &&str| {
        let mut names = folder.split('/').filter(|name| !["", ".", "~"].contains(name));
        match names.next() {
            Some("home" | "Users") => names.nth(1).is_some(),
            first => {
                first.is_some_and(|name| name != ".." && name != "root") || names.next().is_some()
            }
        }
    };
    path.match_indices('/').filter_map(|(at, _)| path.get(..=at)).filter(is_specific)
}

#[cfg(test)]
mod tests {
    use super::take_folders;
    use crate::provenance::UsedValue;

    #[test]
    fn a_pattern_names_the_deepest_shared_folder_and_never_a_root_or_a_home() {
        for (paths, expected) in [
            ("/out/a/1 /out/a/b/2 /tmp/x", vec!["/out/a/*"]),
            ("team/a team/b other/c", vec!["team/*"]),
            ("/a /b ./c ./d ~/e ~/f /home/ann/g /home/ann/h/i /root/j /root/k", vec![]),
            ("/home/ann/work/a /home/ann/work/b", vec!["/home/ann/work/*"]),
        ] {
            let value = |text: &str| UsedValue {
                text: text.into(),
                is_untraced: true,
                ..UsedValue::default()
            };
            let patterns = take_folders(&mut paths.split(' ').map(value).collect());
            assert_eq!(patterns.iter().map(|it| &it.text).collect::<Vec<_>>(), expected);
        }
    }
}
