"""A run's first event: what was asked, of which code, on which machine."""

from __future__ import annotations

import hashlib
import os
import shlex
import socket
from collections.abc import Sequence
from pathlib import Path

from gpumatrix import __version__
from gpumatrix.events.log import Event
from gpumatrix.hardware.model import Gpu, Inventory
from gpumatrix.matrix.model import Matrix
from gpumatrix.planning.selection import Choice, Selection
from gpumatrix.run.project.source import Source
from gpumatrix.run.request import Request
from gpumatrix.verdict.waivers import to_event


def run_header(
    request: Request,
    matrix: Matrix,
    selection: Selection,
    choices: Sequence[Choice],
    inventory: Inventory,
    source: Source,
) -> Event:
    narrowing = selection.narrowing
    asked = (
        [choice.key for choice in choices if choice.state != "deselected"],
        narrowing,
        request.repeat,
        request.images,
    )
    return {
        "id": os.urandom(6).hex(),
        "gpumatrix": __version__,
        "host": socket.gethostname(),
        "commit": source.commit,
        "source": source.digest,
        "request": hashlib.sha256(ascii(asked).encode()).hexdigest()[:16],
        "shard": list(request.shard) if request.shard else None,
        "repeat": request.repeat,
        "filtered": narrowing.filters,
        "must_match": narrowing.must_match and not any(choice.untouched for choice in choices),
        "only": [*narrowing.tests, *narrowing.paths],
        "driver": inventory.driver,
        "cuda": inventory.cuda,
        "gpus": [describe_gpu(gpu) for gpu in inventory.gpus],
        "cells": listings(matrix, choices),
        "waivers": [to_event(waiver) for waiver in matrix.waivers],
        "repro": [shlex.join(_same_environment(request, matrix)), shlex.join(narrowing.args)],
    }


def describe_gpu(gpu: Gpu) -> Event:
    return {"uuid": gpu.uuid, "name": gpu.name, "capability": gpu.capability_text, "memory_mib": gpu.memory_mib}


def listings(matrix: Matrix, choices: Sequence[Choice]) -> list[Event]:
    rows = {name: row for row, name in enumerate(matrix.groups)}
    return [
        {
            "target": choice.target.name,
            "group": choice.group.name,
            "row": rows[choice.group.name],
            "state": choice.state,
            "reason": choice.reason,
            "required": choice.required,
            "named": choice.named,
            "allow_empty": choice.group.allow_empty,
            "commands": bool(choice.group.commands),
            **({"optional": True} if choice.group.optional else {}),
            **({"untouched": True} if choice.untouched else {}),
        }
        for choice in choices
    ]


def _same_environment(request: Request, matrix: Matrix) -> list[str]:
    words = []
    if request.matrix is not None and matrix.path != Path.cwd() / "matrix.yaml":
        words += ["--matrix", str(request.matrix)]
    if request.python:
        words += ["--python", request.python]
    for target, name in request.images.items():
        words += ["--image", f"{target}={name}" if target else name]
    return words
