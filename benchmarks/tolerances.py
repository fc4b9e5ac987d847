"""What `tolerances: true` costs on the example suite, and whether the distances that it reports are the true ones.

It uses this machine's GPU if it has one, and needs the example's requirements.
"""

from __future__ import annotations

import argparse
import functools
import json
import math
import shutil
import sys
from pathlib import Path

import timing
import yaml

REPOSITORY = Path(__file__).resolve().parent.parent
# The suite's own arithmetic, which knows nothing of gpumatrix's hooks.
WITNESS = """

def assert_rows_close(actual, expected, tolerance, compare=assert_rows_close):
    import json, os
    compare(actual, expected, tolerance)
    test = os.environ["GPUMATRIX_TARGET"] + " " + os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
    with open("witness.jsonl", "a") as file:
        print(json.dumps([test, row_errors(actual, expected).max().item() / tolerance]), file=file)
"""


def run(folder: Path, arguments: list[str], out: Path, *, tolerances: bool) -> timing.Measure:
    matrix = yaml.safe_load((REPOSITORY / "matrix.yaml").read_text())
    matrix["defaults"]["tolerances"] = tolerances
    (folder / "matrix.yaml").write_text(yaml.safe_dump(matrix, sort_keys=False))
    return timing.gpumatrix(folder, ["--python", sys.executable, *arguments], out)


def check(folder: Path, out: Path) -> bool:
    true: dict[str, float] = {}
    for test, share in map(json.loads, (folder / "witness.jsonl").read_text().splitlines()):
        true[test] = max(share, true.get(test, 0.0))
    metrics = json.loads((out / "report.json").read_text())["metrics"]
    reported = {f"{each['target']} {each['test']}": each["value"] for each in metrics}
    wrong = [test for test, share in true.items() if not math.isclose(share, reported.get(test, math.nan))]
    print(f"{len(true) - len(wrong)} of {len(true)} distances are true; the largest is {max(true.values()):.1%}")
    for test in wrong:
        print(f"  {test}: {reported.get(test)} reported, and {true[test]} true")
    return not wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder for the report of the run that is checked")
    parser.add_argument("arguments", nargs="*", help="for `gpumatrix run`, after --")
    given = parser.parse_args()
    with timing.scratch_folder() as scratch:
        folder, out = scratch / "example", (given.keep or scratch / "checked").resolve()
        shutil.copytree(REPOSITORY / "tests", folder / "tests", ignore=shutil.ignore_patterns("runner"))
        shutil.copy(REPOSITORY / "pyproject.toml", folder)
        helper = folder / "tests/models/accuracy.py"
        source = helper.read_text()
        helper.write_text(source + WITNESS)
        print(run(folder, given.arguments, out, tolerances=True).output)  # which also warms the caches
        is_true = check(folder, out)
        helper.write_text(source)
        ways = {
            name: functools.partial(run, folder, given.arguments, scratch / "out", tolerances=name == "with")
            for name in ("without", "with")
        }
        if given.rounds:
            timing.show("the example suite, without and with tolerances", timing.alternate(ways, given.rounds))
    return int(not is_true)


if __name__ == "__main__":
    sys.exit(main())
