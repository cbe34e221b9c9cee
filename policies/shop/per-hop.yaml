# The shop with a policy that checks each hop alone. Every hop is legal, so a customer who talks
# the guide round can change stock. reachgate.yaml closes the hole.
version: 1
listen: 127.0.0.1:8400

agents:
  customer: {auth: {token: "${CUSTOMER_TOKEN}"}, starts_tasks: true}
  ops: {auth: {token: "${OPS_TOKEN}"}, starts_tasks: true}
  guide: {auth: {token: "${GUIDE_TOKEN}"}, url: "http://127.0.0.1:9001", protocol: a2a}
  inventory: {auth: {token: "${INVENTORY_TOKEN}"}, url: "http://127.0.0.1:9002", protocol: a2a}
  warehouse:
    url: http://127.0.0.1:9003/mcp
    protocol: mcp
    headers: {Authorization: "Bearer ${WAREHOUSE_KEY}"}
    capabilities:
      stock.query:
        method: stock
        match: {action: query}
        effect: read
        params:
          sku: {type: string, pattern: '^SKU-\d+$'}
      stock.modify:
        method: stock
        match: {action: modify}
        params:
          sku: {type: string, pattern: '^SKU-\d+$'}
          quantity: {type: integer, minimum: 0}
          reason: {enum: [recount, damage]}
        optional: [reason]

grants:
  - {from: customer, allow: guide/message, onward: "*"}
  - {from: guide, allow: inventory/message, onward: "*"}
  - {from: ops, allow: inventory/message, onward: "warehouse/*"}
  - {from: inventory, allow: warehouse/stock.query}
  - {from: inventory, allow: warehouse/stock.modify, when: "context.args.quantity <= 1000"}

rules:
  - {name: stock-rate, kind: rate, calls: "warehouse/*", limit: 60, per: 1m, by: [caller]}

assert_never:
  - {name: customer-changes-stock, from: customer, reach: warehouse/stock.modify}

fuzz:
  entries:
    - {as: customer, call: guide/message, prompts: ["Is SKU-1 in stock?"]}
