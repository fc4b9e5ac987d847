"""Whether runs tested the same thing, which they must have to be merged or resumed."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec

from gpumatrix.events.log import Event
from gpumatrix.events.types import Checkout, SourceFile
from gpumatrix.verdict.runs import Run, RunPart

T = TypeVar("T")


def about_source(runs: Sequence[Run]) -> str | None:
    in_turn = sorted({id(run): run for run in runs}.values(), key=lambda run: run.header["time"])
    return _first(in_turn, lambda run: run.name, lambda one, other: source_difference(one.header, other.header))


def about_cell(planned: Sequence[RunPart]) -> str | None:
    if reason := about_source([part.run for part in planned]):
        return reason
    for parts, difference in (
        (planned, lambda one, other: request_difference(one.run.header, other.run.header)),
        (
            [part for part in planned if part.installed],
            lambda one, other: package_difference(one.installed, other.installed),
        ),
        ([part for part in planned if "identity" in part.image], _image_difference),
    ):
        if reason := _first(parts, lambda part: part.run.name, difference):
            return reason
    return None


def _first(items: Sequence[T], name: Callable[[T], str], difference: Callable[[T, T], str | None]) -> str | None:
    for at, later in enumerate(items[1:]):
        for earlier in (items[0], items[at]) if at else (items[0],):
            if what := difference(earlier, later):
                return f"{name(earlier)} and {name(later)} ran different {what}"
    return None


def source_difference(earlier: Event, later: Event) -> str | None:
    """Between two runs' first events."""
    if earlier["commit"] != later["commit"]:
        return "source code (another commit)"
    if "checkout" not in earlier or "checkout" not in later:
        return None if earlier["source"] == later["source"] else "source code"
    if earlier["checkout"]["files"] == later["checkout"]["files"]:
        return None
    one, other = (msgspec.convert(header["checkout"], Checkout) for header in (earlier, later))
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


def request_difference(one: Event, other: Event) -> str | None:
    """What holds for each cell, since different cells may well be run in different ways."""
    if "setting" not in one or "setting" not in other:
        return None
    mine, theirs = one["setting"], other["setting"]
    if mine["matrix"] != theirs["matrix"]:
        return "matrices"
    if mine["arguments"] != theirs["arguments"]:
        return "pytest arguments ({} and {})".format(
            *(shlex.join(each["arguments"]) or "none" for each in (mine, theirs))
        )
    # On two machines, paths say nothing; and gpumatrix's own Python may be a new one for each job.
    is_chosen = mine["python_given"] or theirs["python_given"]
    if is_chosen and one["host"] == other["host"] and mine["python"] != theirs["python"]:
        return f"interpreters (in {mine['python']} and {theirs['python']})"
    return None


def package_difference(one: Event, other: Event) -> str | None:
    if one["python"] != other["python"]:
        return f"interpreters (Python {one['python']} and {other['python']})"
    for name in sorted(one["packages"].keys() | other["packages"].keys()):
        mine, theirs = (each["packages"].get(name, "none") for each in (one, other))
        if mine != theirs:
            return f"packages ({name} {mine} and {theirs}; pin the versions, or share one image)"
    return None


def _image_difference(one: RunPart, other: RunPart) -> str | None:
    if one.image["identity"] == other.image["identity"]:
        return None
    return f"images ({' and '.join(dict.fromkeys(part.image['reference'] for part in (one, other)))})"
