"""Holds the CUDA version that the matrix states against the one that a cell's tests loaded."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from gpumatrix.verdict.merge import MergedCell
from gpumatrix.verdict.runs import CellProblem


class CellCuda(NamedTuple):
    stated: str | None  # major.minor
    is_tested: bool  # its target exists to test that version
    libraries: Mapping[str, str]  # each one's major.minor, or only its major if it works with any minor

    @property
    def loaded(self) -> str | None:
        versions = set(self.libraries.values())
        exact = [one for one in versions if not any(other.startswith(f"{one}.") for other in versions)]
        return ", ".join(sorted(exact)) or None

    def difference(self) -> str | None:
        if self.stated is None:
            return None
        others = {name: cuda for name, cuda in self.libraries.items() if not f"{self.stated}.".startswith(f"{cuda}.")}
        frameworks = {name: cuda for name, cuda in others.items() if not name.startswith("lib")}
        # Wheels may bundle a libcudart of their own, which says little beside a library of the stated version.
        if frameworks or self.stated in self.libraries.values():
            others = frameworks
        loaded = " and ".join(f"CUDA {cuda} ({name})" for name, cuda in others.items())
        return f"the matrix states CUDA {self.stated}, but the tests loaded {loaded}" if loaded else None

    @property
    def fix(self) -> str:
        return f"install builds for CUDA {self.stated}, or correct image.cuda"

    def problems(self) -> list[CellProblem]:
        difference = self.difference() if self.is_tested else None
        return [CellProblem("incomplete", f"{difference}: {self.fix}", self._how())] if difference else []

    def _how(self) -> str:
        digits = (self.stated or "").replace(".", "")
        return (
            "Wheels bring their own CUDA, whatever the image has.\n"
            f"For torch, use its cu{digits} index, as a pin in image.requirements does.\n"
            f"For others, pin nvidia-cuda-runtime and nvidia-cuda-nvrtc to {self.stated}."
        )


def cuda_of(merged: MergedCell) -> CellCuda:
    """Over all shards. A try that a later one replaced does not count."""
    listing = merged.parts[-1].listing
    libraries = {name: cuda for part in merged.counted_parts for name, cuda in part.cuda.items()}
    return CellCuda(listing.cuda, listing.tests_cuda, dict(sorted(libraries.items())))
