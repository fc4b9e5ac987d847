"""Runs the checks in order, and shows each as it is done."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

from gpumatrix.adopt.doctor.check import Check, from_error
from gpumatrix.adopt.doctor.machine import check_disks, check_driver, check_permissions, find_engine
from gpumatrix.adopt.doctor.project import check_matrix, check_targets
from gpumatrix.adopt.doctor.trial import try_target
from gpumatrix.errors import ExitCode, GpumatrixError, UsageError
from gpumatrix.hardware.inventory import read_inventory
from gpumatrix.matrix.model import Matrix
from gpumatrix.planning.selection import wanted_on
from gpumatrix.reports.escaping import plain
from gpumatrix.reports.stream import SafeStream, say_on_stderr
from gpumatrix.run.request import Request, matrix_if_any, runtime_for

_MARGIN = " " * 9


def doctor(request: Request, *, build: bool, as_json: bool) -> ExitCode:
    out = SafeStream(sys.stdout)
    checks = []
    for check in _checks(request, build):
        checks.append(check)
        if not as_json:
            out.write(_shown(check))
    problems, warnings = (sum(check.status == status for check in checks) for status in ("problem", "warning"))
    if as_json:
        out.write(json.dumps({"version": 1, "checks": [asdict(check) for check in checks]}, indent=1) + "\n")
    else:
        out.write(f"\nProblems: {problems}. Warnings: {warnings}.\n")
    if any(check.subject == "matrix" and check.status == "problem" for check in checks):
        return ExitCode.USAGE
    return ExitCode.INCOMPLETE if problems else ExitCode.GREEN


def _checks(request: Request, build: bool) -> Iterator[Check]:
    inventory = read_inventory(os.environ)
    matrix: Matrix | None = None
    choices = []
    try:
        matrix = matrix_if_any(request)
        if matrix is None:
            yield Check("matrix", "warning", "there is no matrix.yaml here or above", "Run `gpumatrix init`.")
        else:
            choices = wanted_on(inventory, matrix, request.selection)
            yield from check_matrix(matrix, choices)
    except UsageError as error:
        matrix = None
        yield Check("matrix", "problem", str(error), "Correct that; the targets are checked once the matrix loads.")

    yield from check_driver(inventory)
    wanted = request.runtime or ("process" if request.python else matrix.runtime if matrix else "auto")
    engine = None
    if wanted in ("auto", "docker"):
        engine, check = find_engine(required=wanted == "docker")
        yield check
    state = matrix.state_dir if matrix else Path.cwd()
    yield from check_permissions(inventory, state)
    yield from check_disks(state, engine)
    if matrix is None:
        return

    runtime = None
    try:
        if engine or wanted != "docker":
            runtime = runtime_for(request, matrix, lambda _: None)
            yield Check("runtime", "ok", runtime.name)
    except GpumatrixError as error:
        yield from_error("runtime", error)
    yield from check_targets(choices, inventory, in_images=runtime is None or runtime.name != "process")
    if runtime is None:
        return
    try:
        for _, cells in groupby((c for c in choices if c.state == "selected"), key=lambda c: c.target.name):
            yield try_target(
                matrix,
                next(cells),
                runtime,
                engine if runtime.name == "docker" else None,
                say_on_stderr if build else None,
            )
    finally:
        runtime.cancel()


def _shown(check: Check) -> str:
    lines = [f"{check.subject}: {check.text}", *([f"fix: {check.fix}"] if check.fix else [])]
    return plain(check.status.ljust(len(_MARGIN)) + "\n".join(lines).replace("\n", f"\n{_MARGIN}")) + "\n"
