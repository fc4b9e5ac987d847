"""Makes a run's first event: what was asked, of which code, on which machine."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import socket
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from gpumatrix import __version__
from gpumatrix.agent.node_ids import in_both
from gpumatrix.checkout.state import CheckoutState
from gpumatrix.events import types as events
from gpumatrix.events.secrets import masker_for
from gpumatrix.hardware.gpus import Gpu, Inventory
from gpumatrix.matrix.metrics import MetricRule
from gpumatrix.matrix.model import Matrix
from gpumatrix.planning.command_lines import arguments_that_matter, read_arguments
from gpumatrix.planning.pytest_options import OPTIONS
from gpumatrix.planning.selection import Choice, Narrowing, Selection
from gpumatrix.request import Request


def run_header(
    request: Request,
    matrix: Matrix,
    selection: Selection,
    choices: Sequence[Choice],
    inventory: Inventory,
    source: CheckoutState,
    remembered: Iterable[events.RememberedTest] = (),
) -> events.RunEvent:
    narrowing = selection.narrowing
    # Logs hold the digest of this repr, so renaming a field of Narrowing keeps older runs from being resumed.
    asked = (
        [choice.key for choice in choices if choice.state != "deselected"],
        narrowing,
        request.repeat,
        request.images,
        *filter(None, [request.case, request.releases]),
    )
    header = events.RunEvent(
        id=os.urandom(6).hex(),
        gpumatrix=__version__,
        host=socket.gethostname(),
        commit=source.commit,
        source=source.digest,
        request=hashlib.sha256(ascii(asked).encode()).hexdigest()[:16],
        shard=request.shard,
        repeat=request.repeat,
        filtered=narrowing.filters,
        must_match=narrowing.must_match and not any(choice.untouched for choice in choices),
        only=[*narrowing.tests, *narrowing.paths],
        driver=inventory.driver,
        cuda=inventory.cuda,
        gpus=[describe_gpu(gpu) for gpu in inventory.gpus],
        cells=listings(matrix, choices),
        waivers=[events.WaiverListing(w.test, w.reason, w.until, w.targets, w.groups) for w in matrix.waivers],
        repro=_repro_words(_same_environment(request, matrix), narrowing.args),
        scope=_scope(request, narrowing),
        setting=_setting(request, matrix),
        checkout=source.checkout,
        remembered=list(remembered),
    )
    # Masked as the log will have it, since --resume compares it with one from there.
    return masker_for(matrix).data(header)


def describe_gpu(gpu: Gpu) -> events.GpuListing:
    return events.GpuListing(gpu.uuid, gpu.name, gpu.capability_text, gpu.memory_mib)


def listings(matrix: Matrix, choices: Sequence[Choice]) -> list[events.CellListing]:
    rows = {name: row for row, name in enumerate(matrix.groups)}
    return [
        events.CellListing(
            target=choice.target.name,
            group=choice.group.name,
            row=rows[choice.group.name],
            state=choice.state,
            reason=choice.reason,
            required=choice.required or choice.elsewhere,
            named=choice.named,
            allow_empty=choice.group.allow_empty,
            commands=bool(choice.group.commands),
            optional=choice.group.optional or choice.target.optional,
            untouched=choice.untouched,
            elsewhere=choice.elsewhere,
            cuda=cuda.rpartition(".")[0] if (cuda := choice.group.images[choice.target.name].cuda) else None,
            tests_cuda=choice.target.tests_cuda and cuda == choice.target.image.cuda,
            metrics={name: _rule_listing(rule) if rule else None for name, rule in choice.group.rules.items()},
            tolerances=choice.group.tolerances,
            sanitized=bool(choice.group.sanitizer),
        )
        for choice in choices
    ]


def _rule_listing(rule: MetricRule) -> events.RuleListing:
    return events.RuleListing(rule.worse, *rule.by, rule.fail, rule.timing)


def _scope(request: Request, narrowing: Narrowing) -> events.Scope:
    within = in_both(narrowing.tests or [events.EVERYTHING], narrowing.paths or [events.EVERYTHING])
    if any(word.startswith("--ignore") for word in narrowing.args):  # pytest does not say what that leaves out
        within = []
    deselects = bool(narrowing.keyword or narrowing.markers) or any(w.startswith("--deselect") for w in narrowing.args)
    only_red = request.failed and request.last_failed
    return events.Scope(
        within, list(narrowing.entries), deselects, request.failed, bool(request.case), request.of_shard, only_red
    )


def _setting(request: Request, matrix: Matrix) -> events.RunSetting:
    relevant = arguments_that_matter([*os.environ.get("PYTEST_ADDOPTS", "").split(), *request.selection.narrowing.args])
    python = shutil.which(os.path.expanduser(request.python)) or request.python if request.python else sys.executable
    home, root = Path(python).absolute().parent.resolve(), matrix.root.resolve()
    digest = hashlib.sha256(matrix.path.read_bytes()).hexdigest()[:16]
    inherited = request.variables.inherited(matrix)
    return events.RunSetting(
        digest,
        relevant,
        str(home.relative_to(root) if home.is_relative_to(root) else home),
        bool(request.python),
        request.variables.words,
        hashlib.sha256(ascii(inherited).encode()).hexdigest()[:16] if inherited else "",
    )


def _repro_words(flags: list[str], for_pytest: Sequence[str]) -> tuple[str, str]:
    """What stands before `--`, and what after. Where none is needed, a reader can add a flag at the end."""
    options = {argument.option for argument in read_arguments(for_pytest)}
    if all(option and option != "--strict" and (option in OPTIONS or option[:2] in OPTIONS) for option in options):
        return shlex.join([*flags, *for_pytest]), ""
    return shlex.join(flags), shlex.join(for_pytest)


def _same_environment(request: Request, matrix: Matrix) -> list[str]:
    words = []
    if request.matrix is not None and matrix.path != Path.cwd() / "matrix.yaml":
        words += ["--matrix", str(request.matrix)]
    if request.python:
        words += ["--python", request.python]
    for target, name in request.images.items():
        words += ["--image", f"{target}={name}" if target else name]
    for word in request.variables.words:
        words += ["--env", word]
    for release in request.releases:
        words += ["--with", release]
    return words
