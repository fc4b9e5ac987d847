"""Whether runs tested the same thing, which they must have to be merged or resumed."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from typing import TypeVar

from gpumatrix.events.types import Checkout, ImageEvent, PackagesEvent, RunEvent, SourceFile
from gpumatrix.verdict.runs import Run, RunPart

T = TypeVar("T")


def source_disagreement(runs: Sequence[Run]) -> str | None:
    in_turn = sorted({id(run): run for run in runs}.values(), key=lambda run: run.header.time)
    return _first([(run.name, run.header) for run in in_turn], source_difference)


def cell_disagreement(planned: Sequence[RunPart]) -> str | None:
    return (
        source_disagreement([part.run for part in planned])
        or _first([(part.run.name, part.run.header) for part in planned], request_difference)
        or _first([(part.run.name, part.installed) for part in planned if part.installed], package_difference)
        or _first([(p.run.name, p.image) for p in planned if p.image and p.image.identity], _image_difference)
    )


def _first(named: Sequence[tuple[str, T]], difference: Callable[[T, T], str | None]) -> str | None:
    """Compares what each run has with what the first has, and the one before it."""
    for at, (later_name, later) in enumerate(named[1:]):
        for earlier_name, earlier in (named[0], named[at]) if at else (named[0],):
            if what := difference(earlier, later):
                return f"{earlier_name} and {later_name} ran different {what}"
    return None


def source_difference(earlier: RunEvent, later: RunEvent) -> str | None:
    return differs_from_source(earlier, later.commit, later.source, later.checkout)


def differs_from_source(run: RunEvent, commit: str | None, digest: str, other: Checkout | None) -> str | None:
    one = run.checkout
    if run.commit != commit:
        return "source code (another commit)"
    if one is None or other is None:
        return None if run.source == digest else "source code"
    if one.files == other.files:
        return None
    names = sorted(one.files.keys() | other.files.keys())
    same_place = one.id is not None and one.id == other.id
    odd = [name for name in names if _has_changed(one.files.get(name), other.files.get(name), same_place)]
    if not odd:
        return None
    more = f" and {len(odd) - 1:,} more" * (len(odd) > 1)
    return f"source code or data ({odd[0]}{more}; a file that no test reads belongs in .gitignore)"


def _has_changed(before: SourceFile | None, after: SourceFile | None, same_place: bool) -> bool:
    if before is None or after is None:
        return not any(file and file.written for file in (before, after))
    if before.digest and after.digest and before.digest != after.digest:
        return True
    if before.written or after.written:
        # Something else has written over what the tests left.
        return same_place and not after.written and not before.digest
    return before.size != after.size or (same_place and len({before.stamp, after.stamp} - {None}) > 1)


def request_difference(one: RunEvent, other: RunEvent) -> str | None:
    """What holds for each cell, since different cells may well be run in different ways."""
    mine, theirs = one.setting, other.setting
    if mine is None or theirs is None:
        return None
    if mine.matrix != theirs.matrix:
        return "matrices"
    if mine.arguments != theirs.arguments:
        return f"pytest arguments ({' and '.join(shlex.join(each.arguments) or 'none' for each in (mine, theirs))})"
    if mine.variables != theirs.variables:
        flags = (" ".join(f"--env {shlex.quote(word)}" for word in each.variables) for each in (mine, theirs))
        return f"variables ({' and '.join(given or 'no --env' for given in flags)})"
    # On two machines, paths say nothing; and gpumatrix's own Python may be a new one for each job.
    if one.host == other.host and mine.inherited != theirs.inherited:
        return "values of the variables that --env names"
    if (mine.python_given or theirs.python_given) and one.host == other.host and mine.python != theirs.python:
        return f"interpreters (in {mine.python} and {theirs.python})"
    return None


def package_difference(one: PackagesEvent, other: PackagesEvent) -> str | None:
    if one.python != other.python:
        return f"interpreters (Python {one.python} and {other.python})"
    for name in sorted(one.packages.keys() | other.packages.keys()):
        mine, theirs = (each.packages.get(name, "none") for each in (one, other))
        if mine != theirs:
            return f"packages ({name} {mine} and {theirs}; pin the versions, or share one image)"
    return None


def _image_difference(one: ImageEvent, other: ImageEvent) -> str | None:
    if one.identity == other.identity:
        return None
    return f"images ({' and '.join(dict.fromkeys((one.reference, other.reference)))})"
