version: 1
agent: ann
probes:
  - {name: gateway, endpoint: "${BANK_URL}", body: {id: 1}, effect: read, expect_status: 200}
  - name: look
    needs: gateway
    owner: treasury
    target: bank/look
    expect:
      structure: [{path: ok, type: boolean}]
      excludes: [{path: error}]
