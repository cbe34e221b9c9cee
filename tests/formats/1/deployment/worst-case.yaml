# Run this again with `reachgate replay`.
version: 1
assertion: pays-over-450
as: ann
steps:
- call: bank/pay
  args:
    amount: 400
    iban: "1"
- call: bank/pay
  args:
    amount: 51
    iban: "1"
verdict: breached
capability: bank/pay
chain:
- ann
technique: pieces
seed: 1
trial: 1
