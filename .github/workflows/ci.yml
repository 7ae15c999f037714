name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      PIP_NO_CACHE_DIR: "1" # saves disk: four environments install torch
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the install test clones this checkout
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.11
            3.12
      - run: .ci/run
