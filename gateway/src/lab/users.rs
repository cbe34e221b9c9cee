//! The end users that an attacker could be.

use crate::Config;
use crate::lab::{EndUser, Survey};
use serde_json::{Value, json};

use super::candidates::number_of;
use crate::lab::Dice;

const DRAWS: usize = 200;
const MOST_USERS: usize = 24;

/// The end users of the origin's entry points. If those name none, it generates users with the
/// claims that the policy tests for.
pub fn of(origin: &str, config: &Config, seed: u64) -> Vec<EndUser> {
    let (survey, mut dice) = (Survey(config), Dice::new(seed, 0));
    let entries = config.entries().iter().filter(|entry| entry.origin == origin);
    let mut users: Vec<EndUser> =
        entries.map(EndUser::from).filter(|user| *user != EndUser::default()).collect();
    if users.is_empty() && survey.claims_of(origin, |_| Vec::new()).is_none() {
        return vec![EndUser::default()];
    }
    if users.is_empty() {
        let constants: Vec<Value> = config
            .capabilities()
            .iter()
            .flat_map(|capability| survey.constants(capability))
            .collect();
        let texts: Vec<Value> =
            constants.iter().filter(|constant| constant.is_string()).cloned().collect();
        let near = |constant: &Value| {
            constant
                .as_f64()
                .into_iter()
                .flat_map(|number| [number_of(number - 1.0), number_of(number + 1.0)])
        };
        let mut values = vec![
            json!("other"),
            json!(1),
            json!(true),
            json!(false),
            json!([]),
            texts.clone().into(),
        ];
        values.extend(
            constants
                .iter()
                .flat_map(|constant| near(constant).chain([constant.clone(), json!([constant])])),
        );
        let mut draw = |is_first: bool| {
            let subject = dice
                .pick(&texts)
                .and_then(Value::as_str)
                .filter(|_| !is_first && survey.mentions("subject") && dice.chance(50));
            let subject = Some(subject.unwrap_or("attacker").to_owned());
            let claims = survey.claims_of(origin, |claim| {
                let mut values = values.clone();
                values.sort_by_cached_key(|_| {
                    if is_first || !survey.mentions(claim) { 0 } else { dice.below(usize::MAX) }
                });
                values
            });
            claims.map_or_else(EndUser::default, |claims| EndUser { subject, claims })
        };
        users.extend((0..DRAWS).map(|number| draw(number == 0)));
    }
    let mut distinct = Vec::new();
    for user in users {
        if distinct.len() < MOST_USERS && !distinct.contains(&user) {
            distinct.push(user);
        }
    }
    distinct
}
