name: Pull request
on:
  pull_request:
concurrency:
  group: pull-request-${{ github.ref }}
  cancel-in-progress: true
permissions:
  contents: read
env:
  PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }} # optional: spares the download of CUDA
jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run
  rehearsal:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install hatch==1.18.2
      - name: Rehearse the families that the change touches
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: |
          families=$(python ci/pull_request.py families "$BASE")
          for family in $families; do
            hatch run "models/$family:nightly" --rehearse
          done
