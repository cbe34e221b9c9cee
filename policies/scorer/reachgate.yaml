# Mail that scorer.py finds risky waits for a person. Start the scorer with `python3 scorer.py`.
version: 1
listen: 127.0.0.1:8400

admin:
  listen: 127.0.0.1:8401
  operators:
    oncall: {token: "${ONCALL_TOKEN}"}

agents:
  assistant: {auth: {token: "${ASSISTANT_TOKEN}"}, starts_tasks: true}
  mail:
    url: http://127.0.0.1:9001
    protocol: jsonrpc
    capabilities:
      send:
        params: {to: string, text: string}

grants:
  - {from: assistant, allow: mail/send}

rules:
  - name: risky-mail
    kind: risk
    calls: mail/send
    scorer: http://127.0.0.1:9100/score
    above: 0.6
    then: approve
