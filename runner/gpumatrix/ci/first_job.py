"""`gpumatrix ci --start`: a pipeline's first job, which chooses the groups and fetches the history."""

from __future__ import annotations

import os
from pathlib import Path

from gpumatrix.checkout.changes import left_out_since
from gpumatrix.ci import buildkite, github
from gpumatrix.ci.event import Event
from gpumatrix.ci.jobs import OPTIONAL
from gpumatrix.ci.last_report import fetch_last_report
from gpumatrix.ci.plan import HISTORY_FILE, PLAN_FILE, Plan
from gpumatrix.ci.systems import SYSTEMS, jobs_for, say
from gpumatrix.errors import ExitCode, UsageError
from gpumatrix.events.log import cannot_write
from gpumatrix.matrix.model import Matrix
from gpumatrix.output.ownership import refuse_foreign
from gpumatrix.reports.files import JSON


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
