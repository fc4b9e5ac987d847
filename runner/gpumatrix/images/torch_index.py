"""Chooses where torch comes from, so that it is built for the CUDA version that the matrix states."""

from __future__ import annotations

import re
from collections.abc import Iterable
from string import Template
from typing import Any

from gpumatrix.matrix.image import ImageSpec

MIRROR_ARGUMENT = "GPUMATRIX_TORCH_INDEXES"
_INDEXES = "https://download.pytorch.org/whl"
_BUILDS = ((11, 7), (11, 8), (12, 1), (12, 4), (12, 6), (12, 8), (12, 9), (13, 0), (13, 2))
# From each release on, the CUDA version of the default wheel.
_DEFAULTS = {(0, 0): (11, 7), (2, 1): (12, 1), (2, 5): (12, 4), (2, 7): (12, 6), (2, 8): (12, 8), (2, 11): (13, 0)}
_NAMES_ITS_OWN = re.compile(
    r"(?<!\S)(-i|--index-url|--no-index|--torch-backend)\b|://\S*(pytorch\.org|/whl\b)|torch\S*\+(cu|cpu|rocm)|\btorch\s*@"
)
_PIN = re.compile(r"(?<![\w-])torch(?:\[\S*\])?\s*(?:==|~=(?=\s*\d+\.\d+\.))\s*(\d+)\.(\d+)")


def torch_index(spec: ImageSpec, texts: Iterable[str]) -> dict[str, Any] | None:
    """None where the default will do. `texts` are all that say what to install."""
    indexes = spec.args.get(MIRROR_ARGUMENT, _INDEXES)
    if spec.lock or not spec.cuda or not indexes:
        return None
    defaults, is_pinned = default_wheels(spec, texts)
    major, minor = map(int, spec.cuda.split(".")[:2])
    build = max((each for each in _BUILDS if each[0] == major and each[1] <= minor), default=None)
    if build is None or defaults <= {build}:
        return None
    return {"index": f"{indexes.rstrip('/')}/cu{build[0]}{build[1]}", "pinned": is_pinned}


def index_of_build(spec: ImageSpec, build: str) -> str | None:
    """`build` is what follows the + of a version, such as cu128."""
    indexes = spec.args.get(MIRROR_ARGUMENT, _INDEXES)
    return f"{indexes.rstrip('/')}/{build}" if indexes and re.fullmatch(r"cu\d+|cpu", build) else None


def follows_cuda(spec: ImageSpec, texts: Iterable[str]) -> bool:
    """Whether `cuda` decides which torch is installed."""
    return not spec.lock and bool(spec.args.get(MIRROR_ARGUMENT, _INDEXES) and default_wheels(spec, texts)[0])


def default_wheels(spec: ImageSpec, texts: Iterable[str]) -> tuple[set[tuple[int, int]], bool]:
    """The CUDA versions of the wheels that pip would take, unless the project chooses; and whether torch is pinned."""
    commands = (Template(command).safe_substitute(spec.args) for command in spec.run)
    given = (value for name, value in spec.args.items() if name != MIRROR_ARGUMENT)
    text = re.sub(r"(?m)(^|\s)#.*", "", "\n".join([*texts, *commands, *given]))
    if "torch" not in text or _NAMES_ITS_OWN.search(text):
        return set(), False
    pins = [(int(first), int(second)) for first, second in _PIN.findall(text)]
    releases = pins or [max(_DEFAULTS)]
    return {_DEFAULTS[max(since for since in _DEFAULTS if since <= release)] for release in releases}, bool(pins)
