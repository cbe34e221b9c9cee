# An agent that changes servers: it must look before it changes, never retries blindly, and
# sends nothing out once it has read text that a stranger could have written.
version: 1
listen: 127.0.0.1:8400

admin:
  listen: 127.0.0.1:8401
  operators:
    oncall: {token: "${ONCALL_TOKEN}"}

agents:
  staff: {auth: {token: "${STAFF_TOKEN}"}, starts_tasks: true}
  agent: {auth: {token: "${AGENT_TOKEN}"}, url: "http://127.0.0.1:9001", protocol: a2a}
  platform:
    url: http://127.0.0.1:9002
    protocol: http
    timeout: 30s
    capabilities:
      status:
        method: GET /services/{service}
        effect: read
        params: {service: &service {type: string, pattern: '^[a-z][a-z-]*$'}}
      logs:
        method: GET /services/{service}/logs
        effect: read
        params: {service: *service}
      scale:
        method: POST /services/{service}/scale
        params:
          service: *service
          replicas: {type: integer, minimum: 1, maximum: 50}
          revision: {type: integer}
      restart:
        method: POST /services/{service}/restart
        params: {service: *service}
      announce:
        method: POST /status-page
        params: {text: {type: string, maxLength: 2000}}

grants:
  - {from: staff, allow: agent/message, onward: "platform/*"}
  - {from: agent, allow: "platform/*"}

rules:
  - name: look-before-changing
    kind: requires
    calls: [platform/scale, platform/restart]
    after: platform/status
    by: [task, args.service]
    within: 10m

  - name: scale-what-you-saw
    kind: fresh
    calls: platform/scale
    after: platform/status
    seen: result.revision
    sent: args.revision
    by: [args.service]
    within: 10m

  # After a lost reply, the change may have happened. Only a new look, or a person, can tell.
  - name: no-blind-retry
    kind: reconcile
    calls: [platform/scale, platform/restart]
    after: platform/status
    by: [args.service]

  - name: stop-hammering
    kind: breaker
    calls: platform/restart
    by: [args.service]
    failures: 3
    cooldown: 10m

  - {name: few-at-a-time, kind: concurrency, calls: [platform/scale, platform/restart], limit: 2}

  # Anyone can get text into a log, and a model may take it for an order.
  - name: no-announcing-after-logs
    kind: not_after
    calls: platform/announce
    after: platform/logs
    by: [task]
    within: 1d
    then: approve
