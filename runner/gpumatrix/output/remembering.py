"""Where a run's history comes from: --history, or a file beside the matrix that each run renews."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable

from gpumatrix.errors import UsageError
from gpumatrix.events.report_file import VERSION
from gpumatrix.history.files import load_history
from gpumatrix.history.model import History
from gpumatrix.matrix.model import Matrix
from gpumatrix.output import folder
from gpumatrix.reports.files import write_atomically
from gpumatrix.run.request import Request
from gpumatrix.verdict.model import Verdict

_LOCAL_FILE = "history.json"


def given_history(request: Request) -> History:
    return load_history(request.history) if request.history else History()


def history_for(request: Request, matrix: Matrix, say: Callable[[str], None]) -> History:
    if request.history:
        return given_history(request)
    path = matrix.state_dir / _LOCAL_FILE
    try:
        return load_history(path) if path.is_file() else History()
    except UsageError:
        say(f"{path} is damaged, or from a newer gpumatrix; this run learns its tests anew")
        return History()


def keep_locally(matrix: Matrix, verdict: Verdict) -> None:
    """Only a convenience, so a checkout that cannot be written does without."""
    text = json.dumps({"version": VERSION, "history": verdict.history}, separators=(",", ":"))
    with contextlib.suppress(OSError):
        write_atomically(folder.state_folder(matrix, _LOCAL_FILE), [text])
