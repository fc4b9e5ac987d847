"""The variables that `--env` gives to every group, over those of the matrix."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from gpumatrix.errors import UsageError
from gpumatrix.matrix.kinds import VARIABLE
from gpumatrix.matrix.model import Entry, Group, Matrix

_LOOKS_SECRET = re.compile(r"(.*_)?(TOKEN|SECRET|(API|ACCESS|SECRET|PRIVATE)_?KEY)|.*PASSWORD", re.IGNORECASE)
_CHOOSES_GPUS = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")


@dataclass(frozen=True)
class Variables:
    given: Mapping[str, str | None] = field(default_factory=dict)  # None for the value that the caller has

    @classmethod
    def parse(cls, words: Iterable[str]) -> Variables:
        given: dict[str, str | None] = {}
        for name, equals, value in (word.partition("=") for word in words):
            if not VARIABLE.fullmatch(name):  # it is not quoted, since it may be a secret's value
                raise UsageError('--env: expected NAME=VALUE or NAME, with a name of letters, digits and "_".')
            if name in _CHOOSES_GPUS:
                raise UsageError(
                    f"--env {name}: gpumatrix gives each test its GPUs. To choose among this machine's, "
                    "set CUDA_VISIBLE_DEVICES for gpumatrix itself."
                )
            given[name] = value if equals else None
        return cls(dict(sorted(given.items())))

    @property
    def words(self) -> list[str]:
        """As they were given, so without the caller's values."""
        return [name if value is None else f"{name}={value}" for name, value in self.given.items()]

    def inherited(self, matrix: Matrix) -> dict[str, str]:
        """The caller's values, apart from secrets."""
        names = (name for name, value in self.given.items() if value is None and name not in matrix.secrets)
        return {name: os.environ[name] for name in names}

    def added_to(self, matrix: Matrix) -> Matrix:
        if not self.given:
            return matrix
        secrets = [name for name in self.given if name in matrix.secrets or _LOOKS_SECRET.fullmatch(name)]
        for name, value in self.given.items():
            if value is not None and name in secrets:
                raise UsageError(
                    f"--env: {name} is taken for a secret, and a command line is shown in reports and to other users. "
                    f"Export {name}, and give only `--env {name}`."
                )
            if value is None and name not in os.environ:
                raise UsageError(f"--env {name}: that variable is not set here. Export it, or give it a value.")
        plain = {name: os.environ[name] if v is None else v for name, v in self.given.items() if name not in secrets}

        def over(env: Mapping[str, str]) -> dict[str, str]:
            return {name: value for name, value in env.items() if name not in secrets} | plain

        def over_each(entries: Iterable[Entry]) -> tuple[Entry, ...]:
            return tuple(replace(entry, env=over(entry.env)) for entry in entries)

        def changed(group: Group) -> Group:
            return replace(
                group,
                env=over(group.env),
                entries=over_each(group.entries),
                by_target={name: (over(env), over_each(entries)) for name, (env, entries) in group.by_target.items()},
                secrets=tuple(dict.fromkeys([*group.secrets, *secrets])),
            )

        return replace(matrix, groups={name: changed(group) for name, group in matrix.groups.items()})
