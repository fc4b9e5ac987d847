"""What --reuse saves on a project's real commits, whether it ever skips a failure, and what recording costs.

Give it a clone of one of these projects. It needs Python 3.12 or later, with that project's test dependencies.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import timing
import yaml
from edits import Edit, edits
from suites import SUITES


@dataclass(frozen=True)
class Project:
    commit: str  # the last of the replay
    package: str  # the folder of its sources
    tests: tuple[str, ...] = ("tests",)
    args: tuple[str, ...] = ()
    gpu: bool = False
    paths: tuple[str, ...] = ()  # the group's
    edited: tuple[str, ...] = ()  # only the files with one of these in their paths, where the tests cover just those


_LIGER_TESTS = tuple(SUITES["liger"].tests)
_LIGER_OPS = (*(test.replace("test/transformers/test_", "kernel/ops/") for test in _LIGER_TESTS), "kernel/ops/utils.py")
PROJECTS = {
    "rich": Project("42899d8a", "rich"),
    # That file has 30,000 cases, which are deselected and yet take most of the suite's time to collect.
    "click": Project("2c8cd3ac", "src/click", args=("--ignore=tests/test_stream_lifecycle.py",)),
    "markdown-it-py": Project("v4.0.0", "markdown_it"),
    "toolz": Project("1.1.0", "toolz", ("toolz/tests",)),
    "liger": Project("v0.8.2", "src/liger_kernel", _LIGER_TESTS, gpu=True, edited=_LIGER_OPS),
}
_FAILED_FILE = re.compile(r"^(?:FAILED|ERROR) ([^\s:]+)", re.MULTILINE)


class Checkout:
    def __init__(self, project: Project, clone: Path, scratch: Path) -> None:
        self.project, self.root, self._out = project, scratch / "checkout", scratch / "out"
        self.records, self._clone, self._scratch = scratch / "records", clone, scratch
        subprocess.run(["git", "clone", "-q", "--shared", "--no-checkout", clone, self.root], check=True)
        self._env = {"PYTHONPATH": str((self.root / project.package).parent), "HF_HUB_OFFLINE": "1"}
        self._leases = {"GPUMATRIX_LEASE_DIR": str(scratch / "leases")}  # so that several plans collect at once
        self._writes = 0

    def another(self, name: str) -> Checkout:
        """With the same records."""
        other = Checkout(self.project, self._clone, self._scratch / name)
        other.records = self.records
        other.go_to(self.project.commit)
        return other

    def git(self, *arguments: str) -> list[str]:
        done = subprocess.run(["git", *arguments], cwd=self.root, capture_output=True, text=True, check=True)
        return done.stdout.splitlines()

    def go_to(self, commit: str) -> None:
        self.git("checkout", "-qf", commit)
        tests = [test for test in self.project.tests if (self.root / test).exists()]
        workers = "auto" if self.project.gpu else 1
        group = {"tests": tests, "args": list(self.project.args), "workers": workers, "env": self._env}
        group |= {"paths": list(self.project.paths)} if self.project.paths else {}
        targets = {"here": {"gpu": "any" if self.project.gpu else "none"}}
        matrix = {"version": 1, "targets": targets, "groups": {"all": group}}
        (self.root / "matrix.yaml").write_text(yaml.safe_dump(matrix))

    def write(self, file: str, content: bytes | None) -> None:
        """Bytecode goes by a file's size and its time in whole seconds."""
        if content is None:
            (self.root / file).unlink()
            return
        self._writes += 1
        (self.root / file).write_bytes(content)
        os.utime(self.root / file, (self._writes, self._writes))

    def run(self, *, reuse: bool = True) -> timing.Measure:
        return timing.gpumatrix(self.root, ["--reuse", str(self.records)] * reuse, self._out)

    def share_that_ran(self) -> float:
        results = json.loads((self._out / "report.json").read_bytes())["results"]
        total = sum(result["duration"] for result in results)
        return sum(result["duration"] for result in results if "reused" not in result) / total if total else 1.0

    def files_to_run(self) -> tuple[dict[str, str], int] | None:
        """With their reasons, and how many there are in all. None if pytest cannot start, which is red anyway."""
        command = [sys.executable, "-m", "gpumatrix", "plan", "--runtime", "process", "--json", "--reuse", self.records]
        done = subprocess.run(command, cwd=self.root, env=os.environ | self._leases, capture_output=True, text=True)
        (cell,) = json.loads(done.stdout or sys.exit(done.stderr))["reuse"]
        return ({each["file"]: each["reason"] for each in cell["to_run"]}, cell["files"]) if cell["files"] else None

    def failing_files(self, limit: float) -> set[str] | None:
        """In a full run of plain pytest. None if that does not end."""
        options = ["-q", "-rfE", "--tb=no", "--continue-on-collection-errors", "-pno:cacheprovider"]
        guard = [] if self.project.gpu else ["prlimit", f"--as={4 << 30}"]  # an edit may make a loop endless
        command = [*guard, sys.executable, "-m", "pytest", *options, *self.project.args, *self.project.tests]
        ran = timing.run(command, self.root, self._env, limit)
        return None if ran.code is None else set(_FAILED_FILE.findall(ran.output)) or ({"all"} if ran.code else set())


