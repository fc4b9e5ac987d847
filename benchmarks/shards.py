"""How even the shards are, on recorded durations in pytest-split's format, and how long a split takes."""

from __future__ import annotations

import argparse
import json
import random
import statistics
import time
from pathlib import Path

from gpumatrix.planning.collected import Test
from gpumatrix.planning.estimates import estimate
from gpumatrix.planning.shards import plan_shards

DRAWS = 21


def slowest_over_bound(durations: dict[str, float], known: dict[str, float], count: int) -> float:
    tests = [Test(0, name, name.partition("[")[0], name) for name in durations]
    plan = plan_shards(tests, estimate(tests, [known]), "test", count)
    loads = [0.0] * count
    for test, shard in zip(tests, plan.shards, strict=True):
        loads[shard - 1] += durations[test.id]
    return max(loads) / max(sum(loads) / count, *durations.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    for path in parser.parse_args().files:
        durations = json.loads(path.read_text(encoding="utf-8"))
        for count in (8, 32):
            drawn = []
            for seed in range(DRAWS):
                unknown = set(random.Random(seed).sample(sorted(durations), len(durations) // 10))
                known = {name: seconds for name, seconds in durations.items() if name not in unknown}
                drawn.append(slowest_over_bound(durations, known, count))
            print(
                f"{path.stem:12} {count:2} shards: {slowest_over_bound(durations, durations, count):.3f} of the bound; "
                f"a tenth unknown {statistics.median(drawn):.3f} ({min(drawn):.3f} to {max(drawn):.3f}, {DRAWS} draws)"
            )
    draw = random.Random(0)
    tests = [
        Test(0, f"t{n // 1000}.py::f{n // 50}[{n}]", f"t{n // 1000}.py::f{n // 50}", str(n)) for n in range(100_000)
    ]
    known = {test.id: draw.lognormvariate(0, 2) for test in tests if draw.random() > 0.1}
    times = []
    for _ in range(5):
        started = time.process_time()
        plan_shards(tests, estimate(tests, [known]), "test", 32)
        times.append(time.process_time() - started)
    print(f"100,000 tests into 32 shards: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")


if __name__ == "__main__":
    main()
