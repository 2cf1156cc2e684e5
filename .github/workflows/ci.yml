name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12"]
    # .ci/run installs Debian's chromium; Ubuntu offers it only as a snap.
    container:
      image: python:${{ matrix.python }}-bookworm
      options: --shm-size 2g
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