def replay(checkout: Checkout, count: int) -> None:
    """Each commit runs with the records of those before it, and its tests count by their times."""
    first, *commits = reversed(checkout.git("rev-list", "--first-parent", f"-{count + 1}", checkout.project.commit))
    checkout.go_to(first)
    checkout.run()
    shares = []
    for commit in commits:
        checkout.go_to(commit)
        why = "".join(re.findall(r"reuse: (.*)", checkout.run().output))
        shares.append(checkout.share_that_ran())
        print(f"  {commit[:8]} {shares[-1]:4.0%} {why}")
    print(f"{statistics.mean(shares):.0%} of the test time ran, on average over {len(shares)} commits")
    checkout.run()
    print(f"{checkout.share_that_ran():.1%} ran on the last of them again")


def try_edits(checkout: Checkout, count: int, seed: int, kinds: list[str], jobs: int) -> int:
    """Returns how many breaking edits had a failing file that reuse would have left out."""
    checkout.go_to(checkout.project.commit)
    limit = 30 + 5 * checkout.run().seconds
    checkouts = [checkout, *(checkout.another(str(number)) for number in range(1, jobs))]
    with ThreadPoolExecutor(2) as pool:
        failing, planned = pool.submit(checkout.failing_files, 10 * limit), pool.submit(checkouts[-1].files_to_run)
    already = failing.result() or set()
    print(f"with no edit, these fail and do not count: {sorted(already)}; these would run: {planned.result()}")
    waiting = (edit for edit in _edits_of(checkout, seed) if not kinds or edit.kind in kinds)
    breaking, missed, shares = Counter[str](), 0, []
    while breaking.total() < count and (batch := list(itertools.islice(waiting, jobs))):
        with ThreadPoolExecutor(jobs) as pool:
            results = list(pool.map(functools.partial(_try, limit=limit, already=already), checkouts, batch))
        for edit, skipped, share in ((edit, *found) for edit, found in zip(batch, results, strict=True) if found):
            breaking[edit.kind] += 1
            missed += bool(skipped)
            shares.append(share)
            print(f"  {edit.kind} {edit.file}:{edit.line}: {share:.0%} run" + f"; MISSED {skipped}" * bool(skipped))
    print(f"{missed} of {breaking.total()} breaking edits {dict(breaking)} had a failure that reuse would skip")
    print(f"{statistics.mean(shares):.0%} of the files would run, on average")
    return missed


def _edits_of(checkout: Checkout, seed: int) -> Iterator[Edit]:
    project = checkout.project
    tops = (project.package, *{test.partition("/")[0] for test in project.tests})
    tracked = [f for f in checkout.git("ls-files", *tops) if any(part in f for part in project.edited or [""])]
    python = [file for file in tracked if file.endswith(".py")]
    sources = [file for file in python if file.startswith(project.package) and "/tests/" not in file]
    folders = {Path(test).parent if test.endswith(".py") else Path(test) for test in project.tests}
    helpers = {str(folder / "conftest.py") for folder in (Path(), *folders)}
    helpers |= {file for file in python if file not in sources and not Path(file).name.startswith("test_")}
    return edits(checkout.root, sources, sorted(helpers), [file for file in tracked if file not in python], seed)


def _try(checkout: Checkout, edit: Edit, limit: float, already: set[str]) -> tuple[list[str], float] | None:
    """The failing files that would not run, and the share of files that would. None if nothing new fails."""
    original = path.read_bytes() if (path := checkout.root / edit.file).exists() else None
    checkout.write(edit.file, edit.content)
    try:
        failing = (checkout.failing_files(limit) or set()) - already
        if not failing:
            return None
        planned = checkout.files_to_run()
        if planned is None:
            return [], 1.0
        skipped = failing - planned[0].keys()
        again = checkout.failing_files(limit) if skipped else None
        if flaky := set() if again is None else skipped - again:
            print(f"  with {edit.file}:{edit.line}, these failed once and then passed: {sorted(flaky)}")
        return (sorted(skipped - flaky), len(planned[0]) / planned[1]) if failing - flaky else None
    finally:
        checkout.write(edit.file, original)


def cost(checkout: Checkout, rounds: int) -> None:
    def record() -> timing.Measure:
        shutil.rmtree(checkout.records, ignore_errors=True)
        return checkout.run()

    checkout.go_to(checkout.project.commit)
    checkout.run(reuse=False)  # it warms the compilers' caches
    commands = {"without --reuse": functools.partial(checkout.run, reuse=False), "recording": record}
    timing.show("every test runs", timing.alternate(commands, rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["replay", "edits", "cost"])
    parser.add_argument("project", choices=PROJECTS)
    parser.add_argument("clone", type=Path)
    parser.add_argument("--count", type=int, help="of commits (40), breaking edits (100) or rounds (3)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kinds", nargs="+", default=[], help="only these kinds of edit, such as kernel")
    parser.add_argument("--jobs", type=int, default=1, help="how many edits are tried at once")
    parser.add_argument("--keep", type=Path, help="a folder for the checkout, its records and the last report")
    parser.add_argument("--commit", help="the one to measure, or the last to replay, in the place of the usual")
    parser.add_argument("--paths", nargs="+", default=[], help="the group's `paths`")
    given = parser.parse_args()
    project = replace(PROJECTS[given.project], commit=given.commit or PROJECTS[given.project].commit)
    project = replace(project, paths=tuple(given.paths))
    with timing.scratch_folder() as scratch:
        os.environ.setdefault("TRITON_CACHE_DIR", str(scratch / "triton"))  # shared with plain pytest
        checkout = Checkout(project, given.clone.resolve(), (given.keep or scratch).resolve())
        if given.measure == "replay":
            replay(checkout, given.count or 40)
        elif given.measure == "cost":
            cost(checkout, given.count or 3)
        elif try_edits(checkout, given.count or 100, given.seed, given.kinds, given.jobs):
            sys.exit(1)


if __name__ == "__main__":
    main()
