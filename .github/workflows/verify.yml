name: Verify

# This runs a pull request's code, so it has no secret and a token that can only read.
on:
  pull_request:
    paths: ["leaderboard/results/**", "leaderboard/experiments/**", "leaderboard/reruns/**"]

permissions:
  contents: read

jobs:
  verify:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
          fetch-depth: 2
      - name: Only the scheduled workflow may mark an entry as rerun
        run: test -z "$(git ls-files leaderboard/reruns)"
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: scripts/setup pretrained
      # The commit is the merge of the pull request, so its first parent is the base.
      - name: Verify each new or changed result
        shell: bash
        run: |
          mapfile -d '' files < <(git diff -z --name-only --no-renames --diff-filter=AM HEAD^1 -- ':(icase)leaderboard/*.json')
          [ "${#files[@]}" -gt 0 ] || exit 0
          status=0
          .venv/bin/oodbench verify --weights leaderboard/detectors -- "${files[@]}" | tee answers "$GITHUB_STEP_SUMMARY" || status=$?
          [ "$status" -eq 3 ] || exit "$status"
          # Only missing weights excuse a result, or a forgery would need no more than to be hard to repeat.
          if grep -vE ': (verified\.|unchecked\. It was trained,)' answers; then exit 1; fi
          echo "::warning::Some results could not be checked, so a reviewer must verify them with their weights."
