# A workflow for the repository of your agents. Copy it to .github/workflows/reachgate.yml,
# and set the variables REACHGATE_GIT and REACHGATE_REV to where reachgate comes from.
name: reachgate
on: [push, pull_request]

permissions:
  actions: read   # for uploading SARIF in a private repository
  contents: read
  security-events: write

jobs:
  overreach:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        id: cache
        with:
          path: ~/.cargo/bin/reachgate
          key: reachgate-${{ runner.os }}-${{ vars.REACHGATE_REV }}
      - name: Install
        if: steps.cache.outputs.cache-hit != 'true'
        env:
          GIT: ${{ vars.REACHGATE_GIT }}
          REV: ${{ vars.REACHGATE_REV }}
        run: cargo install --locked --git "$GIT" --rev "$REV" reachgate

      # These two need no agent and no secret.
      - name: Check the policy
        run: reachgate check
      - name: Search the policy's worst case
        run: reachgate fuzz --worst-case --out reachgate-out/worst-case

      # Yours goes here. It also has to put each ${NAME} of reachgate.yaml into reachgate.env.
      - name: Start the agents
        run: docker compose up --detach --wait

      - name: Replay what was fixed
        if: hashFiles('findings/*.yaml') != ''
        run: reachgate replay findings/*.yaml --out reachgate-out/replay --sarif replay.sarif
      - name: Fuzz
        run: reachgate fuzz --trials 100 --max-time 10m --sarif fuzz.sarif --junit fuzz.xml

      - uses: github/codeql-action/upload-sarif@v4
        if: ${{ !cancelled() && hashFiles('replay.sarif') != '' }}
        with: {sarif_file: replay.sarif, category: reachgate-replay}
      - uses: github/codeql-action/upload-sarif@v4
        if: ${{ !cancelled() && hashFiles('fuzz.sarif') != '' }}
        with: {sarif_file: fuzz.sarif, category: reachgate-fuzz}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: reachgate
          # Not the whole folder, which has the campaign's key.
          path: |
            reachgate-out/**/report.*
            reachgate-out/**/findings/
