"""Puts the verdict on a CI system's own pages: annotations, and the job summary."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from gpumatrix.reports.escaping import one_line, pasteable, plain, shorten
from gpumatrix.reports.failures import explanation, failure_groups, grouped, shown_attempt, where_they_fail
from gpumatrix.reports.stream import CiProvider, ci_provider
from gpumatrix.reports.wording import cell_names, has_change, has_red_test, plural, result_details, verdict_sentence
from gpumatrix.verdict.model import CellStatus, ChangeKind, Result, RunStatus, Verdict

CI_SUMMARY_VARIABLE = "GPUMATRIX_CI_SUMMARY"
_MOST_ANNOTATIONS = 10  # GitHub drops a step's further ones
_LARGEST_SUMMARY = 1 << 20  # and all of a larger summary
_AGENT_SECONDS = 60
_STYLES = {RunStatus.PASSED: "success", RunStatus.FAILED: "error", RunStatus.INCOMPLETE: "warning"}


def publish_to_ci(verdict: Verdict, markdown: Path, root: Path | None, environ: Mapping[str, str]) -> Iterator[str]:
    """Yields lines for the job's log. `root` is the matrix's folder. Trouble here is told, and fails nothing."""
    if environ.get(CI_SUMMARY_VARIABLE, "").lower() in ("0", "false", "no", "off"):
        return
    system = ci_provider(environ)
    try:
        if system is CiProvider.GITHUB:
            folder = os.path.relpath(root or ".", environ.get("GITHUB_WORKSPACE") or ".")
            yield from islice(_annotations(verdict, folder), _MOST_ANNOTATIONS)
            if summary := environ.get("GITHUB_STEP_SUMMARY"):
                _append_summary(markdown.read_bytes(), summary)
        elif system is CiProvider.BUILDKITE:
            _annotate_build(markdown.read_bytes(), _STYLES[verdict.status], environ)
    except (OSError, subprocess.SubprocessError) as error:
        stderr = (getattr(error, "stderr", None) or b"").decode(errors="replace")
        reason = f"{error} {stderr}".rstrip()
        yield one_line(f"gpumatrix: no job summary was published ({reason}). See {markdown}.", 600)


def _append_summary(markdown: bytes, path: str) -> None:
    with open(path, "ab") as file:
        if file.tell() + len(markdown) >= _LARGEST_SUMMARY:
            raise OSError("the step's summary would pass GitHub's limit of 1 MiB")
        file.write(b"\n" + markdown)


def _annotate_build(markdown: bytes, style: str, environ: Mapping[str, str]) -> None:
    # A retried job keeps its step and number, and so replaces its own annotation.
    context = "-".join(["gpumatrix", *filter(None, map(environ.get, ("BUILDKITE_STEP_ID", "BUILDKITE_PARALLEL_JOB")))])
    command = ["buildkite-agent", "annotate", "--style", style, "--context", context]
    subprocess.run(command, input=markdown, env=environ, capture_output=True, timeout=_AGENT_SECONDS, check=True)


def _annotations(verdict: Verdict, folder: str) -> Iterator[str]:
    if verdict.status is RunStatus.PASSED:
        return
    troubled = (CellStatus.FAILED, CellStatus.INCOMPLETE)
    unexplained = [cell for cell in verdict.cells if cell.status in troubled and not has_red_test(cell)]
    by_reason = grouped(unexplained, lambda cell: cell.reason)
    lines = [f"{cell_names([cell.key for cell in cells], verdict.cells)}: {cells[0].reason}" for cells in by_reason]
    yield _error([verdict_sentence(verdict), *verdict.problems[:5], *lines[:10]], title="gpumatrix")
    groups = failure_groups(verdict.results)[:_MOST_ANNOTATIONS]
    for group, pattern in zip(groups, where_they_fail(groups, verdict), strict=True):
        first = group[0]
        cause, message = explanation(first)
        kind = "New failure" if has_change(first, ChangeKind.NEW_FAILURE) else first.outcome.value.capitalize()
        others = f" on {first.target}, and {plural(len(group) - 1, 'more result')}" if len(group) > 1 else ""
        advice = verdict.advice.get(cause or "")
        lines = [f"{first.test}{others}", shorten(message or "", 1000), result_details(first), advice or ""]
        lines.append(pasteable(first.advice_command or ""))
        title = " ".join(filter(None, (kind, cause and f"({cause})", pattern or f"on {first.target}")))
        yield _error([*lines, pasteable(first.repro)], **_place(first, folder), title=title)


def _place(result: Result, folder: str) -> dict[str, str]:
    file = result.test.partition("::")[0]
    path = os.path.normpath(os.path.join(folder, file))
    if not file.endswith(".py") or " " in file or path.startswith(("..", "/")):
        return {}
    attempt = shown_attempt(result)
    # pytest names the file from its own working directory, and a stack dump names it in full.
    name = re.escape(os.path.basename(file))
    lines = re.findall(rf'(?:^|[/"]){name}(?::|", line )(\d+)', (attempt and attempt.traceback) or "", re.MULTILINE)
    return {"file": path, "line": lines[-1]} if lines else {"file": path}


def _error(lines: Sequence[str], **properties: str) -> str:
    def encoded(text: str, specials: str) -> str:
        return re.sub(f"[{specials}]", lambda found: f"%{ord(found[0]):02X}", text)

    listed = ",".join(f"{name}={encoded(one_line(value, 250), '%:,')}" for name, value in properties.items())
    return f"::error {listed}::" + encoded(plain(shorten("\n".join(filter(None, lines)), 4000)), "%\n")
