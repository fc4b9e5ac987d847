"""The CI systems by name, and a matrix's jobs on one of them."""

from __future__ import annotations

import contextlib
import json
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from gpumatrix.ci import buildkite, github, gitlab
from gpumatrix.ci.download import NoReport
from gpumatrix.ci.jobs import Jobs
from gpumatrix.ci.plan import HISTORY_FILE, Plan
from gpumatrix.errors import InfrastructureError, UsageError
from gpumatrix.history import load_history
from gpumatrix.matrix.model import Matrix
from gpumatrix.reports.baseline import load_baseline
from gpumatrix.reports.escaping import plain

SYSTEMS = {"github": github, "gitlab": gitlab, "buildkite": buildkite}


def jobs_for(matrix: Matrix, system: str) -> Jobs[Any]:
    install = _installed_from() if matrix.ci.install is None else matrix.ci.install
    return Jobs(matrix, SYSTEMS[system].SYSTEM, install if isinstance(install, str) else None)


def _installed_from() -> str | None:
    """This very copy, if pip got it from somewhere that a runner can reach too."""
    try:
        origin = json.loads(metadata.distribution("gpumatrix").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        return None
    url: str = origin.get("url", "file:")
    if url.startswith("file:"):
        return None
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return url + (f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else "")


def say(text: str) -> None:
    print(plain(f"gpumatrix: {text}"), file=sys.stderr)


def fetch_last_report(system: str, path: Path) -> str | None:
    """Returns why there is none."""
    path.unlink(missing_ok=True)
    try:
        report = SYSTEMS[system].last_report()
        if report is None:
            raise NoReport("the default branch has none yet")
        path.write_bytes(report)
        # One that the jobs cannot read would fail every pipeline from now on.
        load_history(path)
        load_baseline(path)
    except (NoReport, UsageError) as error:
        path.unlink(missing_ok=True)
        return str(error)
    return None


@contextlib.contextmanager
def fetched_again(plan: Plan) -> Iterator[Path | None]:
    """For the report job. The outcomes of a pipeline that ended meanwhile would otherwise be lost."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, HISTORY_FILE)
        with contextlib.suppress(KeyError, InfrastructureError):  # the plan's will do
            if plan.system:
                fetch_last_report(plan.system, path)
        yield path if path.exists() else None
