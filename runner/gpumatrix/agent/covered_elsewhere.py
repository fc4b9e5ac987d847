"""Takes in the data files that coverage wrote in the processes which tests started."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from . import processes
from .unpatched import os

_WRITER = re.compile(r"\.(?:pid)?(\d+)\.\w+(?:\.H\w+h)?$")


def left_in(folder: str, branch: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each context, with its hits by file. Workers share the folder, so a file is claimed by renaming it."""
    from coverage import CoverageData, CoverageException

    for name in processes.listing(folder):
        writer = _WRITER.search(name)
        if writer is None or int(writer[1]) == os.getpid() or processes.is_alive(int(writer[1])):
            continue
        claimed = os.path.join(folder, f"claimed-{os.getpid()}")
        # Another worker was first, or the writer was killed as it saved.
        with contextlib.suppress(OSError, CoverageException):
            os.rename(os.path.join(folder, name), claimed)
            data = CoverageData(claimed)
            data.read()
            for context in data.measured_contexts() if data.has_arcs() == branch else ():
                data.set_query_context(context)
                hits: Any = data.arcs if branch else data.lines
                yield context, {file: hits(file) or () for file in data.measured_files()}
            data.erase()
