"""From saving a file to its one test's verdict: `run --watch` beside running pytest again. The test imports torch."""

from __future__ import annotations

import argparse
import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

import timing

GOAL = 4.0
TEST = """\
import torch

from kernels import scale


def test_scale():
    assert scale(torch.ones(1024, device="{device}")).sum().item() == 2048
"""


def project(scratch: Path, has_gpu: bool) -> Path:
    folder = scratch / "project"
    (folder / "tests").mkdir(parents=True)
    (folder / "tests" / "test_scale.py").write_text(TEST.format(device="cuda" if has_gpu else "cpu"))
    target = "gpu: {gpu: any}" if has_gpu else "cpu: {gpu: none}"
    (folder / "matrix.yaml").write_text(f"version: 1\ntargets: {{{target}}}\ngroups: {{unit: {{tests: tests}}}}\n")
    return folder


class Watch:
    def __init__(self, folder: Path, python: str) -> None:
        self._folder = folder
        command = [sys.executable, "-m", "gpumatrix", "run", "--watch", "--python", python]
        self.process = subprocess.Popen(
            command, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def next_verdict(self, since: float) -> timing.Measure:
        """The time is that of the summary, by when the test's process has ended and the reports are written."""
        shown, seconds = [], None
        for line in self.process.stdout:
            shown.append(line)
            if line.startswith("Report: "):
                seconds = time.perf_counter() - since
            elif line.startswith("watch: waiting") and seconds:
                report = json.loads((self._folder / ".gpumatrix" / "run" / "report.json").read_text(encoding="utf-8"))
                return timing.Measure(seconds, report["cells"][0]["counts"])
            elif line.startswith("watch: waiting"):
                break
        sys.exit("".join(shown))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="an interpreter with torch and pytest")
    parser.add_argument("--cpu", action="store_true", help="leave the GPU out, even if there is one")
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    with timing.scratch_folder() as scratch:
        ask = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
        gpu = "" if given.cpu else subprocess.check_output([given.python, "-c", ask], text=True).strip()
        ours, theirs = project(scratch / "ours", bool(gpu)), project(scratch / "theirs", bool(gpu))
        edits = itertools.count()

        def save(folder: Path) -> None:
            (folder / "kernels.py").write_text(f"def scale(x):\n    return x * 2  # edit {next(edits)}\n")

        def pytest_again() -> timing.Measure:
            save(theirs)
            return timing.pytest(theirs, ["tests"], python=given.python)

        def next_round() -> timing.Measure:
            since = time.perf_counter()
            save(ours)
            return watch.next_verdict(since)

        pytest_again()  # so that neither pays for compiling the libraries
        save(ours)
        watch = Watch(ours, given.python)
        try:
            watch.next_verdict(time.perf_counter())
            measures = timing.alternate({"pytest again": pytest_again, "run --watch": next_round}, given.rounds)
        finally:
            watch.process.terminate()
            watch.process.communicate()
    timing.show(f"from a save to the verdict on one test that imports torch, on {gpu or 'the CPU'}", measures)
    slow, fast = map(timing.median, measures.values())
    if any(run.outcomes != {"passed": 1} for runs in measures.values() for run in runs):
        sys.exit("the test did not always pass")
    if slow / fast < GOAL:
        sys.exit(f"the goal is {GOAL:g} times as fast")


if __name__ == "__main__":
    main()
