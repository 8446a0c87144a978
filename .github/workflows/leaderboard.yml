name: Leaderboard

on:
  schedule:
    - cron: "17 3 1 * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: leaderboard

jobs:
  rerun:
    if: github.ref == 'refs/heads/main'
    runs-on: ubuntu-latest
    timeout-minutes: 355
    strategy:
      fail-fast: false
      matrix:
        # Each job takes three or four of the benchmark's cells.
        suites: [cifar10]
        part: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20]
        # Left out: aros-pretraining, which needs checkpoints, cifar100, which is off the benchmark, and outlier-at,
        # which trains for hours and whose weights are in the repository.
        include:
          - suites: digits certified aros-backdoors aros-released ross
          - suites: aros-autoattack aros-transfer aros-open-set aros-corruptions
          - { suites: aros-backbones aros-main aros-times aros-l2 aros-16-255, preset: medium }
          - { suites: aros-beta aros-gamma aros-fakes aros-outliers aros-orthogonal, preset: medium }
          - { suites: aros-advrad, preset: medium }
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: scripts/setup pretrained,corruptions
      - name: Run the suites into an empty folder
        # Less than the job has, so that the cells which finished are still published.
        timeout-minutes: 335
        env:
          SUITES: ${{ matrix.suites }}
          PRESET: ${{ matrix.preset }}
          PART: ${{ matrix.part }}
        run: |
          status=0
          for suite in $SUITES; do
            .venv/bin/oodbench sweep "$suite" ${PRESET:+--preset "$PRESET"} ${PART:+--part "$PART/20"} \
              --out fresh --save-weights fresh/weights || status=1
          done
          exit "$status"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: fresh-${{ strategy.job-index }}
          path: |
            fresh/results
            fresh/experiments
            fresh/weights

  # GitHub turns a schedule off after 60 days with no activity. Enabling the workflow starts that count again.
  stay-enabled:
    runs-on: ubuntu-latest
    permissions:
      actions: write
    steps:
      - run: gh api --method PUT "repos/$GITHUB_REPOSITORY/actions/workflows/leaderboard.yml/enable"
        env:
          GH_TOKEN: ${{ github.token }}

  page:
    needs: rerun
    if: ${{ !cancelled() && needs.rerun.result != 'skipped' }}
    runs-on: ubuntu-latest
    permissions:
      contents: read
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: scripts/setup
      - uses: actions/download-artifact@v7
        with:
          pattern: fresh-*
          path: fresh
      - run: scripts/join-reruns fresh leaderboard
      - name: Point the links that leave the folder at the repository
        run: sed -i "s|href=\"\.\./|href=\"$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$GITHUB_SHA/|g" leaderboard/*.html
      - uses: actions/upload-pages-artifact@v5
        with:
          path: leaderboard
      - id: deploy
        uses: actions/deploy-pages@v5

  # Apart from the others, so that no detector's code runs where the token can write to the repository.
  weights:
    needs: rerun
    if: ${{ !cancelled() && needs.rerun.result != 'skipped' }}
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          pattern: fresh-*
          path: fresh
      - name: Publish each entry's weights and result
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          # Two jobs may have made the same entry, and a release takes each name once.
          mkdir assets
          find fresh -type f \( -path '*/weights/*.safetensors' -o -path '*/results/*.json' \) -exec cp {} assets \;
          gh release create "weights-$GITHUB_RUN_NUMBER-$GITHUB_RUN_ATTEMPT" assets/* \
            --target "$GITHUB_SHA" --latest=false --title "Weights of $(date -u +%F)" \
            --notes "The fitted detectors and results of the leaderboard. CONTRIBUTING.md says how to attack them."
