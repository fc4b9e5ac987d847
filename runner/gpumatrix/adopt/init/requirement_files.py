"""Takes the project itself (`-e .`) out of its requirements, since `image.install` installs that."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from gpumatrix.text import read_text

_ITSELF = re.compile(r"""(?:-e\s*|--editable[=\s]+)?["']?(?:file:)?\.\.?/?(?:\[(?P<extras>[^\]]*)\])?["']?""")
_INCLUDE = re.compile(r"(?P<option>-[rc]|--requirement|--constraint)[=\s]*(?P<path>[^\s:]+)")


@dataclass
class Split:
    others: list[str] = field(default_factory=list)  # lines, for a file in the project's top folder
    extras: list[str] = field(default_factory=list)


def without_the_project(root: Path, file: str, parents: tuple[str, ...] = ()) -> Split | None:
    """None if neither the file nor one that it includes names the project."""
    if file in parents or not (root / file).is_file():
        return None
    split, found = Split(), False
    text = re.sub(r"(?m)(^|\s)#.*", "", read_text(root / file, "requirements")).replace("\\\n", " ")
    for line in filter(None, map(str.strip, text.split("\n"))):
        if itself := _ITSELF.fullmatch(line):
            found = True
            split.extras += (itself["extras"] or "").replace(",", " ").split()
        elif include := _INCLUDE.fullmatch(line):
            path = os.path.normpath(os.path.join(os.path.dirname(file), include["path"]))
            inner = without_the_project(root, path, (*parents, file))
            found = found or inner is not None
            split.others += inner.others if inner else [f"{include['option']} {path}"]
            split.extras += inner.extras if inner else []
        else:
            split.others.append(line)
    return split if found else None
