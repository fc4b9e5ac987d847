"""A run's first event: what was asked, of which code, on which machine."""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import shutil
import socket
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from gpumatrix import __version__
from gpumatrix.agent.node_ids import in_both
from gpumatrix.checkout.state import CheckoutState
from gpumatrix.events.log import Event
from gpumatrix.events.secrets import Masker
from gpumatrix.events.types import RememberedTest, Scope
from gpumatrix.hardware.gpus import Gpu, Inventory
from gpumatrix.matrix.model import Matrix
from gpumatrix.planning.command_lines import read_arguments
from gpumatrix.planning.selection import Choice, Narrowing, Selection
from gpumatrix.request import Request
from gpumatrix.verdict.merge import EVERYTHING
from gpumatrix.verdict.waivers import to_event

# pytest's options that choose tests, or say only what is shown and where it is written.
_CHANGES_NO_RESULT = re.compile(
    r"-[vqsl]+|-r.*|--(verbose|quiet|tb|color|showlocals|full-trace|no-header|no-summary|capture|show-capture|basetemp"
    r"|html|self-contained-html|report-log|alluredir|benchmark-json|deselect|junit.*"
    r"|(cov|durations|ignore|json-report|log-cli|log-file)(-.*)?)"
)


def run_header(
    request: Request,
    matrix: Matrix,
    selection: Selection,
    choices: Sequence[Choice],
    inventory: Inventory,
    source: CheckoutState,
    masker: Masker,
    remembered: Iterable[RememberedTest] = (),
) -> Event:
    narrowing = selection.narrowing
    asked = (
        [choice.key for choice in choices if choice.state != "deselected"],
        narrowing,
        request.repeat,
        request.images,
        *filter(None, [request.case]),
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
        "only": masker.data([*narrowing.tests, *narrowing.paths]),
        "driver": inventory.driver,
        "cuda": inventory.cuda,
        "gpus": [describe_gpu(gpu) for gpu in inventory.gpus],
        "cells": listings(matrix, choices),
        "waivers": [to_event(waiver) for waiver in matrix.waivers],
        "repro": masker.data([shlex.join(_same_environment(request, matrix)), shlex.join(narrowing.args)]),
        "scope": msgspec.to_builtins(_scope(request, narrowing, masker)),
        "setting": _setting(request, matrix, masker),
        "checkout": describe_checkout(source, masker),
        "remembered": msgspec.to_builtins(list(remembered)),
    }


def describe_checkout(source: CheckoutState, masker: Masker) -> Event:
    files = {masker.text(name): msgspec.to_builtins(file) for name, file in source.checkout.files.items()}
    return {"id": source.checkout.id, "files": files}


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


def _scope(request: Request, narrowing: Narrowing, masker: Masker) -> Scope:
    within = in_both(narrowing.tests or [EVERYTHING], narrowing.paths or [EVERYTHING])
    if any(word.startswith("--ignore") for word in narrowing.args):  # pytest does not say what that leaves out
        within = []
    deselects = bool(narrowing.keyword or narrowing.markers) or any(w.startswith("--deselect") for w in narrowing.args)
    return Scope(
        masker.data(within), list(narrowing.entries), deselects, request.failed, bool(request.case), request.of_shard
    )


def _setting(request: Request, matrix: Matrix, masker: Masker) -> Event:
    """What else two runs of one cell must have in common."""
    arguments = read_arguments([*os.environ.get("PYTEST_ADDOPTS", "").split(), *request.selection.narrowing.args])
    telling = [
        "=".join(argument.words) for argument in arguments if not _CHANGES_NO_RESULT.fullmatch(argument.option or "")
    ]
    python = shutil.which(os.path.expanduser(request.python)) or request.python if request.python else sys.executable
    home, root = Path(python).absolute().parent.resolve(), matrix.root.resolve()
    return {
        "matrix": hashlib.sha256(matrix.path.read_bytes()).hexdigest()[:16],
        "arguments": masker.data(telling),
        "python": str(home.relative_to(root) if home.is_relative_to(root) else home),
        "python_given": bool(request.python),
    }


def _same_environment(request: Request, matrix: Matrix) -> list[str]:
    words = []
    if request.matrix is not None and matrix.path != Path.cwd() / "matrix.yaml":
        words += ["--matrix", str(request.matrix)]
    if request.python:
        words += ["--python", request.python]
    for target, name in request.images.items():
        words += ["--image", f"{target}={name}" if target else name]
    return words
