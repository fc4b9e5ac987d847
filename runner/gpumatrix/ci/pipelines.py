"""Writes the pipeline of any CI system, and checks a committed one against it."""

from __future__ import annotations

import difflib
import itertools
import json
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from gpumatrix.ci import buildkite, github, gitlab
from gpumatrix.ci.jobs import Jobs
from gpumatrix.ci.yaml_text import dump
from gpumatrix.errors import ExitCode, UsageError
from gpumatrix.matrix.model import Matrix
from gpumatrix.reports import stream
from gpumatrix.text import decode

SYSTEMS = {"github": github, "gitlab": gitlab, "buildkite": buildkite}
_LARGEST_FILE = {"github": 500 * 1024, "gitlab": 2**20}
_MOST_DIFF_LINES = 40


def show(matrix: Matrix, system: str, *, dynamic: bool) -> ExitCode:
    jobs = jobs_for(matrix, system)
    text = _render(jobs, dynamic)
    if jobs.install is None and matrix.ci.install is None:
        note("the jobs expect gpumatrix on their PATH; set ci.install to have them install it, or to false")
    if jobs.unnamed:
        note(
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
            stream.say(f"{path} is up to date")
            return ExitCode.GREEN
    except (yaml.YAMLError, RecursionError):
        pass
    lines = decode(found, path).splitlines()
    diff = difflib.unified_diff(lines, wanted.splitlines(), str(path), "the matrix", lineterm="", n=2)
    stream.say("\n".join([*itertools.islice(diff, _MOST_DIFF_LINES), "", f"{path} is out of date. {fix}"]))
    return ExitCode.FAILED


def _render(jobs: Jobs[Any], dynamic: bool) -> str:
    system = jobs.system.name
    too_many = system == "buildkite" and buildkite.count_jobs(jobs) > buildkite.MOST_IN_AN_UPLOAD
    if too_many and not dynamic:
        note(f"one upload takes {buildkite.MOST_IN_AN_UPLOAD} jobs, so the pipeline's first step adds the others")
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


def note(text: str) -> None:
    stream.say_on_stderr(f"gpumatrix: {text}")
