"""What a pipeline's first job decides, once, for all its other jobs."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from gpumatrix.errors import UsageError
from gpumatrix.matrix.model import Matrix
from gpumatrix.request import Request

FORMAT = 1
PLAN_FILE = "plan.json"
HISTORY_FILE = "history.json"


@dataclass(frozen=True)
class Plan:
    groups: list[str]  # those that must run
    left_out: Mapping[str, str]  # the others, with the reason
    fork: bool  # the code is a stranger's, so it gets no secret and pushes no image
    system: str | None = None  # which to ask for the last report again at the end; None in a pull request

    def write(self, folder: Path) -> None:
        (folder / PLAN_FILE).write_text(json.dumps({"version": FORMAT, **asdict(self)}, indent=1) + "\n")


def read_plan(folder: Path) -> Plan:
    path = folder / PLAN_FILE
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] != FORMAT:
            raise UsageError(f"{path} is from another gpumatrix. Have every job install the same one, with ci.install.")
        system = stored.get("system")
        return Plan(list(stored["groups"]), dict(stored["left_out"]), bool(stored["fork"]), system and str(system))
    except (OSError, ValueError, KeyError, TypeError):
        raise UsageError(
            f"{path} is absent or damaged: the pipeline's plan job did not finish, or its artifact has expired. "
            "Run the whole pipeline again."
        ) from None


def drop_secrets(matrix: Matrix) -> None:
    """From this process, since tests that run as its children would inherit them."""
    for group in matrix.groups.values():
        for name in group.secrets:
            os.environ.pop(name, None)


def following(plan: Plan, folder: Path, request: Request, newer: Path | None) -> Request:
    earlier = newer or (folder / HISTORY_FILE if (folder / HISTORY_FILE).exists() else None)
    return replace(
        request,
        selection=replace(request.selection, optional=True, left_out=plan.left_out),
        history=request.history or earlier,
        baseline=request.baseline or earlier,
        in_pipeline=True,
    )
