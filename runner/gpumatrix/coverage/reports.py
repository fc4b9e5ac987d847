"""Writes the data file and coverage's own reports, copies them to where the user asked, and has the total judged."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import coverage

from gpumatrix.coverage.combine import CombinedSettings, Combiner, combined_settings
from gpumatrix.coverage.threshold import judge_total, verdict_with, why_partial
from gpumatrix.events.json_files import WRONG_SHAPE
from gpumatrix.verdict.model import Coverage, CoverageStatus, RunStatus, Verdict
from gpumatrix.verdict.runs import Run, RunPart

_NAMES = {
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
_NOTHING = "no file was measured: check that --cov names a folder, or a package that the tests import"

Locate = Callable[[str], Path | None]  # where on this machine to write what the tests would have written there


def report_coverage(
    verdict: Verdict,
    runs: Sequence[Run],
    parts: Sequence[RunPart],
    root: Path,
    folder: Path,
    locate: Locate,
    mask: Callable[[str], str],
) -> tuple[Verdict, str]:
    """The verdict with its coverage, and the table for the terminal. `root` is the matrix's folder."""
    try:
        settings = combined_settings(parts)
        if settings.not_on_fail and verdict.status is RunStatus.FAILED:
            settings = replace(settings, reports=())
        folder.mkdir(exist_ok=True)
        workdir = root / settings.workdir
        with _working_in(workdir if workdir.is_dir() else root):
            combiner = Combiner(folder / _NAMES["data"], settings, root)
            combiner.add_parts(parts)
            gaps = list(combiner.gaps())
            percent, table, kinds = _write_reports(combiner.reportable, settings, folder)
        _mask_sources(folder, mask)
        precision = settings.options["report:precision"]
        total = judge_total(percent or 0.0, precision, settings.fail_under, why_partial(verdict, runs), gaps)
        notes = (gaps or [_NOTHING]) if percent is None else [*gaps, *_copy_reports(kinds, settings, folder, locate)]
        total = replace(total, notes=tuple(notes), files={kind: f"{folder.name}/{_NAMES[kind]}" for kind in kinds})
    # The tests' results must be reported whatever the settings in a log hold, and whatever the disk does.
    except Exception as error:
        why = f"its settings in the event log are damaged: {error}" if isinstance(error, WRONG_SHAPE) else error
        total, table = Coverage(CoverageStatus.UNKNOWN, f"coverage could not be combined: {why}"), ""
    return verdict_with(verdict, total), table


def defer_coverage(verdict: Verdict, parts: Sequence[RunPart]) -> Verdict:
    summary = "coverage is in the event log, for `gpumatrix report` to combine and judge"
    return verdict_with(
        verdict, Coverage(CoverageStatus.DEFERRED, summary, fail_under=combined_settings(parts).fail_under or None)
    )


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


def _write_reports(files: list[str], settings: CombinedSettings, folder: Path) -> tuple[float | None, str, list[str]]:
    """The total (None if there is no file to report on), the table for the terminal, and the kinds of file written."""
    # No settings file is read and no plugin loaded: this machine need not have what they name.
    cov = coverage.Coverage(str(folder / _NAMES["data"]), config_file=False)
    for name, value in {**settings.options, "run:branch": settings.branch, "report:ignore_errors": True}.items():
        cov.set_option(name, value)
    cov.load()
    percent, table = None, io.StringIO()
    with contextlib.suppress(coverage.exceptions.NoDataError):
        percent = cov.report(files, file=table) if files else None
    if percent is None:
        return None, "", ["data"]

    def markdown(path: str) -> None:
        with open(path, "w", encoding="utf-8") as file:
            cov.report(files, file=file, output_format="markdown")

    writers: dict[str, Callable[[str], object]] = {
        "html": lambda path: cov.html_report(files, directory=path),
        "annotate": lambda path: cov.annotate(files, directory=path),
        "xml": lambda path: cov.xml_report(files, outfile=path),
        "json": lambda path: cov.json_report(files, outfile=path),
        "lcov": lambda path: cov.lcov_report(files, outfile=path),
        "markdown": markdown,
        "markdown-append": markdown,
    }
    wanted = [kind for kind in writers if kind in settings.reports]
    for kind in wanted:
        writers[kind](str(folder / _NAMES[kind]))
    return percent, table.getvalue() if "term" in settings.reports else "", ["data", *wanted]


def _mask_sources(folder: Path, mask: Callable[[str], str]) -> None:
    """A file that a build or a setup wrote may hold a secret."""
    # Only within strings and comments, or a secret that is also a package's name would break every link.
    for pages, within in (
        (f"{_NAMES['html']}/*.html", _STRING_OR_COMMENT),
        (f"{_NAMES['annotate']}/*,cover", "(?s).+"),
    ):
        for page in folder.glob(pages):
            text = page.read_bytes().decode("utf-8", "surrogateescape")
            if mask(text) != text:
                masked = re.sub(within, lambda found: mask(found[0]), text)
                page.write_bytes(masked.encode("utf-8", "surrogateescape"))


def _copy_reports(kinds: Sequence[str], settings: CombinedSettings, folder: Path, locate: Locate) -> Iterator[str]:
    """Yields what could not be copied."""
    for kind, asked in settings.places:
        if kind in kinds:
            instead = f"use {folder.name}/{_NAMES[kind]} among the reports"
            try:
                if place := locate(asked):
                    _copy_report(kind, folder, place, settings.append)
                else:
                    yield f"{asked} was not written, as it is outside the project or tracked by git: {instead}"
            except (coverage.CoverageException, OSError) as error:
                yield f"{asked} could not be written ({getattr(error, 'strerror', None) or error}): {instead}"


def _copy_report(kind: str, folder: Path, place: Path, append: bool) -> None:
    made = folder / _NAMES[kind]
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
