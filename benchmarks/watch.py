"""From saving a file to its one test's result: `run --watch` beside running pytest again. The test imports torch."""

from __future__ import annotations

import argparse
import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import timing

WAITING = "watch: waiting"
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


def start(command: list[str], folder: Path) -> subprocess.Popen[str]:
    env = {**os.environ, "PYTHONUNBUFFERED": "1"}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, cwd=folder, env=env, text=True, **streams)


def until(process: subprocess.Popen[str], text: str, since: float) -> timing.Measure:
    """The time at which it prints this."""
    shown = []
    for line in process.stdout:
        if text in line:
            return timing.Measure(time.perf_counter() - since, {"passed": 1})
        shown.append(line)
        if WAITING in line:
            break
    sys.exit(f"{''.join(shown)}it did not print {text!r}")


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

        def save(folder: Path) -> float:
            since = time.perf_counter()
            (folder / "kernels.py").write_text(f"def scale(x):\n    return x * 2  # edit {next(edits)}\n")
            return since

        def pytest_again() -> tuple[timing.Measure, timing.Measure]:
            since = save(theirs)
            with start([given.python, "-m", "pytest", "-v", "tests"], theirs) as pytest:
                result = until(pytest, "PASSED", since)
                pytest.communicate()
            return result, timing.Measure(time.perf_counter() - since, result.outcomes)

        def next_round(since: float) -> tuple[timing.Measure, timing.Measure]:
            times = until(watch, "PASSED", since), until(watch, "Passed: 1 test ran", since)
            until(watch, WAITING, since)
            return times

        pytest_again()  # so that neither pays for compiling the libraries
        since = save(ours)
        with start(
            [sys.executable, "-m", "gpumatrix", "run", "--watch", "--python", given.python, "-v"], ours
        ) as watch:
            try:
                first = next_round(since)[1]
                rounds = [(pytest_again(), next_round(save(ours))) for _ in range(given.rounds)]
            finally:
                watch.terminate()
                watch.communicate()
    print(f"one test that imports torch, on {gpu or 'the CPU'}; the watch's first round took {first.seconds:.2f} s")
    for at, title in enumerate(("the test's result", "the end: pytest's exit, or the verdict after the reports")):
        measures = {"pytest again": [each[0][at] for each in rounds], "run --watch": [each[1][at] for each in rounds]}
        timing.show(f"from a save to {title}", measures)


if __name__ == "__main__":
    main()
