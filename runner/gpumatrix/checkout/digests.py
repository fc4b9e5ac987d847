"""The digest of a file of any size. `hashlib.file_digest` needs Python 3.11."""

from __future__ import annotations

import hashlib
from pathlib import Path


def sha256_of(path: str | Path, digest: hashlib._Hash | None = None) -> hashlib._Hash:
    """Adds to `digest`, if there is one."""
    digest = digest or hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 18):
            digest.update(block)
    return digest
