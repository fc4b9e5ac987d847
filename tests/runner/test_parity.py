"""The parity check must be able to fail, and must not take a listed test's dependence on order on trust."""

import json
import os
import subprocess
import sys
from pathlib import Path

from support.fleet import Fleet

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
CHECK = """
import sys, parity
from suites import SUITES, OrderDependent, Suite
listed = OrderDependent("*::test_needs_the_first", "it reads a global"), OrderDependent("*::test_tells", "no")
SUITES["mine"] = Suite("mine", "1", ["test_mine.py"], gpu=True, order_dependent=listed)
sys.exit(parity.main())
"""
SUITE = """
import os, pytest
RUNNER, written = "gpumatrix" if "GPUMATRIX_TARGET" in os.environ else "pytest", []
def test_first(): written.append(1)
def test_needs_the_first(): assert written
def test_tells(): assert RUNNER == "pytest"
@pytest.mark.parametrize("runner", [RUNNER])
def test_named(runner): pass
@pytest.mark.parametrize("thing", [object(), object()], ids=repr)
def test_address(thing): pytest.xfail()
"""


def test_it_finds_each_kind_of_difference_and_excuses_only_what_pytest_repeats(tmp_path):
    (tmp_path / "checkout").mkdir()
    (tmp_path / "checkout" / "test_mine.py").write_text(SUITE)
    flags = ["--this-python", "--checkout", tmp_path / "checkout", "--side-by-side", "--ways", "isolate"]
    ran = subprocess.run(
        [sys.executable, "-c", CHECK, "mine", *flags, "--work", tmp_path / "work", "--keep", tmp_path / "kept"],
        cwd=BENCHMARKS,
        env={**os.environ, **Fleet(tmp_path / "fleet", ["H100"]).env, "PYTHONPYCACHEPREFIX": ""},
        capture_output=True,
        text=True,
    )

    assert ran.returncode == 1, ran.stdout + ran.stderr
    assert "| mine | as given | 6 | 3, and 1 by order |" in (tmp_path / "kept" / "table.md").read_text()
    assert (tmp_path / "kept" / "mine" / "isolate-differences.txt").read_text().splitlines() == [
        "test_mine.py::test_needs_the_first is failed, and under pytest passed; "
        "plain pytest agrees in another order: it reads a global",
        "test_mine.py::test_tells is failed, and under pytest passed",
        "test_mine.py::test_named[pytest] is absent, and under pytest passed",
        "test_mine.py::test_named[gpumatrix] is passed, and under pytest absent",
    ]
    kept = json.loads((tmp_path / "kept" / "mine" / "pytest.json").read_text())
    assert [outcome for _, outcome in kept["outcomes"]] == ["passed"] * 4 + ["xfailed"] * 2
