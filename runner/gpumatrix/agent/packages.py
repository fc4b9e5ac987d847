"""Which Python packages the tests can import, so that a report can say what changed underneath them."""

from __future__ import annotations

import sys

from . import processes
from .protocol import Message


def installed() -> Message:
    return {"python": sys.version.split()[0], "packages": in_folders(sys.path)}


def in_folders(folders: list[str]) -> dict[str, str]:
    """Read from the folders' names: parsing each one's metadata would take a second."""
    packages: dict[str, str] = {}
    for folder in folders:
        for entry in processes.listing(folder):
            stem, _, kind = entry.rpartition(".")
            if kind in ("dist-info", "egg-info") and "-" in stem:
                name, version = stem.split("-")[:2]
                packages.setdefault(name.lower().replace("_", "-").replace(".", "-"), version)
    return dict(sorted(packages.items()))
