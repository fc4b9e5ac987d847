"""From the runs' pieces to the data file, the reports and the judged total."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import coverage
from coverage import CoverageException

from gpumatrix.coverage.combine import Combining, Settings, SourceFinder, joined
from gpumatrix.coverage.threshold import charged, judge_total, why_partial
from gpumatrix.events.json_files import WRONG_SHAPE
from gpumatrix.verdict.model import Coverage, CoverageStatus, RunStatus, Verdict
from gpumatrix.verdict.runs import Run, RunPart

_NOTHING = "no file was measured: check that --cov names a folder, or a package that the tests import"


@dataclass(frozen=True)
class CoveragePlaces:
    root: Path  # the matrix's folder
    folder: Path  # among the reports
    sources: SourceFinder
    locate: Callable[[str], Path | None]  # where on this machine to write what the tests would have written there
    mask: Callable[[str], str]


def report_coverage(
    verdict: Verdict, runs: Sequence[Run], parts: Sequence[RunPart], places: CoveragePlaces
) -> tuple[Verdict, str]:
    """The verdict with its coverage, and the table for the terminal."""
    try:
        settings = joined(parts)
        if settings.not_on_fail and verdict.status is RunStatus.FAILED:
            settings = replace(settings, reports=())
        coverage, table = _combine(parts, settings, places, why_partial(verdict, runs))
    # The tests' results must be reported whatever the settings in a log hold, and whatever the disk does.
    except Exception as error:
        why = f"its settings in the event log are damaged: {error}" if isinstance(error, WRONG_SHAPE) else error
        coverage, table = Coverage(CoverageStatus.UNKNOWN, f"coverage could not be combined: {why}"), ""
    return charged(verdict, coverage), table


def defer_coverage(verdict: Verdict, parts: Sequence[RunPart]) -> Verdict:
    summary = "coverage is in the event log, for `gpumatrix report` to combine and judge"
    return charged(verdict, Coverage(CoverageStatus.DEFERRED, summary, fail_under=joined(parts).fail_under or None))


def _combine(
    parts: Sequence[RunPart], settings: Settings, places: CoveragePlaces, partial: str | None
) -> tuple[Coverage, str]:
    places.folder.mkdir(exist_ok=True)
    workdir = places.root / settings.workdir
    with _working_in(workdir if workdir.is_dir() else places.root):
        combining = Combining(places.folder / NAMES["data"], settings, places.root, places.sources)
        combining.pour(parts)
        gaps = list(combining.gaps())
        cov = open_data(places.folder, settings)
        written = write_reports(cov, combining.reportable, settings.reports, places.folder)
    mask_sources(places.folder, places.mask)
    total = judge_total(
        written.percent or 0.0, settings.options["report:precision"], settings.fail_under, partial, gaps
    )
    notes = (gaps or [_NOTHING]) if written.percent is None else [*gaps, *_deliver(written.kinds, settings, places)]
    files = {kind: f"{places.folder.name}/{NAMES[kind]}" for kind in written.kinds}
    return replace(total, notes=tuple(notes), files=files), written.table


def _deliver(kinds: Sequence[str], settings: Settings, places: CoveragePlaces) -> Iterator[str]:
    """Yields what could not be copied."""
    for kind, asked in settings.places:
        if kind in kinds:
            instead = f"use {places.folder.name}/{NAMES[kind]} among the reports"
            try:
                if place := places.locate(asked):
                    deliver(kind, places.folder, place, settings.append)
                else:
                    yield f"{asked} was not written, as it is outside the project or tracked by git: {instead}"
            except (CoverageException, OSError) as error:
                yield f"{asked} could not be written ({getattr(error, 'strerror', None) or error}): {instead}"


@contextlib.contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    """As coverage expects: in the tests' folder, and with its parsed files collected as garbage."""
    before, collects = os.getcwd(), gc.isenabled()
    os.chdir(folder)
    gc.enable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        os.chdir(before)
        if not collects:
            gc.disable()


NAMES = {
    "data": "coverage.sqlite",
    "html": "html",
    "annotate": "annotated",
    "xml": "coverage.xml",
    "json": "coverage.json",
    "lcov": "coverage.lcov",
    "markdown": "coverage.md",
    "markdown-append": "coverage.md",
}
_STRING_OR_COMMENT = r'(?<=<span class="(?:str|fst|com)">)[^<]+'


@dataclass(frozen=True)
class Written:
    percent: float | None = None  # None if there is no file to report on
    table: str = ""
    kinds: list[str] = field(default_factory=lambda: ["data"])


def open_data(folder: Path, settings: Settings) -> coverage.Coverage:
    """No settings file is read and no plugin loaded: this machine need not have what they name."""
    cov = coverage.Coverage(str(folder / NAMES["data"]), config_file=False)
    for name, value in {**settings.options, "run:branch": settings.branch, "report:ignore_errors": True}.items():
        cov.set_option(name, value)
    cov.load()
    return cov


def write_reports(cov: coverage.Coverage, files: Sequence[str], kinds: Sequence[str], folder: Path) -> Written:
    morfs, table = list(files), io.StringIO()
    try:
        percent = cov.report(morfs, file=table) if morfs else None
    except coverage.exceptions.NoDataError:
        percent = None
    if percent is None:
        return Written()

    def markdown(path: str) -> None:
        with open(path, "w", encoding="utf-8") as file:
            cov.report(morfs, file=file, output_format="markdown")

    writers: dict[str, Callable[[str], object]] = {
        "html": lambda path: cov.html_report(morfs, directory=path),
        "annotate": lambda path: cov.annotate(morfs, directory=path),
        "xml": lambda path: cov.xml_report(morfs, outfile=path),
        "json": lambda path: cov.json_report(morfs, outfile=path),
        "lcov": lambda path: cov.lcov_report(morfs, outfile=path),
        "markdown": markdown,
        "markdown-append": markdown,
    }
    wanted = [kind for kind in writers if kind in kinds]
    for kind in wanted:
        writers[kind](str(folder / NAMES[kind]))
    return Written(percent, table.getvalue() if "term" in kinds else "", ["data", *wanted])


def mask_sources(folder: Path, mask: Callable[[str], str]) -> None:
    """A file that a build or a setup wrote may hold a secret."""
    # Only within strings and comments, or a secret that is also a package's name would break every link.
    for pages, within in ((f"{NAMES['html']}/*.html", _STRING_OR_COMMENT), (f"{NAMES['annotate']}/*,cover", "(?s).+")):
        for page in folder.glob(pages):
            text = page.read_bytes().decode("utf-8", "surrogateescape")
            if mask(text) != text:
                masked = re.sub(within, lambda found: mask(found[0]), text)
                page.write_bytes(masked.encode("utf-8", "surrogateescape"))


def deliver(kind: str, folder: Path, place: Path, append: bool) -> None:
    made = folder / NAMES[kind]
    if place.resolve() == made.resolve():
        return
    place.parent.mkdir(parents=True, exist_ok=True)
    if made.is_dir():
        # coverage's .gitignore hides a whole folder, so it suits only a new one.
        hidden = shutil.ignore_patterns(".gitignore") if place.exists() else None
        shutil.copytree(made, place, ignore=hidden, copy_function=shutil.copyfile, dirs_exist_ok=True)
    elif kind == "markdown-append":
        with place.open("ab") as file:
            file.write(made.read_bytes())
    elif kind == "data" and append and place.exists():
        earlier = coverage.CoverageData(str(place))
        earlier.read()
        earlier.update(coverage.CoverageData(str(made)))
    else:
        shutil.copyfile(made, place)
