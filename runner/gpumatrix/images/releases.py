"""`--with`: other releases of some packages, which a container installs over its image's at the end of setup."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from gpumatrix.images.requirements import RequirementsGatherer
from gpumatrix.images.torch_index import index_of_build
from gpumatrix.matrix.image import ImageSpec
from gpumatrix.matrix.model import Group

_SOURCE = re.compile(r"(?m)^\s*((?:-[if]|--(?:extra-)?index-url|--find-links|--no-index|--trusted-host).*)")
_INSTALL = "PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore pip install --disable-pip-version-check"


def with_releases(group: Group, releases: Sequence[str], specs: Sequence[ImageSpec], root: Path) -> Group:
    install = f"{_INSTALL} {shlex.join(releases)} {sources(releases, specs, root)}"
    # The group's own setup may change the folder. Only root may write to an image's packages.
    setup = ("__start=$PWD", *group.setup, f'(cd "$__start" && {to_root(group, root)} && {install})')
    return replace(group, setup=setup, user="root")


def to_root(group: Group, root: Path) -> str:
    """A shell command that goes from the group's working folder to the matrix's."""
    way = "." if os.path.isabs(group.workdir) else os.path.relpath(root, root / group.workdir)
    return f'cd {shlex.quote(way)} && cd "${{GPUMATRIX_PROJECT:-.}}"'


def sources(releases: Sequence[str], specs: Sequence[ImageSpec], root: Path) -> str:
    """pip's options for the indexes that the images were built from, for a shell in the matrix's folder."""
    lines = dict.fromkeys(line for spec in specs for line in _sources(releases, spec, root))
    return " ".join(_quoted(word) for line in lines for word in line)


def _sources(releases: Sequence[str], spec: ImageSpec, root: Path) -> Iterator[tuple[str, ...]]:
    gatherer = RequirementsGatherer(root.resolve())
    names = [gatherer.include(path, "image.requirements", ()) for path in spec.requirements]
    folders = {name: os.path.relpath(path, root) for path, name in gatherer.names.items()}
    for name in dict.fromkeys([*names, *folders]):
        text = gatherer.files.get(name)
        for line in _SOURCE.findall(text.decode().replace("\\\n", " ")) if isinstance(text, bytes) else ():
            yield tuple(folders.get(word, word) for word in re.sub(r"\s#.*", "", line).replace("'", "").split())
    for release in releases:
        if release.startswith("torch") and (index := index_of_build(spec, release.partition("+")[2])):
            yield "--find-links", f"{index}/{release.partition('==')[0]}/"


def _quoted(word: str) -> str:
    """pip would expand a variable in a requirements file."""
    pieces = re.split(r"(\$\{\w+\})", word)
    return "".join(f'"{piece}"' if at % 2 else shlex.quote(piece) for at, piece in enumerate(pieces) if piece)
