"""A build's context: the files that a Dockerfile's sources name, and the archive that the engine gets."""

from __future__ import annotations

import io
import os
import tarfile
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO

from gpumatrix.images.dockerfile import clean_source
from gpumatrix.images.files import Files
from gpumatrix.text import read_text

DOCKERFILE = ".gpumatrix.Dockerfile"


def context_files(context: Path, dockerfile: Path, sources: Sequence[str]) -> dict[str, Path]:
    """The files, links and folders that the sources name, less those that .dockerignore leaves out."""
    from docker.utils.build import PatternMatcher

    rules = ignore_rules(context, dockerfile)
    ignored = PatternMatcher(rules)
    exceptions = [clean_source(rule[1:].strip()).split("/") for rule in rules if rule.startswith("!")]
    found: dict[str, Path] = {}

    def visit(folder: Path, patterns: Sequence[list[str]]) -> None:
        for path in sorted(folder.iterdir()):
            name = path.relative_to(context).as_posix()
            parts = name.split("/")
            matching = [pattern for pattern in patterns if _agree(parts, pattern)]
            if not path.is_dir():
                matching = [p for p in matching if len(p) <= len(parts) or "**" in "".join(p)]
            if not matching or path.name == ".gpumatrix" or name == ".dockerignore":
                continue
            kept = not ignored.matches(name)  # type: ignore[arg-type]
            if kept and name not in found and path.is_symlink():
                found[name] = path
                # Docker follows a link that a source names, so what it points at is an input too.
                pointed = os.path.relpath(os.path.realpath(path), os.path.realpath(context))
                onward = [pointed.split("/") + p[len(parts) :] for p in matching if len(p) >= len(parts)]
                visit(context, onward)
            elif kept:
                found[name] = path
            searched = kept or any(_agree(parts, exception) for exception in exceptions)
            if searched and path.is_dir() and not path.is_symlink():
                visit(path, matching)

    visit(context, [[] if source == "." else source.split("/") for source in sources])
    return found


def _agree(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether a path lies on the way to what the pattern names, or inside it."""
    for part, wanted in zip(parts, pattern, strict=False):
        if "**" in wanted:
            return True
        if part != wanted and not fnmatchcase(part, wanted.replace("[^", "[!")):
            return False
    return True


def ignore_rules(context: Path, dockerfile: Path) -> list[str]:
    for path in (dockerfile.with_name(f"{dockerfile.name}.dockerignore"), context / ".dockerignore"):
        if path.is_file():
            lines = (line.strip() for line in read_text(path, "the build's ignore file").split("\n"))
            return [line for line in lines if line and not line.startswith("#")]
    return []


def pack(dockerfile: str, files: Files, stream: IO[bytes]) -> None:
    """Exactly these, so that nothing else can shape the image."""
    # The project's ignore rules are applied already; these only keep COPY from taking the two files themselves.
    ignore = f"{DOCKERFILE}\n.dockerignore\n".encode()
    files = {**files, DOCKERFILE: dockerfile.encode(), ".dockerignore": ignore}
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, source in sorted(files.items()):
            if isinstance(source, bytes):
                entry = tarfile.TarInfo(name)
                entry.size = len(source)
                archive.addfile(entry, io.BytesIO(source))
            else:
                archive.add(source, name, recursive=False, filter=_anonymous)


def _anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = ""
    entry.mode = 0o755 if entry.isdir() or entry.mode & 0o100 else 0o644
    return entry
