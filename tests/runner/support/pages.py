"""The manual's pages, and the examples in them."""

from __future__ import annotations

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[3]
PAGES = [
    page
    for pattern in ("README.md", "C*.md", "docs/**/*.md", "examples/*/README.md")
    for page in sorted(ROOT.glob(pattern))
]

_FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    kind: str
    text: str

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}:{self.line}"

    @property
    def file(self):
        """A YAML block that is not a matrix starts with a comment that names its file."""
        named = re.match(r"# (\S+\.ya?ml)\b", self.text)
        return named[1] if named else "matrix.yaml"

    @property
    def commands(self):
        return [line for line in self.text.replace("\\\n", " ").splitlines() if line.strip()]

    @property
    def session(self):
        """Of a `console` block: each command, with the output that is shown for it."""
        return [part.split("\n", 1) for part in re.split(r"^\$ ", self.text, flags=re.MULTILINE)[1:]]


def blocks(*pages, kind=None):
    return [
        Block(page, text.count("\n", 0, found.start()) + 1, found[2], textwrap.dedent(found[3]))
        for page in pages or PAGES
        for text in [page.read_text(encoding="utf-8")]
        for found in _FENCED.finditer(text)
        if kind in (None, found[2])
    ]


def prose(page):
    return _FENCED.sub("", page.read_text(encoding="utf-8"))
