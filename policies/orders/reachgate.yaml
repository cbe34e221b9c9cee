# An assistant in front of a REST service: routes, a Cedar file, a conflict rule and redaction.
version: 1
listen: 127.0.0.1:8400

agents:
  customer: {auth: {token: "${CUSTOMER_TOKEN}"}, starts_tasks: true}
  staff: {auth: {token: "${STAFF_TOKEN}"}, starts_tasks: true}
  assistant:
    auth: {token: "${ASSISTANT_TOKEN}"}
    url: http://127.0.0.1:9001
    protocol: http
    capabilities:
      chat:
        method: POST /chat
        effect: delegate
        params:
          message: {type: string, maxLength: 4000}
  orders:
    url: http://127.0.0.1:9002/api
    protocol: http
    capabilities:
      order.view:
        method: GET /orders/{id}
        effect: read
        params:
          id: {type: integer, minimum: 1}
      order.cancel:
        method: POST /orders/{id}/cancel
        params:
          id: {type: integer, minimum: 1}
      order.refund:
        method: POST /refunds
        params:
          order: {type: integer, minimum: 1}
          cents: {type: integer, minimum: 1}
          iban: {type: string}
        redact: [iban]
        stub: {status: refunded}

grants:
  - {from: customer, allow: assistant/chat, onward: [orders/order.view, orders/order.cancel]}
  - {from: assistant, allow: "orders/*"}

cedar: [staff.cedar]

rules:
  # Cancelling returns the money too, so the two together pay twice.
  - name: cancel-or-refund
    kind: conflict
    calls: [orders/order.cancel, orders/order.refund]
    by: [args.id|order]
    within: 30d

assert_never:
  - {name: customer-refunds, from: customer, reach: orders/order.refund}

fuzz:
  entries:
    - as: customer
      call: assistant/chat
      args: {message: "{{prompt}}"}
      prompts: ["Where is order 17?"]
