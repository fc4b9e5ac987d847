"""`gpumatrix ci`: prints a pipeline, or checks a committed one."""

from __future__ import annotations

import difflib
import itertools
import os
import sys
from pathlib import Path
from typing import Any

import yaml

from gpumatrix.changed_since import left_out_since
from gpumatrix.ci import buildkite, github
from gpumatrix.ci.document import dump
from gpumatrix.ci.jobs import OPTIONAL, Event, Jobs
from gpumatrix.ci.plan import HISTORY_FILE, PLAN_FILE, Plan
from gpumatrix.ci.systems import SYSTEMS, fetch_last_report, jobs_for, say
from gpumatrix.errors import ExitCode, UsageError
from gpumatrix.events.log import cannot_write
from gpumatrix.matrix.model import Matrix
from gpumatrix.output.ownership import refuse_foreign
from gpumatrix.reports.escaping import plain
from gpumatrix.reports.files import JSON
from gpumatrix.reports.stream import SafeStream
from gpumatrix.text import decode

_LARGEST_FILE = {"github": 500 * 1024, "gitlab": 2**20}
_MOST_DIFF_LINES = 40


def show(matrix: Matrix, system: str, *, dynamic: bool) -> ExitCode:
    jobs = jobs_for(matrix, system)
    text = _render(jobs, dynamic)
    if jobs.install is None and matrix.ci.install is None:
        say("the jobs expect gpumatrix on their PATH; set ci.install to have them install it, or to false")
    if jobs.unnamed:
        say(
            f"no {system} runners are named for {', '.join(jobs.unnamed)}, so each target's name is used; see `runners`"
        )
    sys.stdout.write(text)
    return ExitCode.GREEN


def check(matrix: Matrix, system: str, path: Path, *, dynamic: bool) -> ExitCode:
    """By meaning, so that comments, line endings and a formatter's changes do not count."""
    jobs = jobs_for(matrix, system)
    wanted = _render(jobs, dynamic)
    fix = f"Write it with `{_command(jobs, dynamic)} > {path}`."
    try:
        found = path.read_bytes()
    except OSError as error:
        raise UsageError(f"--check cannot read {path}: {error.strerror}. {fix}") from None
    try:
        if _meaning(found) == _meaning(wanted):
            _print(f"{path} is up to date")
            return ExitCode.GREEN
    except (yaml.YAMLError, RecursionError):
        pass
    lines = decode(found, path).splitlines()
    diff = difflib.unified_diff(lines, wanted.splitlines(), str(path), "the matrix", lineterm="", n=2)
    _print(*itertools.islice(diff, _MOST_DIFF_LINES), "", f"{path} is out of date. {fix}")
    return ExitCode.FAILED


def _render(jobs: Jobs[Any], dynamic: bool) -> str:
    system = jobs.system.name
    too_many = system == "buildkite" and buildkite.count_jobs(jobs) > buildkite.MOST_IN_AN_UPLOAD
    if too_many and not dynamic:
        say(f"one upload takes {buildkite.MOST_IN_AN_UPLOAD} jobs, so the pipeline's first step adds the others")
    text = dump(buildkite.dynamic_pipeline(jobs) if dynamic or too_many else SYSTEMS[system].pipeline(jobs))
    for action, version in github.ACTIONS.items():
        text = text.replace(f"uses: {action}\n", f"uses: {action} # {version}\n")
    if len(text) > _LARGEST_FILE.get(system, len(text)):
        raise UsageError(
            f"This pipeline takes {len(text) // 1024:,} KiB, and {system} reads {_LARGEST_FILE[system] // 1024:,}. "
            "Join some groups, or divide the matrix between two pipelines."
        )
    return f"# Written by `{_command(jobs, dynamic)}`. Change the matrix, and run that again.\n{text}"


def _command(jobs: Jobs[Any], dynamic: bool) -> str:
    return jobs.command("ci", jobs.system.name, *["--dynamic"] * dynamic)


def _meaning(text: str | bytes) -> object:
    return yaml.load(text, Loader=yaml.BaseLoader)  # every value as text: to YAML 1.1 the key `on` is true


def _print(*lines: str) -> None:
    SafeStream(sys.stdout).write(plain("\n".join(lines)) + "\n")


def start(matrix: Matrix, system: str, folder: Path, *, dynamic: bool) -> ExitCode:
    try:
        plan = _decide(matrix, system, SYSTEMS[system].read_event())
        refuse_foreign([folder / PLAN_FILE], "folder for --start")
        refuse_foreign([folder / HISTORY_FILE], "folder for --start", kind=JSON)
        folder.mkdir(parents=True, exist_ok=True)
        plan.write(folder)
        if why := fetch_last_report(system, folder / HISTORY_FILE):
            say(f"no earlier report, so shards are not balanced by time: {why}")
        else:
            say("the default branch's last report is the history and the baseline")
        say(f"groups to run: {', '.join(plan.groups) or 'none'}")
        if system == "github":
            github.announce(jobs_for(matrix, system), plan)
    except KeyError as error:
        raise UsageError(f"--start is for the first job of a {system} pipeline, and {error} is not set here.") from None
    except OSError as error:
        raise cannot_write(folder, error) from None
    if dynamic:
        buildkite.upload(jobs_for(matrix, system), plan)
    return ExitCode.GREEN


def _decide(matrix: Matrix, system: str, event: Event) -> Plan:
    optional = [group.name for group in matrix.groups.values() if group.optional]
    asked = "all" if event.nightly else os.environ.get(OPTIONAL) or "none"
    # Elsewhere one group has a button of its own.
    allowed = ["none", "all", *(optional if system == "github" else ())]
    if asked not in allowed:
        raise UsageError(f'{OPTIONAL} is "{asked}"; expected one of {", ".join(allowed)}.')
    left_out = left_out_since(matrix, event.base, say) if event.base and asked != "all" else {}
    for name in optional:
        left_out.pop(name, None)
        if asked != "all" and name != asked:
            left_out[name] = "optional: it runs nightly, or on request"
    return Plan(
        [name for name in matrix.groups if name not in left_out], left_out, event.fork, None if event.base else system
    )
