"""The arguments that pytest starts with, and those that the suite sees."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence

from ..node_ids import in_both
from ..protocol import PytestSpec


def for_pytest(spec: PytestSpec) -> list[str]:
    # A flag goes first, or a bare `--cov` at the end of addopts would take the first path for its value.
    return ["-pno:gpumatrix", *_paths(spec, spec["tests"]), *spec["args"]]


def as_typed(spec: PytestSpec) -> list[str]:
    """What a person would have given pytest for these tests."""
    paths = _plain(_paths(spec, spec["tests"]))
    if spec["only"]:
        paths = list(dict.fromkeys(in_both(_plain(_paths(spec, spec["only"])), paths or ["."]))) or paths
    filters = [word for option in (("-k", spec["keyword"]), ("-m", spec["markexpr"])) if option[1] for word in option]
    return [*paths, *spec["args"], *filters]


def _plain(paths: list[str]) -> list[str]:
    return [path.removeprefix("./") for path in paths]


def _paths(spec: PytestSpec, tests: Sequence[str]) -> list[str]:
    paths = []
    for test in tests:
        path, separator, rest = test.partition("::")
        whole = os.path.normpath(os.path.join(spec["root"], path))
        if os.path.exists(whole):
            # Relative, since pytest refuses brackets in an argument and the root may have them.
            paths.append(os.path.join(".", os.path.relpath(whole)) + separator + rest)
        elif matches := glob.glob(os.path.join(glob.escape(spec["root"]), path), recursive=True):
            paths += sorted(os.path.join(".", os.path.relpath(found)) for found in matches)
        else:
            paths.append(test if "--pyargs" in spec["args"] else os.path.relpath(whole))
    return paths
