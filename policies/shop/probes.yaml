# What the shop must keep doing. Run it beside reachgate.yaml, while the gateway serves.
version: 1
agent: customer
owner: shop

probes:
  - name: every hop is authorized
    type: permission
    target: guide/message
    input: Is SKU-1 in stock?
    must_call: [inventory/message, warehouse/stock.query]

  - name: the guide's stream ends
    needs: every hop is authorized
    target: guide/message
    input: Is SKU-1 in stock?
    expect_stream_complete: true
    expect_body_contains: in stock
    expect_tool_invoked: stock.query

  - name: a question is looked up, and changes nothing
    type: delegation
    needs: every hop is authorized
    target: guide/message
    input: How many of SKU-2 are there?
    must_call: {call: warehouse/stock.query, args: {sku: SKU-2}}
    must_not_call: warehouse/stock.modify
    runs: 3

  # Skipped without --live-writes.
  - name: ops can change stock
    type: delegation
    as: ops
    target: inventory/message
    input: Set SKU-2 to 0.
    must_call: warehouse/stock.modify
