"""Which of the project's files an image is made from, as patterns, so that a deleted file counts too."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from gpumatrix.images.context import ignore_rules
from gpumatrix.images.dockerfile import read_needs
from gpumatrix.images.project import rebuild_rules
from gpumatrix.images.recipe import offered_arguments
from gpumatrix.images.requirements import Gatherer
from gpumatrix.matrix.model import ImageSpec, Target
from gpumatrix.text import read_text


def input_rules(target: Target, spec: ImageSpec, root: Path) -> Iterator[tuple[str, ...]]:
    """Lists of gitignore patterns, anchored at `root`. A file is an input if any one list takes it."""
    gatherer = Gatherer(root.resolve())
    for path in spec.requirements:
        gatherer.include(path, "image.requirements", ())
    named = [*spec.requirements, *gatherer.names]
    if spec.name and spec.name.endswith(".sif"):
        named.append(Path(spec.name))
    if spec.install:
        yield tuple(rebuild_rules(spec.install, literal(spec.install.folder, root)))
    if spec.dockerfile:
        context = spec.context or root
        named += [spec.dockerfile, Path(f"{spec.dockerfile}.dockerignore"), context / ".dockerignore"]
        yield _copied(target, spec, spec.dockerfile, context, root)
    yield tuple(literal(path, root) or "/**" for path in named)


def literal(path: Path, root: Path) -> str:
    """The pattern for just this file or folder; empty for `root` itself."""
    relative = os.path.relpath(path, root)
    return "" if relative == "." else "/" + re.sub(r"[\\*?\[\]]| $", r"\\\g<0>", relative)


def _copied(target: Target, spec: ImageSpec, dockerfile: Path, context: Path, root: Path) -> tuple[str, ...]:
    given = {**offered_arguments(target, spec), **spec.args}
    sources = read_needs(read_text(dockerfile, "image.dockerfile"), given).sources
    start = literal(context, root)
    rules = [f"{start}/{'**' if source == '.' else source}" for source in sources]
    for rule in ignore_rules(context, dockerfile) if rules else ():
        pattern = os.path.normpath(rule.removeprefix("!").strip()).lstrip("/")
        rules.append(f"{'' if rule.startswith('!') else '!'}{start}/{pattern}")
    return tuple(rules)
