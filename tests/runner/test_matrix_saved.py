"""A matrix as people really write and save it gives the same plan."""

import json

TIDY = """\
version: 1
runtime: process
targets:
  big: {gpu: {capability: hopper, memory: 80GiB}}
groups:
  unit: {tests: "my tests/déjà vu", shards: 2, timeout: 10m}
"""
AS_TYPED = """\
version: "1"
runtime: Process
x-usual: &usual
    shards: '2'
    timeout: 10 min   # enough
targets:
    big:
        gpu: {capability: CAPABILITY, memory: 80 GiB}
groups:
    unit:
        <<: *usual
        tests:
        - ./my tests/déjà vu/
"""


def test_the_plan_is_the_same(project):
    project.with_gpus("H200")
    project.suite("def test_a(): pass\ndef test_b(): pass", "my tests/déjà vu/test_it.py")

    def plan(text, encoding):
        (project.root / "matrix.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert project.paste("gpumatrix plan --json > plan.json").code == 0
        return json.loads((project.root / "plan.json").read_text())["shards"]

    tidy = plan(TIDY, "utf-8")
    assert [(len(shard["tests"]), shard["approximate"]) for shard in tidy] == [(1, False), (1, False)]
    for capability, encoding in {"Hopper": "utf-8-sig", "H200": "utf-16", "sm_90": "utf-8", "9.0": "utf-32"}.items():
        assert plan(AS_TYPED.replace("CAPABILITY", capability), encoding) == tidy
