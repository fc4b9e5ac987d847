"""The CI systems by name, and a matrix's jobs on one of them."""

from __future__ import annotations

import json
import sys
from importlib import metadata
from typing import Any

from gpumatrix.ci import buildkite, github, gitlab
from gpumatrix.ci.jobs import Jobs
from gpumatrix.matrix.model import Matrix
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
