# Copy to .github/workflows/. Enginery is on no package index, so requirements.txt names a wheel or a repository:
#   enginery[torch] @ git+https://YOUR_HOST/enginery.git@COMMIT
name: Engines
on:
  schedule:
    - cron: "30 1 * * *"
  workflow_dispatch:
jobs:
  nightly:
    runs-on: ubuntu-latest
    env:
      ENGINERY_STORE: ${{ github.workspace }}/.store
    steps:
      - uses: actions/checkout@v4
        with: {lfs: true}
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: pip install -r requirements.txt
      - uses: actions/cache/restore@v4
        with:
          path: .store
          key: enginery-${{ github.run_id }}
          restore-keys: enginery-
      - run: enginery nightly --config configs
      - if: always()
        run: |
          cat out/summary.md >> "$GITHUB_STEP_SUMMARY"
          enginery gc --max-size 5GiB
      # Saved on a bad night too, or the next one could not tell what is new.
      - if: always()
        uses: actions/cache/save@v4
        with:
          path: .store
          key: enginery-${{ github.run_id }}
      # The report and each kit hold a few of your samples. To publish engines, use `enginery release`.
      - if: always()
        uses: actions/upload-artifact@v4
        with: {name: engines, path: out}
