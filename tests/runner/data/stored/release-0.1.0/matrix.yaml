version: 1
runtime: process
targets:
  cpu:
    gpu: none
groups:
  unit:
    tests: tests/test_suite.py
    shards: 2
  script:
    commands:
    - 'true'
  nightly:
    tests: tests/test_suite.py
    optional: true
ci:
  install: false
