//! Route templates of `http` capabilities, such as `POST /orders/{id}/refund`.

use crate::text::fold_key;

const VERBS: &[&str] = &["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];

/// An HTTP method and a path template.
#[derive(Debug, Clone, PartialEq)]
pub struct Route {
    text: String,
    verb: String,
    segments: Vec<Segment>,
}

/// Fixed text and variables in turn: `orders`, `{id}`, `{Sid}.json` or `{base}...{head}`.
#[derive(Debug, Clone, PartialEq)]
struct Segment {
    /// The fixed text around the variables, so one item more than `variables`. The first and last
    /// may be empty.
    literals: Vec<String>,
    /// The literals in the form in which a lenient router compares them.
    folded: Vec<String>,
    variables: Vec<String>,
    /// Whether the variable is written `{+name}`, and so may match several path segments.
    spans: bool,
}

impl Route {
    pub fn parse(text: &str) -> Result<Self, String> {
        let not_a_route = || format!("`{text}` is not a route");
        let (verb, path) = text.trim().split_once(char::is_whitespace).ok_or_else(not_a_route)?;
        let (verb, path) = (verb.to_uppercase(), path.trim());
        let rest = path.strip_prefix('/').filter(|_| VERBS.contains(&verb.as_str()));
        let segments = rest.ok_or_else(not_a_route)?.split('/').map(Segment::parse);
        let route = Self {
            text: format!("{verb} {path}"),
            verb,
            segments: segments.collect::<Result<_, _>>()?,
        };
        let mut names = std::collections::HashSet::new();
        if !route.variables().all(|name| !name.is_empty() && names.insert(name)) {
            return Err("each `{name}` in a route needs a unique, non-empty name".to_owned());
        }
        if route.segments.iter().filter(|segment| segment.spans).count() > 1 {
            return Err("only one variable of a route can span segments".to_owned());
        }
        Ok(route)
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// A capability name for the route, such as `orders.id.refund.post`.
    pub fn name(&self) -> String {
        let words = self.significant_segments().iter().map(|segment| segment.literals.join("id"));
        words.chain([self.verb.to_lowercase()]).collect::<Vec<_>>().join(".")
    }

    pub fn variables(&self) -> impl Iterator<Item = &str> {
        self.segments.iter().flat_map(|segment| &segment.variables).map(String::as_str)
    }

    pub fn ends_with_wildcard(&self) -> bool {
        self.segments.last().is_some_and(|segment| segment.spans)
    }

    /// Whether `value` would lead to a different route on a server that decodes the path before
    /// routing.
    pub(crate) fn needs_encoded_slashes(&self, variable: &str, value: &str) -> bool {
        let spans = self.segment_of(variable).is_some_and(|segment| segment.spans);
        let is_last = self.text.trim_end_matches('/').strip_suffix('}').is_some_and(|text| {
            text.strip_suffix(variable).is_some_and(|text| text.ends_with(['{', '+']))
        });
        let becomes_empty = value.starts_with(['?', '#', ';']);
        (value.contains('/') && !spans) || (value.contains(['?', '#']) && !is_last) || becomes_empty
    }

    /// The variables that another router could split differently, because `value` contains the text
    /// that separates them.
    pub(crate) fn ambiguous_variables(&self, variable: &str, value: &str) -> &[String] {
        let Some(segment) = self.segment_of(variable) else { return &[] };
        match segment.literals.as_slice() {
            [_, between @ .., _] if between.iter().any(|text| value.contains(text)) => {
                &segment.variables
            }
            _ => &[],
        }
    }

    /// The values of the variables, if the request is for exactly this route.
    pub fn bind(&self, verb: &str, path: &[String]) -> Option<Vec<(String, String)>> {
        let mut bound = Vec::new();
        for (segment, given) in pair_segments(&self.segments, path).filter(|_| verb == self.verb)? {
            let given = given.join("/");
            let values = extract_values(&segment.literals, &given)?;
            if values.contains(&"") {
                return None;
            }
            bound.extend(segment.variables.iter().cloned().zip(values.into_iter().map(Into::into)));
        }
        Some(bound)
    }

    /// Whether a lenient router would take the request for this route: such routers ignore case
    /// and a final slash, and answer HEAD with the handler of GET.
    pub fn matches_leniently(&self, verb: &str, path: &[String]) -> bool {
        let path = path.strip_suffix(&[String::new()]).unwrap_or(path);
        (verb == self.verb || (verb == "HEAD" && self.verb == "GET"))
            && pair_segments(self.significant_segments(), path).is_some_and(|mut pairs| {
                pairs.all(|(segment, given)| {
                    extract_values(&segment.folded, &fold_key(&given.join("/"))).is_some()
                })
            })
    }

    /// Ranks routes segment by segment from the left: fixed text beats a variable, and a variable
    /// beats one that spans segments.
    pub(crate) fn specificity(&self) -> Vec<(bool, usize, bool)> {
        let rank = |segment: &Segment| {
            (
                segment.variables.is_empty(),
                segment.folded.iter().map(String::len).sum(),
                !segment.spans,
            )
        };
        self.significant_segments().iter().map(rank).collect()
    }

    /// Whether a lenient router could not tell the two routes apart.
    pub(crate) fn is_ambiguous_with(&self, other: &Self) -> bool {
        let (own, others) = (self.significant_segments(), other.significant_segments());
        let lowered = |segment: &Segment| segment.literals.join("{}").to_lowercase();
        self.verb == other.verb
            && own.len() == others.len()
            && own.iter().zip(others).all(|(a, b)| a.spans == b.spans && lowered(a) == lowered(b))
    }

    fn segment_of(&self, variable: &str) -> Option<&Segment> {
        self.segments.iter().find(|segment| segment.variables.iter().any(|name| name == variable))
    }

    /// The segments, without the empty one that a trailing slash adds.
    fn significant_segments(&self) -> &[Segment] {
        match self.segments.split_last() {
            Some((last, others)) if last.literals == [""] => others,
            _ => &self.segments,
        }
    }
}

impl Segment {
    fn parse(text: &str) -> Result<Self, String> {
        let malformed = || {
            format!(
                "the route segment `{text}` may contain only plain text, `{{name}}` and `{{+name}}`"
            )
        };
        let mut pieces = text.split('{');
        let mut literals = vec![pieces.next().unwrap_or("").to_owned()];
        let (mut variables, mut spans) = (Vec::new(), false);
        for piece in pieces {
            let (name, literal) = piece.split_once('}').ok_or_else(malformed)?;
            if !variables.is_empty() && literals.last().is_some_and(String::is_empty) {
                return Err(format!("`{text}` has two variables with no text between them"));
            }
            spans |= name.starts_with('+');
            variables.push(name.trim_start_matches('+').to_owned());
            literals.push(literal.to_owned());
        }
        let has_reserved_char = |word: &String| word.contains(['}', '?', '#', '*', '%', ';']);
        if text.starts_with(':') || literals.iter().chain(&variables).any(has_reserved_char) {
            return Err(malformed());
        }
        if spans && variables.len() > 1 {
            return Err(format!("`{text}` has another variable beside one that spans segments"));
        }
        let folded = literals.iter().map(|literal| fold_key(literal)).collect();
        Ok(Self { literals, folded, variables, spans })
    }
}

/// Pairs each segment of `template` with the segments of `path` that it covers. `None` if the
/// counts cannot match.
fn pair_segments<'a>(
    template: &'a [Segment],
    mut path: &'a [String],
) -> Option<impl Iterator<Item = (&'a Segment, &'a [String])>> {
    let extra = path.len().checked_sub(template.len())?;
    (extra == 0 || template.iter().any(|segment| segment.spans)).then(|| {
        template.iter().map(move |segment| {
            let count = if segment.spans { 1 + extra } else { 1 };
            (segment, path.split_off(..count).unwrap_or_default())
        })
    })
}

/// The parts of `text` between the `literals`. An earlier variable takes as much as it can.
fn extract_values<'t>(literals: &[String], text: &'t str) -> Option<Vec<&'t str>> {
    let [first, between @ .., last] = literals else {
        return (literals == [text]).then(Vec::new);
    };
    let mut rest = text.strip_prefix(first)?.strip_suffix(last)?;
    let mut values = Vec::new();
    for literal in between.iter().rev() {
        let (before, value) = rest.rsplit_once(literal)?;
        values.insert(0, value);
        rest = before;
    }
    values.insert(0, rest);
    Some(values)
}

