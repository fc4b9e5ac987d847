"""What a pass depends on beside the files: digests, by the words that name each where it differs."""

from __future__ import annotations

import os
import platform
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from gpumatrix import __version__
from gpumatrix.matrix.model import Group, Matrix
from gpumatrix.planning.command_lines import arguments_that_matter, calls_in
from gpumatrix.planning.selection import Choice
from gpumatrix.reuse.snapshot import digest_of
from gpumatrix.runtimes.caller import lasting_variables, native_compilers

_READS_NO_FILE = ("export", "unset", "set", "cd", "pwd", "ls", "echo", "true", "mkdir", "nvidia-smi")
_INSTALLS = re.compile(r"(pip[\d.]*|(uv|python[\d.]* -m) pip) (un)?install( (-[qUy]|--[\w-]+|\w[\w.,=<>!~\[\]-]*))+")


def settings_of(matrix: Matrix, choice: Choice, arguments: Sequence[str], checkout: Path) -> dict[str, str]:
    """These are known on any machine. A secret counts only by its name."""
    group, root = choice.group, ascii(str(matrix.root))[1:-1]
    top = ascii(str(checkout))[1:-1]  # each runner has the checkout elsewhere
    image = replace(group.images[choice.target.name], refresh=None, follows_registry=False)
    limits = group.timeout, group.memory_limit, group.gpus, group.isolate, group.sanitizer, group.sanitizer_args
    facts = {
        "gpumatrix": __version__,
        "the image's keys": (image, matrix.mount, matrix.mounts),
        "the target's `gpu`": choice.target.gpu,
        "`env`": (group.env, [entry.env for entry in group.entries], group.secrets),
        "the group": ([replace(entry, env={}) for entry in group.entries], group.setup, group.user, limits),
        "`tolerances` or `metrics`": (group.tolerances, group.metrics),
        "pytest's command line": arguments_that_matter(arguments),
    }
    return {words: _digest(ascii(fact).replace(root, "").replace(top, "..")) for words, fact in facts.items()}


def machine_of(matrix: Matrix, choice: Choice, driver: str | None, runtime: str, image: str) -> dict[str, str]:
    facts: dict[str, object] = {
        "the GPU": (sorted({(gpu.name, gpu.memory_mib) for gpu in choice.gpus}), platform.machine()),
        "the driver": driver if choice.gpus else None,
        "the runtime": runtime,
        "the user": os.geteuid() == 0,  # root may do what others may not
        "the set of packages" if runtime == "process" else "the image": image,
        "the set of secrets": [name for name in choice.group.secrets if name in os.environ],
    }
    names: dict[str, str] = {}
    if runtime == "process":
        variables = lasting_variables(matrix)
        # Too short to give a value away, and only there to name the one that differs.
        names = {f"the variable {name}": _digest(value)[:2] for name, value in variables.items()}
        facts |= {"some variable": sorted(variables.items()), "the C compiler": native_compilers()}
    return names | {words: _digest(fact) for words, fact in facts.items()}


def first_difference(before: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    return next((f"{words} changed" for words in {**now, **before} if before.get(words) != now.get(words)), None)


def runs_unseen_code(matrix: Matrix, group: Group) -> bool:
    """Whether the checkout may reach the tests by a way that is not traced."""
    for call in (call for command in group.setup for call in calls_in(command)):
        words = (posixpath.basename(call.words[0]), *call.words[1:]) if call.words else ("true",)
        is_local = any((matrix.root / group.workdir / word.partition("[")[0]).exists() for word in words[2:] if word)
        is_known = words[0] in _READS_NO_FILE or (_INSTALLS.fullmatch(" ".join(words)) and not is_local)
        if not is_known or re.search(r"\$\(|`|<", call.text):
            return True
    return matrix.mount is False


def _digest(fact: object) -> str:
    return digest_of(ascii(fact).encode())
