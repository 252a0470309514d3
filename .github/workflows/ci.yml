name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    runs-on: ubuntu-latest
    container: debian:12-slim
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        target: [demo, test, test-package]
    steps:
      - run: apt-get update && apt-get install -y git make
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: make ${{ matrix.target }}

  smoke:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        system: [debian-13, ubuntu-22.04, ubuntu-24.04, conda-forge]
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: >-
          sudo env "PATH=$PATH" make test-fresh SYSTEM=${{ matrix.system }} TARGETS=test-smoke
