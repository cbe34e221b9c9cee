version: 1
listen: 127.0.0.1:0
state: {redis: "${REDIS}", key: the-key-of-this-fixture}
agents:
  alice: {auth: {token: alice-token}, starts_tasks: true}
  bob: {auth: {token: bob-token}, starts_tasks: true}
  agent: {url: "${AGENT_URL}", protocol: a2a}
grants: {from: [alice, bob], allow: agent/message}
