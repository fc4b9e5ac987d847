"""The files that docs/generate.py writes match the code."""

import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
GENERATED = runpy.run_path(str(DOCS / "generate.py"))["GENERATED"]


@pytest.mark.parametrize("path", GENERATED)
def test_it_is_up_to_date(path):
    written = (DOCS / path).read_text(encoding="utf-8")
    assert written == GENERATED[path](), f"docs/{path} is out of date. Renew it with `python docs/generate.py`."
