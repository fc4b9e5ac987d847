"""Which changes to the checkout a watch takes for saves."""

import itertools
import os

import pytest

from gpumatrix.matrix.load import load_matrix
from gpumatrix.watch.saves import Saves


@pytest.fixture
def saves(project):
    for name in ("tests/test_a.py", "tests/test_b.py", "tests/golden.txt", "notes.txt", "requirements.txt"):
        project.write(name, "")
    project.write(".gitignore", "/ignored*\n/requirements.txt")
    project.matrix({"image": {"requirements": "requirements.txt"}})
    project.commit()
    saves = Saves(load_matrix(project.root / "matrix.yaml"), project.root / "out", print)
    sizes = itertools.count(1)

    def after_writing(ask, *names, text=None):
        for name in names:
            project.write(name, "#" * next(sizes) if text is None else text)
        return sorted(map(saves.relative, ask()))

    saves.in_round = lambda *names, **how: after_writing(saves.during_round, *names, **how)
    saves.at_rest = lambda *names: after_writing(saves.while_waiting, *names)
    return saves


def test_between_rounds_all_counts_but_what_is_ignored_or_temporary(saves, project):
    temporary = ["tests/4913", "tests/.test_a.py.swx", "tests/a.py~", "tests/#a.py#", "a.py___jb_tmp___", "a.py.tmp.12"]
    assert saves.at_rest("ignored.py", "out/report.json", "tests/__pycache__/a.pyc", *temporary) == []
    wanted = ["new/deep/data.csv", "requirements.txt", "sediments", "tests/golden.txt"]
    assert saves.at_rest(*wanted) == wanted
    (project.root / "tests/test_b.py").unlink()
    assert saves.at_rest() == ["tests/test_b.py"]


def test_a_person_may_save_in_round_after_round(saves):
    for _ in range(5):
        assert saves.in_round("tests/test_a.py", "matrix.yaml") == ["matrix.yaml", "tests/test_a.py"]
    assert saves.in_round("notes.txt", "tests/test_new.py") == ["notes.txt", "tests/test_new.py"]


def test_what_tests_write_never_keeps_it_running(saves, project):
    assert saves.in_round("result.csv", "generated/kernel.py") == []
    assert saves.in_round("tests/golden.txt", text="") == []
    assert [saves.in_round("tests/golden.txt") for _ in range(2)] == [["tests/golden.txt"], []]
    assert [saves.in_round(f"tests/made_{n}.py") for n in range(3)] == [["tests/made_0.py"], [], []]
    assert [bool(saves.in_round("tests/test_a.py")) for _ in range(12)] == [True] * 10 + [False] * 2

    os.utime(project.root / "tests/golden.txt", (0, 0))  # far from the end of the round
    (project.root / "result.csv").unlink()
    assert saves.at_rest() == ["tests/golden.txt"]
