"""plan.json: what a pipeline's first job decides, and how its other jobs follow that."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from gpumatrix.ci.download import TOKEN
from gpumatrix.ci.registry import logged_in
from gpumatrix.errors import UsageError
from gpumatrix.matrix.model import Matrix
from gpumatrix.request import Request

FORMAT = 1
PLAN_FILE = "plan.json"
HISTORY_FILE = "history.json"


@dataclass(frozen=True)
class PipelinePlan:
    groups: list[str]  # those that must run
    left_out: Mapping[str, str]  # the others, with the reason
    fork: bool  # the code is a stranger's, so it gets no secret and pushes no image
    system: str | None = None  # which to ask for the last report again at the end; None in a pull request

    def write(self, folder: Path) -> None:
        (folder / PLAN_FILE).write_text(json.dumps({"version": FORMAT, **asdict(self)}, indent=1) + "\n")


def read_plan(folder: Path) -> PipelinePlan:
    path = folder / PLAN_FILE
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] != FORMAT:
            raise UsageError(f"{path} is from another gpumatrix. Have every job install the same one, with ci.install.")
        system = stored.get("system")
        return PipelinePlan(
            list(stored["groups"]), dict(stored["left_out"]), bool(stored["fork"]), system and str(system)
        )
    except (OSError, ValueError, KeyError, TypeError):
        raise UsageError(
            f"{path} is absent or damaged: the pipeline's plan job did not finish, or its artifact has expired. "
            "Run the whole pipeline again."
        ) from None


@contextlib.contextmanager
def follow_plan(
    plan: PipelinePlan, folder: Path, request: Request, matrix: Matrix, newest_report: Path | None
) -> Iterator[Request]:
    """Gives the request as the plan changes it, and keeps the job logged in to the registry meanwhile."""
    secrets = [name for group in matrix.groups.values() for name in group.secrets] if plan.fork else []
    for name in (TOKEN, *secrets):  # tests that run as processes would inherit them
        os.environ.pop(name, None)
    last_report = newest_report or (folder / HISTORY_FILE if (folder / HISTORY_FILE).exists() else None)
    with logged_in(matrix):
        yield replace(
            request,
            selection=replace(request.selection, optional=True, left_out=plan.left_out),
            history=request.history or last_report,
            baseline=request.baseline or last_report,
            in_pipeline=True,
        )
