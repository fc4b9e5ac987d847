"""Gets each cell's image, once for all the cells that share it, and keeps the log of each build."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO

from gpumatrix.checkout.state import state_folder
from gpumatrix.errors import GpumatrixError
from gpumatrix.events.secrets import masker_for
from gpumatrix.images.image import Image
from gpumatrix.images.progress import Notice
from gpumatrix.matrix.model import Matrix
from gpumatrix.planning.selection import Choice
from gpumatrix.reports.escaping import readable
from gpumatrix.reports.progress import Progress
from gpumatrix.runtimes.interface import Runtime

_KEPT_LOGS = 100


def prepare_images(
    runtime: Runtime, choices: Sequence[Choice], progress: Progress, *, push: bool = False
) -> Iterator[tuple[Choice, Image | GpumatrixError]]:
    """In the cells' order. An image that cannot be had spoils only its own cells."""
    mask = masker_for(runtime.matrix).text
    known: dict[str, Image | GpumatrixError] = {}
    for choice in choices:
        target, spec = choice.target, choice.group.images[choice.target.name]
        key = repr((target.name, spec))
        if key not in known:
            unset = [f"the secret {name} is not set here" for name in spec.secrets if not os.environ.get(name)]
            with closing(_BuildLog(runtime.matrix, target.name, progress, mask, unset)) as log:
                try:
                    known[key] = runtime.prepare(target, spec, log.add, push=push)
                    log.succeeded = True
                except GpumatrixError as error:
                    reason, newline, detail = mask(str(error)).partition("\n")
                    hint = f" ({'; '.join(unset)})" if unset and log.started else ""
                    error.args = (reason + hint + newline + detail,)
                    known[key] = error
        yield choice, known[key]


class _BuildLog:
    """It starts with the first line of output, so an image that is there already leaves no trace."""

    def __init__(
        self, matrix: Matrix, target: str, progress: Progress, mask: Callable[[str], str], unset: Sequence[str]
    ) -> None:
        self._matrix, self._target, self._progress, self._mask = matrix, target, progress, mask
        self._unset = unset
        self.started = False
        self._file: BinaryIO | None = None
        self.succeeded = False

    def add(self, line: str) -> None:
        text = readable(self._mask(line))
        if isinstance(line, Notice):
            self._progress.say(f"[{self._target}] {text}")
        else:
            if not self.started:
                self.started = True
                for secret in self._unset:
                    self._progress.say(f"[{self._target}] {secret}, so a build goes without it")
                self._progress.build_started(self._target, self._open())
            self._progress.build_line(text)
        if self._file is not None:
            with suppress(OSError):  # a full disk is for the build to report
                self._file.write(f"{text}\n".encode(errors="backslashreplace"))

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        if self.started:
            self._progress.build_finished(self.succeeded)

    def _open(self) -> Path | None:
        folder = state_folder(self._matrix, "builds")
        path = folder / f"{self._target}-{time.strftime('%m%d-%H%M')}-{os.urandom(2).hex()}.log"
        with suppress(OSError):  # a read-only checkout can still run
            folder.mkdir(exist_ok=True)
            self._file = path.open("xb", buffering=0)
            for old in sorted(folder.glob("*.log"), key=os.path.getmtime)[:-_KEPT_LOGS]:
                old.unlink()
        return path if self._file is not None else None
