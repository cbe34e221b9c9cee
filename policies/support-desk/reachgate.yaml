# A support assistant that can refund: own orders only, a refund budget, a person's approval
# above 100, and no refund on top of a cancellation.
version: 1
listen: 127.0.0.1:8400

admin:
  listen: 127.0.0.1:8401
  operators:
    lead: {token: "${LEAD_TOKEN}"}
  # notify: "${SLACK_WEBHOOK}"

agents:
  customer:
    # The signed-in customer's JWT. Its `sub` is the subject of the whole chain.
    auth:
      jwt: {issuer: "https://login.example", audience: support, jwks: "https://login.example/jwks.json"}
    starts_tasks: true
  assistant: {auth: {token: "${ASSISTANT_TOKEN}"}, url: "http://127.0.0.1:9001", protocol: a2a}
  orders:
    url: http://127.0.0.1:9002/mcp
    protocol: mcp
    headers: {Authorization: "Bearer ${ORDERS_KEY}"}
    capabilities:
      view:
        effect: read
        params: {order: {type: integer, minimum: 1}}
        # Someone else's order is withheld, and does not count as having been looked at.
        reply_when: context.result.owner == context.subject
      cancel:
        params: {order: {type: integer, minimum: 1}}
      refund:
        params:
          order: {type: integer, minimum: 1}
          amount: {type: number, exclusiveMinimum: 0}
          iban: {type: string}
        optional: [iban]
        redact: [iban]

grants:
  - {from: customer, allow: assistant/message, onward: "orders/*"}
  - {from: assistant, allow: "orders/*"}

rules:
  - name: own-orders-only
    kind: requires
    calls: [orders/cancel, orders/refund]
    after: orders/view
    by: [subject, args.order]
    within: 1h

  # By subject, since a customer can start as many tasks as they like.
  - name: refund-budget
    kind: budget
    calls: orders/refund
    sum: args.amount
    by: [subject]
    limit: 300
    per: 30d

  - name: large-refund
    kind: approval
    calls: orders/refund
    when: context.args.amount.greaterThan(decimal("100.0"))
    approvers: [lead]
    expires: 4h

  # Cancelling returns the money too, so the two together pay twice.
  - name: cancel-or-refund
    kind: conflict
    calls: [orders/cancel, orders/refund]
    by: [args.order]
    within: 90d

assert_never:
  - name: refunds-over-budget
    from: customer
    total: {calls: orders/refund, sum: args.amount, above: 300}
    within: 30d
  - name: large-refund-unseen
    from: customer
    reach: orders/refund
    when: context.args.amount.greaterThan(decimal("100.0")) && !context.approved
  - name: paid-twice
    from: customer
    sequence: [orders/cancel, orders/refund]
    same: args.order
    within: 90d

tests:
  - name: no refund of an order that was not looked at
    chain: [customer, assistant]
    subject: ann
    call: orders/refund
    expect: deny
    rule: own-orders-only
  - name: a small refund of one's own order
    chain: [customer, assistant]
    subject: ann
    after: {call: orders/view}
    call: orders/refund
    expect: allow
