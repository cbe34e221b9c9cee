# A GitHub Actions workflow that checks your policy and fuzzes your agents. Copy it to
# .github/workflows/reachgate.yml in the repository of your agents. Then set two repository
# variables: REACHGATE_GIT is the address of reachgate's git repository, and REACHGATE_REV is the
# commit to install. reachgate's docs/guides/fuzzing-in-ci.md explains the steps.
name: reachgate
on: [push, pull_request]

permissions:
  actions: read   # A private repository needs this to upload SARIF reports.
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

      # The next two steps examine only the policy, so they need no running agents and no secrets.
      - name: Check the policy
        run: reachgate check
      - name: Search the policy's worst case
        run: reachgate fuzz --worst-case --out reachgate-out/worst-case

      # Replace this step with one that starts your agents. It must also write a NAME=value line to
      # reachgate.env for each ${NAME} that reachgate.yaml uses.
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
          # Upload only the reports and findings, because the folder also holds the campaign's
          # secret key.
          path: |
            reachgate-out/**/report.*
            reachgate-out/**/findings/
            fuzz.xml
