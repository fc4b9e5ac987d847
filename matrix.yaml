# yaml-language-server: $schema=docs/matrix.schema.json
version: 1

# One image is built for each target; they share the heavy layers.
image:
  cuda: "13.0.3"
  requirements: tests/requirements.txt

# A target is a kind of machine. GPUs are matched by compute capability.
targets:
  ada: {gpu: ada, runners: {github: [self-hosted, ada]}}                    # 8.9
  hopper: {gpu: hopper, runners: {github: [self-hosted, hopper]}}           # 9.0
  blackwell: {gpu: blackwell, runners: {github: [self-hosted, blackwell]}}  # 10.0 and 10.3
  cpu: {gpu: none}

defaults:
  workers: auto                # as many tests at a time as fit on each GPU
  tolerances: true             # report how close each test comes to failing

# Each group runs on every target unless it says otherwise, and passes or fails on its own.
groups:
  language:
    tests: tests/models/language
    shards: 2                  # in CI, two jobs for each target
  multimodal:
    tests: tests/models/multimodal
  quantised:
    tests: tests/models/quantised
  pretrained:
    tests: tests/models/pretrained
    optional: true             # downloads weights: runs only when named, or with --optional
  dcp:
    tests: tests/dcp
    targets: [hopper, blackwell, cpu]

# For `gpumatrix ci github`. Another project gives a git URL or a wheel.
ci: {install: .}

# A waiver excuses a known failure or audit finding, and says why.
waivers:
  - {test: tests/runner, reason: "the runner's own tests, which `./nox -s selftest` runs"}
  - {test: benchmarks, reason: "a suite that `./nox -s bench` times"}
  - {test: examples, reason: "each example has a matrix of its own"}
