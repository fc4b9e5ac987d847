"""The user who runs gpumatrix, and what a container gets of their variables."""

from __future__ import annotations

import getpass
import os

from msgspec import Struct

from gpumatrix.matrix.model import Matrix

ROOT = ("root", "0")  # as a group's `user` may name it


class Caller(Struct, frozen=True):
    uid: int
    gid: int
    name: str
    groups: tuple[int, ...] = ()

    @classmethod
    def current(cls) -> Caller:
        try:
            name = getpass.getuser()
        except (KeyError, OSError):
            name = "user"
        return cls(os.getuid(), os.getgid(), name, tuple(os.getgroups()))


def variables_without_secrets(matrix: Matrix) -> dict[str, str]:
    """A group gets its own secrets later, from the agent."""
    secrets = matrix.secrets
    return {name: value for name, value in os.environ.items() if name not in secrets}
