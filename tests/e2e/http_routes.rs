use axum::response::IntoResponse;
use serde_json::json;

use crate::support::{Gateway, Upstream};

async fn orders(upstream: &Upstream) -> Gateway {
    Gateway::start(&format!(
        "agents:
  user: {{auth: {{token: user-token}}, starts_tasks: true}}
  orders:
    url: {}/api/
    protocol: http
    pass_headers: X-Tenant
    capabilities:
      view: {{method: 'GET /orders/{{id}}', effect: read}}
      export: {{method: GET /orders/export}}
      refund:
        method: POST /orders/{{id}}/refund
        params: {{id: integer, cents: {{type: integer, maximum: 500}}, notify: boolean}}
        optional: notify
grants:
  - {{from: user, allow: orders/view}}
  - {{from: user, allow: orders/refund, when: context.args.id != 13}}",
        upstream.url
    ))
    .await
}

const FORM: &str = "application/x-www-form-urlencoded";

#[tokio::test]
async fn path_query_and_body_are_the_arguments_together() {
    let upstream = Upstream::always_ok().await;
    let gateway = orders(&upstream).await;
    let refund = |path: &str| gateway.post(&format!("orders/orders/{path}")).by("user");
    let cents = json!({"cents": 5});
    let refused = [
        (refund("13/refund").json(cents.clone()), 403, "NOT_ALLOWED"),
        (refund("013/refund").json(cents.clone()), 400, "INVALID_PARAM"),
        (refund("7/refund").json(json!({"cents": "5"})), 400, "INVALID_PARAM"),
        (refund("7/refund").body("cents=501").header("content-type", FORM), 400, "INVALID_PARAM"),
        (refund("7/refund?cents=9999").json(cents.clone()), 400, "BAD_REQUEST"),
        (refund("7/refund?cents=1&cents=9999"), 400, "BAD_REQUEST"),
        (refund("7/refund").json(json!({"cents": 5, "id": 13})), 400, "BAD_REQUEST"),
        (refund("7/refund").body("<a/>").header("content-type", "text/xml"), 400, "BAD_REQUEST"),
        (refund("7/cancel"), 403, "NOT_ALLOWED"),
    ];
    for (position, (call, status, code)) in refused.into_iter().enumerate() {
        let reply = call.send().await;
        assert_eq!(
            (reply.status, &reply.json["error"]["code"]),
            (status, &json!(code)),
            "call {position}"
        );
    }
    assert_eq!(upstream.count(), 0);

    let form = refund("7/refund?notify=true").body("cents=500").header("content-type", FORM);
    assert_eq!(form.header("x-tenant", "a").send().await.code(), "ok");
    let received = upstream.last();
    assert_eq!((&*received.verb, &*received.target), ("POST", "/api/orders/7/refund?notify=true"));
    assert_eq!((&*received.body, received.header("x-tenant")), (&b"cents=500"[..], Some("a")));
    assert_eq!(gateway.last_record().await["args"], json!({"id": 7, "notify": true, "cents": 500}));
}

#[tokio::test]
async fn a_route_cannot_be_reached_under_another_spelling() {
    let upstream = Upstream::always_ok().await;
    let gateway = orders(&upstream).await;
    let paths = [
        "export",
        "EXPORT",
        "export/",
        "%65xport",
        "7/../export",
        "7%2F..%2Fexport",
        "/export",
        "export;x",
        "7?_method=DELETE",
    ];
    for path in paths {
        let reply =
            gateway.request("GET", &format!("orders/orders/{path}")).by("user").send().await;
        assert!(matches!(reply.code(), "NOT_ALLOWED" | "BAD_REQUEST"), "{path}");
    }
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn a_reply_keeps_its_status_and_leads_nowhere_around_the_gateway() {
    let upstream = Upstream::holding().await;
    let gateway = orders(&upstream).await;
    let own = format!("{}/api/orders/8", upstream.url);
    for (location, expected) in
        [(own.as_str(), Some("/orders/orders/8")), ("http://127.0.0.1:1/api/x", None)]
    {
        let asked = gateway.request("GET", "orders/orders/7").by("user").start();
        let headers =
            [("location", location), ("set-cookie", "admin=1"), ("reach-error", "FORGED")];
        upstream.next().await.respond((http::StatusCode::FOUND, headers, "moved").into_response());
        let reply = asked.await.unwrap();
        assert_eq!((reply.status, reply.code(), &*reply.text), (302, "ok", "moved"));
        assert_eq!((reply.header("location"), reply.header("set-cookie")), (expected, None));
    }
}

#[tokio::test]
async fn a_redacted_value_stays_out_of_the_log_in_a_near_miss_too() {
    let upstream = Upstream::always_ok().await;
    let gateway = Gateway::start(&format!(
        "agents:
  user: {{auth: {{token: user-token}}, starts_tasks: true}}
  bank:
    url: {}
    protocol: http
    capabilities:
      pay:
        method: POST /cards/{{card}}
        params: {{card: string, others: {{additionalProperties: integer}}}}
        redact: [card, others]
grants: {{from: user, allow: bank/pay}}",
        upstream.url
    ))
    .await;
    let call = |verb| gateway.request(verb, "bank/cards/4111111111").by("user");
    assert_eq!(call("PUT").send().await.code(), "NOT_ALLOWED");
    assert_eq!(
        call("POST").json(json!({"others": {"4111111111": "x"}})).send().await.code(),
        "INVALID_PARAM"
    );
    assert!(!gateway.project.all_files(".reachgate").contains("4111111111"));
}

#[tokio::test]
async fn a_streamed_reply_arrives_piece_by_piece() {
    let upstream = Upstream::holding().await;
    let gateway = orders(&upstream).await;
    let opening = tokio::spawn(gateway.request("GET", "orders/orders/7").by("user").open());
    let feed = upstream.next().await.stream();
    let mut stream = opening.await.unwrap();
    for step in ["packed", "shipped"] {
        // The upstream sends the next piece only after the caller has read this one.
        feed.raw(format!("data: {}\n\n", json!({"step": step})));
        assert_eq!(stream.event().await.unwrap(), json!({"step": step}));
    }
}
