name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      UV_TORCH_BACKEND: cpu
    strategy:
      fail-fast: false
      matrix:
        command: >-
          ${{ fromJSON(github.event_name == 'schedule'
          && '[".ci/run newest", ".ci/handover wheel 3.10 t446", ".ci/handover git 3.13"]'
          || '[".ci/run"]') }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: ${{ matrix.command }}
