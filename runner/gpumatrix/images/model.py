"""An image that is ready to run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Image:
    reference: str  # a tag, or an interpreter's path in the process runtime
    digest: str | None  # the engine's id, or a virtual environment's content address
    origin: Literal["built", "pulled", "present"]
    address: str | None = None  # the recipe's content address, the same on every machine
    network: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)  # the architecture flags, where no layer holds them
