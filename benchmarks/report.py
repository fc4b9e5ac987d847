"""Merges and renders a large matrix, and opens its page: python benchmarks/report.py [TESTS]

The event logs are generated: TESTS tests (100,000) on each of 3 targets, in 4 shards, with 1% failing and 3% skipped.
The yardstick is merely parsing the same logs with json.loads. It needs the `test` extra, and Chromium.
"""

import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from timing import scratch_folder

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "runner"))

from support.browser import launched

STORED_LOG = Path(__file__).parents[1] / "tests/runner/data/stored/1/run/events.jsonl"
TARGETS = ("ada", "hopper", "blackwell")
SHARDS, WORKERS, ROUNDS = 4, 8, 3
PARSE = "import json, sys\nfor name in sys.argv[1:]:\n    for line in open(name, 'rb'): json.loads(line)"


def shard_events(tests: int, night: int, target: int, shard: int):
    header = json.loads(STORED_LOG.read_text().partition("\n")[0])
    chance = random.Random(f"{night} {target} {shard}")
    start = header["time"] + night * 86400
    gpu = header["gpus"][target] | {"uuid": f"GPU-{target}{shard}000000-0000-0000-0000-000000000000"}
    cell = header["cells"][0] | {"target": TARGETS[target]}
    run = {"id": f"{night}{target}{shard}", "time": start, "shard": [shard, SHARDS], "gpus": [gpu], "cells": [cell]}
    yield header | run | {"commit": str(night) * 40, "waivers": []}
    yield {"event": "runtime", "time": start, "name": "docker"}
    here = {"time": start, "cell": 0}
    yield {"event": "started", **here}
    yield {"event": "proven", **here, "gpus": [gpu["uuid"]]}
    ids = (
        f"tests/kernels/test_op{n // 1000}.py::test_case{n // 50}[bfloat16-{n % 50}-4096-True]" for n in range(tests)
    )
    planned = [[0, test, f"{n:012x}", n % SHARDS + 1] for n, test in enumerate(ids)]
    plan = {"entries": [None], "collection": "c", "digest": "d", "tests": planned, "visited": [], "deselected": []}
    yield {"event": "plan", **here, **plan}
    clocks = [start] * WORKERS
    for place in range(shard - 1, tests, SHARDS):
        worker, duration = clocks.index(min(clocks)), round(chance.expovariate(4), 6)
        clocks[worker] += duration
        fields = {"outcome": "passed", "gpus": [gpu["uuid"]], "peak_memory_mib": chance.randrange(1000, 1400)}
        if (roll := chance.random()) < 0.01:
            message = f"assert {roll:.5f} < 0.0001"
            traceback = "    compare(a, b)\n" * 100 + f"E   {message}\ntests/kernels/test_op{place // 1000}.py:9: Error"
            fields |= {"outcome": "failed", "message": message, "traceback": traceback, "output": f"{roll}\n" * 50}
        elif roll < 0.04:
            fields |= {"outcome": "skipped", "message": "this size is not supported"}
        timing = {"time": round(clocks[worker], 6), "duration": duration}
        yield {"event": "attempt", "cell": 0, "test": place, "worker": worker + 1, **timing, **fields}
    yield {"event": "finished", "time": max(clocks), "cell": 0, "seconds": max(clocks) - start}
    yield {"event": "end", "time": max(clocks), "interrupted": False}


def write_night(folder: Path, tests: int, night: int) -> list[Path]:
    logs = []
    for target in range(len(TARGETS)):
        for shard in range(1, SHARDS + 1):
            logs.append(folder / f"{TARGETS[target]}-{shard}" / "events.jsonl")
            logs[-1].parent.mkdir(parents=True)
            with logs[-1].open("w") as file:
                for event in shard_events(tests, night, target, shard):
                    print(json.dumps(event, separators=(",", ":")), file=file)
    return logs


def measure(folder: Path, code: int, *arguments: object) -> tuple[float, float, float]:
    """Seconds, seconds of CPU, and the peak MiB of its largest process."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) != code:
        sys.exit(f"{arguments}: exit {os.waitstatus_to_exitcode(status)}, not {code}")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def show(label: str, runs: Sequence[tuple[float, float, float]]) -> None:
    wall, cpu, peak = zip(*runs, strict=True)
    spread = f"{min(wall):.1f} to {max(wall):.1f}, {len(wall)} runs"
    print(f"{label}: {median(wall):.1f} s ({spread}), {median(cpu):.1f} s of CPU, at most {max(peak):.0f} MiB")


def measure_page(path: Path) -> None:
    print(f"report.html: {path.stat().st_size / 1e6:.0f} MB")
    with launched("chromium") as browser:
        page = browser.new_page()
        page.goto("about:blank")
        steps = [
            ("opening it", lambda: page.goto(path.as_uri()), "table.grid"),
            ("the table of tests", lambda: page.click("nav.tabs >> text=Tests"), "table.tests"),
            ("a search", lambda: page.fill("[type=search]", "test_case7[bfloat16-7-"), "text=/^1 of /"),
            ("the timeline", lambda: page.click("nav.tabs >> text=Timeline"), "canvas[width]"),
        ]
        for label, act, shown in steps:
            started = time.perf_counter()
            act()
            page.wait_for_selector(shown)
            page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
            print(f"  {label}: {time.perf_counter() - started:.2f} s until painted")


def main(tests: int) -> None:
    with scratch_folder() as folder:
        logs = write_night(folder / "first", tests, 1)
        write_night(folder / "second", tests, 2)
        report = ("-m", "gpumatrix", "report")
        commands = {
            "yardstick": (0, "-c", PARSE, *logs),
            "report": (1, *report, "first", "--out", "one"),
            "report --baseline": (1, *report, "second", "--baseline", "one", "--out", "two"),
        }
        measure(folder, 1, *report, STORED_LOG, "--out", "warm")  # compiles the bytecode
        rounds = [[measure(folder, *command) for command in commands.values()] for _ in range(ROUNDS)]
        for label, runs in zip(commands, zip(*rounds, strict=True), strict=True):
            show(label, runs)
        print(f"report over yardstick: {median(report[0] / yardstick[0] for yardstick, report, _ in rounds):.2f}")
        for out in ("one", "two"):
            with (folder / out / "report.json").open() as file:
                assert sum('"repro":' in line for line in file) == tests * len(TARGETS)
        measure_page(folder / "two" / "report.html")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
