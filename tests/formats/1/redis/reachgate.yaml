# Its rules last ten years, the longest that a rule can, so Redis remembers until 2036.
version: 1
listen: 127.0.0.1:0
state: {redis: "${REDIS}", key: the-key-of-this-fixture}
admin:
  listen: 127.0.0.1:0
  operators: {oncall: {token: oncall-token}}
agents:
  ann: {auth: {token: ann-token}, starts_tasks: true}
  bob: {auth: {token: bob-token}, starts_tasks: true}
  bank:
    url: ${BANK_URL}
    protocol: jsonrpc
    capabilities:
      look: {effect: read}
      pay: {params: {amount: {type: integer, minimum: 1}, iban: string}, redact: iban}
      close: {}
grants:
  - {from: [ann, bob], allow: [bank/look, bank/close]}
  - {from: [ann, bob], allow: bank/pay, when: context.args.amount <= 400}
rules:
  - {name: budget, kind: budget, calls: bank/pay, sum: args.amount, by: [caller], limit: 500, per: 3650d}
  - {name: one-look, kind: rate, calls: bank/look, by: [caller], limit: 1, per: 3650d}
  - {name: closing, kind: approval, calls: bank/close, expires: 3650d}
assert_never:
  - {name: pays-over-450, from: ann, total: {calls: bank/pay, sum: args.amount, above: 450}}
