"""Gives the caller the files that a root container made in the caller's folders."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from typing import Any

# JSON: {"uid", "gid", "since": a time, "folders": those to search, "skip": the mount points within them}
VARIABLE = "GPUMATRIX_HAND_BACK"


def hand_back() -> None:
    """Does nothing unless the runtime asked for it. Links are not followed, and root's older files stay root's."""
    if VARIABLE not in os.environ or os.geteuid() != 0:
        return
    order = json.loads(os.environ[VARIABLE])
    for top in order["folders"]:
        with suppress(OSError):
            for parent, folders, files, descriptor in os.fwalk(top):
                for names in (folders, files):
                    names[:] = [name for name in names if os.path.join(parent, name) not in order["skip"]]
                    for name in names:
                        _hand_over(name, descriptor, order)


def _hand_over(name: str, folder: int, order: dict[str, Any]) -> None:
    with suppress(OSError):
        status = os.lstat(name, dir_fd=folder)
        if status.st_uid == 0 and status.st_ctime >= order["since"]:
            os.chown(name, order["uid"], order["gid"], dir_fd=folder, follow_symlinks=False)


if __name__ == "__main__":
    hand_back()
