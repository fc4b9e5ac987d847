"""A machine with any GPUs: stub NVML and CUDA libraries, which the real bindings load.

    fleet = Fleet(tmp_path / "fleet", ["L4", "H100", mig("H100", "1g.10gb", "3g.40gb")])
    subprocess.run(command, env={**os.environ, **fleet.env})

The loader reads LD_LIBRARY_PATH as a process starts, so only child processes see a fleet. For a container, mount
`fleet.folder` and point LD_LIBRARY_PATH (and PYTHONPATH, for `stub_gpu`) at it. Methods take effect at once, in running
processes too. An index is a position in `fleet.uuids`.
"""

from __future__ import annotations

import functools
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from support.libraries import lacking

SOURCES = Path(__file__).with_name("driver")
LIBRARIES = {"libnvidia-ml.so.1": "nvml.c", "libcuda.so.1": "cuda.c"}
CONTEXT_MIB = 600
STRANGER_PID = 4194304  # above every real pid


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    memory_mib: int
    unified: bool = False  # shares the system's RAM, so NVML does not report its memory
    slices: tuple[str, ...] | None = None  # MIG profiles; empty is MIG mode with no slice
    compute_mode: int = 0  # 2 is PROHIBITED, and 3 EXCLUSIVE_PROCESS


PRESETS = {
    "L4": Card("NVIDIA L4", (8, 9), 23034),
    "H100": Card("NVIDIA H100 80GB HBM3", (9, 0), 81559),
    "H200": Card("NVIDIA H200", (9, 0), 143771),
    "B200": Card("NVIDIA B200", (10, 0), 183359),
    "RTX5090": Card("NVIDIA GeForce RTX 5090", (12, 0), 32607),
    "GB10": Card("NVIDIA GB10", (12, 1), 122880, unified=True),
    "Orin": Card("Orin (nvgpu)", (8, 7), 62840, unified=True),
}
SLICE_MIB = {"1g.10gb": 9984, "2g.20gb": 20096, "3g.40gb": 40448}


def mig(preset: str, *profiles: str) -> Card:
    return replace(PRESETS[preset], slices=profiles)


PRESETS["MIG"] = mig("H100", "1g.10gb", "3g.40gb")


@functools.cache
def built_libraries() -> Path:
    compiler = shutil.which("cc")
    if compiler is None:
        lacking("the stub GPU driver needs a C compiler, and there is no cc on PATH")
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]")))).hexdigest()
    cache = Path(tempfile.gettempdir(), f"gpumatrix-stub-driver-{os.getuid()}-{digest[:16]}")
    cache.mkdir(mode=0o700, exist_ok=True)
    for library, source in LIBRARIES.items():
        if not (cache / library).exists():
            draft = cache / f"{library}.{os.getpid()}"
            flags = ["-shared", "-fPIC", "-Wall", f"-Wl,-soname,{library}"]
            subprocess.run([compiler, *flags, "-o", draft, SOURCES / source, "-ldl"], check=True)
            draft.replace(cache / library)
    return cache


class Fleet:
    """`uuids` lists what can run work, in NVML's order: each card, or in its place its MIG slices.

    CUDA numbers the newest card first, as on a real mixed fleet. UUIDs derive from the folder, so fleets in different
    folders never compete for a lease.
    """

    def __init__(self, folder: Path, cards: Sequence[str | Card], driver: str = "580.95.05", cuda: str = "13.0"):
        libraries = built_libraries()
        self.folder = folder.absolute()
        self.cards = [PRESETS[card] if isinstance(card, str) else card for card in cards]
        self.card_uuids = [self._uuid("GPU", row) for row in range(len(cards))]
        self.uuids: list[str] = []
        self._card_of: dict[str, int] = {}
        self._slices: dict[str, Card] = {}
        for row, card in enumerate(self.cards):
            slices = {
                self._uuid("MIG", row, slot): Card(f"{card.name} MIG {profile}", card.capability, SLICE_MIB[profile])
                for slot, profile in enumerate(card.slices or ())
            }
            usable = [self.card_uuids[row]] if card.slices is None else list(slices)
            self.uuids += usable
            self._card_of |= dict.fromkeys(usable, row)
            self._slices |= slices
        major, minor = map(int, cuda.split("."))
        self._versions = (driver, major * 1000 + minor * 10)
        self._strangers: dict[str, int] = {}
        self._forced: dict[str, int] = {}
        self._shown: list[str] | None = None

        (self.folder / "lost").mkdir(parents=True, exist_ok=True)
        (self.folder / "lost").chmod(0o777)
        (self.folder / "ledger").touch()
        for source in (*(libraries / name for name in LIBRARIES), SOURCES / "stub_gpu.py"):
            shutil.copy(source, self.folder)
        self._describe()

    @property
    def env(self) -> dict[str, str]:
        """Variables to lay over os.environ."""
        paths = {
            name: os.pathsep.join(filter(None, [str(self.folder), os.environ.get(name)]))
            for name in ("LD_LIBRARY_PATH", "PYTHONPATH")
        }
        return {**paths, "GPUMATRIX_LEASE_DIR": str(self.folder / "leases")}

    def environ(self, **extra: str) -> dict[str, str]:
        """A whole environment for a child, without this machine's own choice of GPUs."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
        return {**inherited, **self.env, **extra}

    def python(self, code: str, **extra: str) -> str:
        """Run Python code on this fleet, and return what it printed."""
        done = subprocess.run([sys.executable, "-c", code], env=self.environ(**extra), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def lose(self, index: int) -> None:
        """The card falls off the bus, with all its slices."""
        (self.folder / "lost" / self.card_uuids[self._card_of[self.uuids[index]]]).touch()

    def occupy(self, index: int, mib: int) -> None:
        """A stranger's process holds this much; 0 ends it."""
        self._strangers[self.uuids[index]] = mib
        self._describe()

    def break_driver(self) -> None:
        """As after an upgrade without a reboot: the libraries and the kernel module disagree."""
        self.force(nvmlInitWithFlags=18, cuInit=803)

    def force(self, **statuses: int) -> None:
        """Make each named C function return that status and do nothing."""
        self._forced |= statuses
        self._describe()

    def cuda_shows(self, indices: Sequence[int] | None) -> None:
        """libcuda shows these GPUs, whatever it is asked for: [] for none, None to behave again."""
        self._shown = None if indices is None else [self.uuids[index] for index in indices]
        self._describe()

    def _uuid(self, kind: str, *position: int) -> str:
        return f"{kind}-{uuid.uuid5(uuid.NAMESPACE_URL, f'{self.folder}/{position}')}"

    def _row(self, name: str, card: Card, parent: int) -> tuple[object, ...]:
        flags = (int(card.unified), int(card.slices is not None), card.compute_mode)
        return ("gpu", name, card.name, parent, *card.capability, card.memory_mib, *flags, self._strangers.get(name, 0))

    def _describe(self) -> None:
        rows = [
            ("driver", *self._versions),
            *(self._row(name, card, -1) for name, card in zip(self.card_uuids, self.cards, strict=True)),
            *(self._row(name, card, self._card_of[name]) for name, card in self._slices.items()),
            *(("force", function, status) for function, status in self._forced.items()),
            *([] if self._shown is None else [("show", ",".join(self._shown))]),
        ]
        draft = self.folder / "fleet.tsv.new"
        draft.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
        draft.replace(self.folder / "fleet.tsv")
