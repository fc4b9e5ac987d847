name: checks

on:
  push:
    branches: [main]
  pull_request:
  merge_group:
  schedule:
    - cron: 47 2 * * *

permissions: {}

concurrency:
  group: ${{ github.workflow }}-${{ github.event.pull_request.number || github.run_id }}
  cancel-in-progress: true

jobs:
  checks:
    name: lint and selftest
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: read
    # The tests start their own Docker Engine and Slurm from Debian's packages, which takes root and a whole /dev.
    container:
      image: debian:12
      options: --privileged --init --volume /tmp
    steps:
      - name: Install git, so that the checkout is a clone
        run: apt-get update -qq && apt-get install -qq --no-install-recommends ca-certificates git
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - name: Run the checks, at night with the slow tests
        run: git config --global --add safe.directory "$PWD" && .ci/run ${{ github.event_name == 'schedule' && '--all' || '' }}
