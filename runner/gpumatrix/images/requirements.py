"""Gathers requirements files, and all that they name on disk, into one folder that pip can install from anywhere."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from gpumatrix.checkout.files import package_files
from gpumatrix.errors import UsageError
from gpumatrix.images.image import Files
from gpumatrix.text import read_text

# pip runs in the gathered folder: on the first file, and then on the second if pytest is still missing.
ALL_REQUIREMENTS = "requirements.txt"
PYTEST_REQUIREMENT = "pytest.txt"

_COMMENT = re.compile(r"(^|\s)#.*")
_CODING = re.compile(r"\A((?:.*\n)?#.*?)coding(?=[:=])")
_OTHER_CODING = re.compile(r"\A(?:.*\n)?#.*?coding[:=]\s*(?!(?i:utf[-_]?(?:8|16|32)))([-\w.]+)")
_OPTION = re.compile(r"(?:(-[rcfe])\s*|(--(?:requirement|constraint|find-links|editable))(?:\s+|=))(.+)")
_PACKAGE = re.compile(
    r"(?:[\w.-]+\s*(?P<named_extras>\[[^\]]*\])?\s*@\s*(?=file:|[./]))?"
    r"(?P<place>.+?)(?:#[^\s\[]*)?(?P<extras>\[[^\]]*\])?(?P<rest>\s*;.*|\s+--.*)?"
)
_URL = re.compile(r"(?!file:)[a-z][a-z0-9+.-]*://|.*\$\{\w+\}", re.IGNORECASE)
_ARCHIVES = (".whl", ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def gather_requirements(paths: Sequence[Path], root: Path) -> Files:
    gatherer = RequirementsGatherer(root.resolve())
    names = [gatherer.include(path, "image.requirements", ()) for path in paths]
    return {
        **gatherer.files,
        ALL_REQUIREMENTS: "".join(f"-r {name}\n" for name in names).encode(),
        PYTEST_REQUIREMENT: "".join([*(f"-c {name}\n" for name in gatherer.constraints), "pytest\n"]).encode(),
    }


class RequirementsGatherer:
    def __init__(self, root: Path, is_left_out: Callable[[Path], bool] = lambda path: False) -> None:
        self.root = root
        self.is_left_out = is_left_out  # of the local packages
        self.files: dict[str, bytes | Path] = {}
        self.constraints: list[str] = []
        self.names: dict[Path, str] = {}

    def include(self, path: Path, named_by: str, parents: tuple[Path, ...]) -> str:
        if path.resolve() in parents:
            raise UsageError(f"{named_by} includes {path.name} in a circle. Remove that line.")
        parents = (*parents, path.resolve())
        text = read_text(path, f"named by {named_by}")
        if not text.isascii() and (declared := _OTHER_CODING.match(text)):  # pip would read other characters
            raise UsageError(f"{path} declares the encoding {declared[1]}. Save it as UTF-8, without that line.")
        text = _CODING.sub(r"\1charset", text)  # the copy is UTF-8, whatever the original declared
        rewritten = self.rewrite(text, path, parents)
        name = self._name(path)
        self.files[name] = rewritten.encode()
        return name

    def rewrite(self, text: str, path: Path, parents: tuple[Path, ...]) -> str:
        """The text of the file at `path`, with the gathered copies in place of what it names."""
        return "\n".join(
            self._rewrite(statement, path.parent, f"{path}:{number}", parents) or original
            for number, statement, original in _statements(text)
        )

    def _name(self, path: Path) -> str:
        label = re.sub(r"[^\w.-]", "_", path.name, flags=re.ASCII) if path.is_file() else "folder"
        return self.names.setdefault(path.resolve(), f"{len(self.names) + 1}-{label}")

    def _rewrite(self, statement: str, folder: Path, where: str, parents: tuple[Path, ...]) -> str | None:
        """The statement with its path pointing at the gathered copy, or None if it names nothing on disk."""
        if not statement.startswith("-"):
            return self._package(statement, folder, where)
        if links := re.fullmatch(r"(--.+?)\s+((?:-f|--find-links)\b.+)", statement):
            rewritten = self._rewrite(links[2], folder, where, parents)
            return rewritten and f"{links[1]} {rewritten}"
        option = _OPTION.fullmatch(statement)
        if not option or _URL.match(option[3]):
            return None
        kind = (option[1] or option[2]).lstrip("-")[0]
        try:
            value, *rest = shlex.split(option[3])
        except ValueError as error:
            raise UsageError(f"{where}: cannot read {statement!r}: {error}. Close the quote.") from error
        if kind == "e":
            return self._package(" ".join([value, *rest]), folder, where, editable=True)
        if kind == "f":
            links_folder = self._find_links(_path_of(value), folder)
            return links_folder and shlex.join(["--find-links", links_folder, *rest])
        name = self.include(folder / _path_of(value), where, parents)
        if kind == "c":
            self.constraints.append(name)
        return f"-{kind} {name}"

    def _find_links(self, path: Path, folder: Path) -> str | None:
        found = next((base / path for base in (folder, self.root) if (base / path).is_dir()), None)
        if path.is_absolute() or found is None:
            return None
        name = self._name(found)
        self.files.update({f"{name}/{f.name}": f.resolve() for f in found.iterdir() if f.name.endswith(_ARCHIVES)})
        return name

    def _package(self, statement: str, folder: Path, where: str, *, editable: bool = False) -> str | None:
        package = _PACKAGE.fullmatch(statement)
        if not package or re.search(r"(?<!file)://|\$\{", package["place"]):
            return None
        place = package["place"]
        if not (editable or "/" in place or place.startswith((".", "file:")) or place.endswith(_ARCHIVES)):
            return None
        path = _path_of(place)
        found = next((base / path for base in (self.root, folder) if (base / path).exists()), None)
        if found is None:
            if path.is_absolute() or ";" in (package["rest"] or ""):
                return None  # it may lie in the base image, or be meant for another platform
            raise UsageError(f"{where}: {place} does not exist. Give its path from {self.root}.")
        if self.is_left_out(Path(os.path.normpath(found))):
            return "# the project itself"
        if self.root.is_relative_to(found.resolve()):
            raise UsageError(
                f"{where}: {statement!r} is the project itself, so each edit would rebuild the image.\n"
                'Remove that line, and add `install: true` to the matrix\'s `image`, or `install: ".[test]"`.'
            )
        name = self._name(found)
        if found.is_dir():
            self.files.update({f"{name}/{file.relative_to(found)}": file.resolve() for file in package_files(found)})
        else:
            name = f"{name}/{found.name}"
            self.files[name] = found.resolve()
        return f"./{name}{package['extras'] or package['named_extras'] or ''}{package['rest'] or ''}"


def _statements(text: str) -> Iterator[tuple[int, str, str]]:
    """Each logical line: its number, its words without comments, and its text as written."""
    pending: list[str] = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        pending.append(line)
        if line.endswith("\\") and not line.lstrip().startswith("#"):
            continue
        joined = "".join(part.removesuffix("\\") for part in pending)
        yield number - len(pending) + 1, _COMMENT.sub("", joined).strip(), "\n".join(pending)
        pending = []


def _path_of(value: str) -> Path:
    return Path(unquote(re.sub(r"^file:(//(localhost)?)?", "", value)) if value.startswith("file:") else value)
