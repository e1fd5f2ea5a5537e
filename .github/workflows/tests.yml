name: Lint and test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    # The tests take their outside tools from Debian's packages and from conda-forge, and some need root.
    container:
      image: python:3.11-bookworm
      options: --privileged
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          micromamba-binary-path: /usr/local/bin/micromamba
      - run: python3 -m venv .venv && .venv/bin/pip install --quiet --constraint .ci/constraints.txt nox
      - run: .venv/bin/nox -s lint unit
      # A container job's engine cannot mount the job's files, so the tests that need an engine are left to .ci/run.
      - run: .venv/bin/nox -s tests -- --numprocesses=2 --dist=loadfile -m "not (long or engine)"
