"""Which GPUs CUDA_VISIBLE_DEVICES leaves visible."""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from gpumatrix.errors import InfrastructureError

if TYPE_CHECKING:
    from gpumatrix.hardware.nvml import Card

VARIABLE = "CUDA_VISIBLE_DEVICES"
CUDA_SCRIPT = Path(__file__).parents[1] / "agent" / "cuda.py"
CUDA_TIMEOUT = 60


def visible_uuids(cards: Sequence[Card], environ: Mapping[str, str]) -> set[str]:
    everything = {gpu.uuid for card in cards for gpu in card.gpus}
    if VARIABLE not in environ:
        return everything
    entries = [entry.strip() for entry in environ[VARIABLE].split(",")]
    entries = list(takewhile(lambda entry: _could_name_a_gpu(entry, len(cards)), entries))
    if all(re.fullmatch(r"(GPU|MIG)-[0-9a-fA-F-]+", entry) for entry in entries):
        return _by_uuid(cards, entries)
    if sorted(entries) == sorted(map(str, range(len(cards)))):
        return everything

    # Indices count in CUDA's order, which NVML does not know.
    seen = _ask_cuda(environ)
    names_slices = any(entry.startswith("MIG-") for entry in entries)
    visible: set[str] = set()
    for card in cards:
        found = {gpu.uuid for gpu in card.gpus if gpu.uuid[4:] in seen}
        # CUDA shows one slice for an index, which names the whole card.
        visible |= {gpu.uuid for gpu in card.gpus} if found and not names_slices else found
    return visible


def _could_name_a_gpu(entry: str, card_count: int) -> bool:
    """CUDA drops the first entry that names nothing, and all that follow it."""
    index = re.match(r"\+?[0-9]{1,9}", entry)
    return int(index[0]) < card_count if index else entry.startswith(("GPU-", "MIG-"))


def _by_uuid(cards: Sequence[Card], entries: Sequence[str]) -> set[str]:
    named = {gpu.uuid: [gpu.uuid] for card in cards for gpu in card.gpus}
    named |= {card.uuid: [gpu.uuid for gpu in card.gpus] for card in cards if card.uuid}
    some_card_is_nameless = any(card.uuid is None for card in cards)
    visible: set[str] = set()
    for entry in entries:
        matches = [uuids for name, uuids in named.items() if name.lower().startswith(entry.lower())]
        if len(matches) == 1:
            visible.update(matches[0])
        elif matches or not some_card_is_nameless:
            break
    return visible


def _ask_cuda(environ: Mapping[str, str]) -> list[str]:
    """In a child, since a process that has initialised CUDA cannot usefully fork."""
    command = [sys.executable, "-I", "-S", str(CUDA_SCRIPT)]
    try:
        done = subprocess.run(
            command, env=environ, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=CUDA_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        reason = f"no answer in {CUDA_TIMEOUT} s"
    except OSError as error:
        reason = str(error)
    else:
        if done.returncode == 0:
            return done.stdout.split()
        reason = done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
    raise InfrastructureError(
        f"the CUDA driver cannot say which GPUs {VARIABLE}={environ[VARIABLE]!r} means ({reason}). "
        "Repair the driver, or name the GPUs by the UUIDs that `nvidia-smi -L` lists."
    )