#[cfg(test)]
mod tests {
    use super::Route;

    #[test]
    fn variables_may_share_a_segment_or_span_several() {
        let bind = |route: &str, path: &str| {
            let route = Route::parse(&format!("GET {route}")).unwrap();
            let path: Vec<String> = path.split('/').skip(1).map(str::to_owned).collect();
            let bound = route.bind("GET", &path);
            assert!(bound.is_none() || route.matches_leniently("GET", &path), "{path:?}");
            bound.map(|all| all.into_iter().map(|(_, value)| value).collect::<Vec<_>>().join(" "))
        };
        for (route, path, values) in [
            ("/Calls/{Sid}.json", "/Calls/CA.1.json", Some("CA.1")),
            ("/Calls/{Sid}.json", "/Calls/.json", None),
            ("/Calls/{Sid}.json", "/Calls/CA1", None),
            ("/compare/{base}...{head}", "/compare/v1.0...main", Some("v1.0 main")),
            ("/v1/{+name}:cancel", "/v1/projects/p/jobs/j:cancel", Some("projects/p/jobs/j")),
            ("/{repo}/files/{+path}/raw", "/r/files/a/b/raw", Some("r a/b")),
            ("/files/{+path}", "/files/docs/", Some("docs/")),
            ("/files/{+path}", "/files/", None),
            ("/files/{name}", "/files/a/b", None),
            ("/", "/", Some("")),
        ] {
            assert_eq!(bind(route, path).as_deref(), values, "{route} {path}");
        }
        for route in ["/{a}{b}", "/{a}/{a}", "/{+a}/{+b}", "/{a", "/a}", "/:id", "/{}"] {
            assert!(Route::parse(&format!("GET {route}")).is_err(), "{route}");
        }
    }
}
