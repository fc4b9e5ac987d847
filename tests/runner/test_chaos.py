"""Faults at random among healthy tests, across workers, shards, kills and resumes. CHAOS_SEEDS says how many seeds."""

import os
import random

import pytest

from support.marks import slow
from support.project import wait_for

HEALTHY = [
    "pass",
    "time.sleep(0.05)",
    "print('x' * 100_000)",
    "stub_gpu.allocate(100)",
    "subprocess.Popen(['sleep', '1000'], start_new_session=True)",
    "os.closerange(0, 256)",
    "os.fork() and os.wait()",
]
FAULTY = {
    "assert False": "failed",
    "pytest.exit('stop', returncode=0)": "failed",
    "stub_gpu.spoil()": "failed",
    "stub_gpu.allocate(10**6)": "failed",
    "raise OSError(98, 'Address already in use')": "failed",
    "os._exit(0)": "crashed",
    "ctypes.string_at(0)": "crashed",
    "os.kill(os.getpid(), signal.SIGKILL)": "crashed",
    "time.sleep(1000)": "timeout",
}


def write_suite(project, rng):
    """Returns each test's right outcome."""
    expected = {}
    share_faulty = rng.choice([0, 0.2, 0.5])
    for file in range(3):
        lines = [rng.choice(["", "", "stub_gpu.init()"])]
        for number in range(rng.randint(2, 7)):
            name = f"test_{file}_{number}"
            body = rng.choice(list(FAULTY) if rng.random() < share_faulty else HEALTHY)
            expected[name] = FAULTY.get(body, "passed")
            marker = rng.choice(["", "", "", "needs_gpu(exclusive=True)", "xdist_group('together')"])
            marker = "timeout(0.2)" if expected[name] == "timeout" else marker
            lines += [f"@pytest.mark.{marker}" * bool(marker), f"def {name}(): {body}"]
        project.suite("\n".join(lines), f"tests/test_{file}.py")
    if rng.random() < share_faulty:
        project.suite(rng.choice(["os.abort()", "raise ValueError"]), "tests/test_broken.py")
        expected["tests/test_broken.py"] = "failed"
    return expected


def run_shard(project, rng, shard, out):
    arguments = ["--shard", shard, "--resume"]
    for _ in range(rng.choice([0, 0, 1, 2])):
        process = project.start("run", "--out", out, *arguments)
        enough = len(project.lines(f"{out}/events.jsonl")) + rng.randint(1, 12)
        wait_for(lambda: process.poll() is not None or len(project.lines(f"{out}/events.jsonl")) >= enough)  # noqa: B023
        rng.choice([process.kill, process.terminate])()
        project.finish(process)
        wait_for(lambda: not project.processes(), "the agents to end")
    return project.run(*arguments, out=out)


@pytest.mark.parametrize("seed", [0, 1, *(slow(seed) for seed in range(2, int(os.environ.get("CHAOS_SEEDS", "6"))))])
def test_every_test_gets_its_one_right_result(project, seed):
    rng = random.Random(seed)
    project.with_gpus(*["H100"] * rng.randint(1, 2))
    project.matrix(
        workers=rng.choice([1, 2, 3, "auto"]),
        isolate=rng.choice(["none", "none", "file", "test"]),
        split=rng.choice(["test", "test", "file"]),
        retries=1,
    )
    expected = write_suite(project, rng)
    count = rng.randint(1, 3)
    for index in range(1, count + 1):
        run = run_shard(project, rng, f"{index}/{count}", f"shards/{index}")
        assert run.code == int(any(outcome != "passed" for outcome in run.outcomes.values())), run.output
    merged = project.merge("shards", "--all")
    assert merged.outcomes == expected, merged.output
    assert merged.code == int(set(expected.values()) != {"passed"})
    assert merged.cell["reason"] is None
