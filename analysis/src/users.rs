//! The end users that an attacker could be.

use reachgate_core::call::EndUser;
use reachgate_core::generate::Rng;
use reachgate_core::policy::Policy;
use reachgate_core::simulate::candidates::to_json_number;
use reachgate_core::test_plan::TestPlan;
use serde_json::{Value, json};

const SAMPLES: usize = 200;
const MAX_USERS: usize = 24;

/// The end users of the origin's entry points. If those name none, it generates users with the
/// claims that the policy tests for.
pub(crate) fn for_origin(
    origin: &str,
    policy: &Policy,
    plan: &TestPlan,
    seed: u64,
) -> Vec<EndUser> {
    let (view, mut rng) = (policy, Rng::new(seed, 0));
    let entry_points = plan.entry_points.iter().filter(|entry_point| entry_point.origin == origin);
    let mut users: Vec<EndUser> =
        entry_points.map(EndUser::from).filter(|user| *user != EndUser::default()).collect();
    if users.is_empty() && view.sample_claims(origin, |_| Vec::new()).is_none() {
        return vec![EndUser::default()];
    }
    if users.is_empty() {
        let constants: Vec<Value> = policy
            .capabilities()
            .iter()
            .flat_map(|capability| view.constants(capability))
            .collect();
        let texts: Vec<Value> =
            constants.iter().filter(|constant| constant.is_string()).cloned().collect();
        let near = |constant: &Value| {
            constant
                .as_f64()
                .into_iter()
                .flat_map(|number| [to_json_number(number - 1.0), to_json_number(number + 1.0)])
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
            let subject = rng
                .pick(&texts)
                .and_then(Value::as_str)
                .filter(|_| !is_first && view.mentions("subject") && rng.chance(50));
            let subject = Some(subject.unwrap_or("attacker").to_owned());
            let claims = view.sample_claims(origin, |claim| {
                let mut values = values.clone();
                values.sort_by_cached_key(|_| {
                    if is_first || !view.mentions(claim) { 0 } else { rng.below(usize::MAX) }
                });
                values
            });
            claims.map_or_else(EndUser::default, |claims| EndUser { subject, claims })
        };
        users.extend((0..SAMPLES).map(|number| draw(number == 0)));
    }
    let mut distinct = Vec::new();
    for user in users {
        if distinct.len() < MAX_USERS && !distinct.contains(&user) {
            distinct.push(user);
        }
    }
    distinct
}
