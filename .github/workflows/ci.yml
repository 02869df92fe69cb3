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
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: STAGES=ci ci/images
      # The tests make network namespaces, and git wants to own its checkout.
      - run: >-
          docker run --rm --privileged --shm-size 2g --volume "$PWD:/checkout:ro" ofi-nccl-ci
          sh -c 'cp -r /checkout/. . && .ci/run'

  packages:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - run: ci/check-dist
      - uses: actions/upload-artifact@v4
        with:
          name: packages-${{ runner.arch }}
          path: dist/

  runtime-image:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: STAGES=runtime ci/images
