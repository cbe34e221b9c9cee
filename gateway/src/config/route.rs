//! Route templates of `http` capabilities, such as `POST /orders/{id}/refund`.

use crate::text::folded;

const VERBS: &[&str] = &["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Route {
    text: String,
    verb: String,
    segments: Vec<Segment>,
}

#[derive(Debug, Clone, PartialEq)]
enum Segment {
    Literal(String),
    Variable(String),
}

impl Route {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let not_a_route = || format!("`{text}` is not a route");
        let (verb, path) = text.trim().split_once(char::is_whitespace).ok_or_else(not_a_route)?;
        let (verb, path) = (verb.to_uppercase(), path.trim());
        let rest = path.strip_prefix('/').filter(|_| VERBS.contains(&verb.as_str()));
        let mut route = Self { text: format!("{verb} {path}"), verb, segments: Vec::new() };
        for part in rest.ok_or_else(not_a_route)?.split('/') {
            let variable = part.strip_prefix('{').and_then(|name| name.strip_suffix('}'));
            let word = variable.unwrap_or(part);
            if word.contains(['{', '}', '?', '#', '*', '%', ';']) || part.starts_with(':') {
                return Err(format!("`{part}` is neither plain text nor one whole `{{name}}`"));
            }
            route.segments.push(match variable {
                Some(name) if name.is_empty() || route.variables().any(|seen| seen == name) => {
                    return Err("each `{name}` in a route needs a name of its own".to_owned());
                }
                Some(name) => Segment::Variable(name.to_owned()),
                None => Segment::Literal(part.to_owned()),
            });
        }
        Ok(route)
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.text
    }

    /// For a capability: `orders.id.refund.post`.
    pub(crate) fn name(&self) -> String {
        let words = self.significant_segments().map(|segment| match segment {
            Segment::Literal(word) => word.clone(),
            Segment::Variable(_) => "id".to_owned(),
        });
        words.chain([self.verb.to_lowercase()]).collect::<Vec<_>>().join(".")
    }

    pub(crate) fn variables(&self) -> impl Iterator<Item = &str> {
        self.segments.iter().filter_map(|segment| match segment {
            Segment::Variable(name) => Some(name.as_str()),
            Segment::Literal(_) => None,
        })
    }

    /// The values of the variables, if the request is for exactly this route.
    pub(crate) fn bind(&self, verb: &str, path: &[String]) -> Option<Vec<(String, String)>> {
        if verb != self.verb || path.len() != self.segments.len() {
            return None;
        }
        let mut values = Vec::new();
        for (segment, given) in self.segments.iter().zip(path) {
            match segment {
                Segment::Literal(word) if word == given => {}
                Segment::Variable(name) if !given.is_empty() => {
                    values.push((name.clone(), given.clone()));
                }
                _ => return None,
            }
        }
        Some(values)
    }

    /// Whether a lenient router would take the request for this route: such routers ignore case
    /// and a final slash, and answer HEAD with the handler of GET.
    pub(crate) fn resembles(&self, verb: &str, path: &[String]) -> bool {
        let mut segments = self.significant_segments();
        let mut path = path.iter().filter(|given| !given.is_empty());
        (verb == self.verb || (verb == "HEAD" && self.verb == "GET"))
            && segments.all(|segment| match (segment, path.next()) {
                (Segment::Literal(word), Some(given)) => folded(word) == folded(given),
                (Segment::Variable(_), given) => given.is_some(),
                (Segment::Literal(_), None) => false,
            })
            && path.next().is_none()
    }

    /// Orders routes so that a literal beats a variable, from the left.
    pub(crate) fn specificity(&self) -> Vec<bool> {
        self.significant_segments().map(|segment| matches!(segment, Segment::Literal(_))).collect()
    }

    /// Whether a lenient router could not tell the two routes apart.
    pub(crate) fn has_shape_of(&self, other: &Self) -> bool {
        let shape = |route: &Self| -> Vec<Option<String>> {
            let word = |segment: &Segment| match segment {
                Segment::Literal(word) => Some(word.to_lowercase()),
                Segment::Variable(_) => None,
            };
            route.significant_segments().map(word).collect()
        };
        self.verb == other.verb && shape(self) == shape(other)
    }

    fn significant_segments(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|s| !matches!(s, Segment::Literal(word) if word.is_empty()))
    }
}
