"""Cold, carried and warm compiler caches on this machine's GPU, beside serial pytest and xdist.

It needs torch, transformers, CuPy and pytest-xdist, and checkouts of cupy/cupy and linkedin/Liger-Kernel.
"""

from __future__ import annotations

import argparse
import json
import os
import shlex
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import timing
import yaml
from suites import SUITES as PUBLIC


@dataclass(frozen=True)
class Suite:
    tests: list[str]
    edit: tuple[str, str, str]  # changes one kernel and no outcome: the file, the old text and the new
    args: tuple[str, ...] = ()


_CUPY = "logic_tests statistics_tests/test_order.py math_tests/test_misc.py math_tests/test_trigonometric.py"
_CUPY += " core_tests/test_ndarray_elementwise_op.py core_tests/test_userkernel.py"
SUITES = {
    "cupy": Suite(
        [f"tests/cupy_tests/{name}" for name in _CUPY.split()],
        ("tests/cupy_tests/core_tests/test_userkernel.py", "z = x + y;", "z = y + x;"),
        ("-k", "not broadcast"),
    ),
    "liger": Suite(
        [*PUBLIC["liger"].tests, *(f"test/transformers/test_{name}.py" for name in ("dyt", "kl_div", "tvd"))],
        ("src/liger_kernel/ops/relu_squared.py", "y_row = relu_x * relu_x", "y_row = relu_x * relu_x * 1"),
        ("-k", "not dyt or 4096"),  # one of the four widths for which it autotunes
    ),
    "compiled": Suite(["test_compiled.py"], ("blocks.py", "+ 1e-6)", "+ 2e-6)")),
}


class Comparison:
    """A machine is a home folder and a temporary one, since all caches lie in those."""

    def __init__(self, name: str, source: Path, scratch: Path, keep: Path, limit: float) -> None:
        self._name, self._suite, self._source = name, SUITES[name], source
        self._scratch, self._keep, self._limit = scratch, keep, limit
        self._carried = scratch / f"{name}-carried"

    def new_machine(self, *, edited: bool = False) -> Path:
        machine = Path(tempfile.mkdtemp(dir=self._scratch))
        checkout = machine / "checkout"
        ignored = shutil.ignore_patterns(".git", "__pycache__")
        shutil.copytree(self._source, checkout, ignore=ignored, copy_function=shutil.copyfile)
        group = {"tests": self._suite.tests, "args": shlex.join(self._suite.args), "workers": "auto"}
        matrix = {"version": 1, "targets": {"gpu": {"gpu": "any"}}, "groups": {self._name: group}}
        (checkout / "matrix.yaml").write_text(yaml.safe_dump(matrix))
        if edited:
            file, old, new = self._suite.edit
            text = (checkout / file).read_text()
            if old not in text:
                sys.exit(f"{file} lacks {old!r}; check out the release that docs/design/benchmarks.md names")
            (checkout / file).write_text(text.replace(old, new, 1))
        (machine / "tmp").mkdir()
        return machine

    def peer(self, machine: Path, workers: int, limit: float) -> timing.Measure:
        arguments = [*self._suite.tests, *self._suite.args, f"-n{workers}"]
        return timing.pytest(machine / "checkout", arguments, _variables(machine), limit=limit)

    def ours(self, machine: Path, label: str) -> timing.Measure:
        out = self._keep / f"{self._name}-{label}"
        arguments = ["--cache", str(self._carried)]
        measure = timing.gpumatrix(machine / "checkout", arguments, out, _variables(machine), self._limit)
        spent = json.loads((out / "report.json").read_text(encoding="utf-8"))["cells"][0].get("time_spent")
        if spent and spent["cores_busy"] is not None:
            start_up = spent["startup"] + spent["collection"]
            work = max(spent["cores_busy"] / spent["cores"], spent["gpu_busy"] or 0) * spent["tests"]
            print(f"  {label}: the limit is {start_up + work:.1f} s; {spent}", flush=True)
        return measure

    def sweep(self, peers: list[int], machine: Path | None) -> tuple[dict[str, list[timing.Measure]], Path]:
        """Each on a new machine, unless one is given. A peer is stopped once it can no longer be the best."""
        measures, limit, warmed = {}, self._limit, None
        for workers in peers:
            used = machine or self.new_machine()
            measure = self.peer(used, workers, limit)
            measures[f"-n {workers}" if workers else "serial"] = [measure]
            if not measure.was_stopped and "failed" not in measure.outcomes:
                limit, warmed = measure.seconds, used
        return dict(sorted(measures.items(), key=lambda pair: pair[1][0].seconds)), warmed or used

    def measure(self, cold_peers: list[int], warm_peers: list[int]) -> None:
        ours = {"gpumatrix, cold": [self.ours(self.new_machine(), "cold")]}
        machine = self.new_machine(edited=True)
        ours["gpumatrix, carried"] = [self.ours(machine, "carried")]
        peers, warmed = self.sweep(cold_peers, None)
        timing.show(f"{self._name}: beside cold peers", peers | ours)
        if warm_peers:
            ours = {"gpumatrix, warm": [self.ours(machine, "warm")]}
            timing.show(f"{self._name}: warm on both sides", self.sweep(warm_peers, warmed)[0] | ours)


def _variables(machine: Path) -> dict[str, str]:
    return {"HOME": str(machine), "XDG_CACHE_HOME": str(machine / ".cache"), "TMPDIR": str(machine / "tmp")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--cupy", type=Path, help="a folder with the `tests` and pyproject.toml of cupy/cupy")
    parser.add_argument("--liger", type=Path, help="a checkout of linkedin/Liger-Kernel")
    parser.add_argument("--cold", type=int, nargs="*", default=[16, 8, 4, 0], help="xdist's -n; 0 is serial")
    parser.add_argument("--warm", type=int, nargs="*", default=[8, 16, 4, 0], help="likewise, with warm caches")
    parser.add_argument("--limit", type=float, default=900, help="the seconds after which any run is stopped")
    parser.add_argument("--keep", type=Path, help="a folder for the runs' reports")
    given = parser.parse_args()
    sources = {"cupy": given.cupy, "liger": given.liger, "compiled": Path(__file__).with_name("compiled")}
    if unnamed := [name for name in given.suites if sources[name] is None]:
        parser.error(f"give --{unnamed[0]}")
    os.environ["HF_HUB_OFFLINE"] = "1"
    with timing.scratch_folder() as scratch:
        for name in given.suites:
            comparison = Comparison(name, sources[name], scratch, (given.keep or scratch).resolve(), given.limit)
            comparison.measure(given.cold, given.warm)


if __name__ == "__main__":
    main()
