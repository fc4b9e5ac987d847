"""What the agent knows of torch, CuPy, JAX and their kin: builds, memory pools and random seeds.

It imports none of them: that would be slow, and might start CUDA.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import types
from typing import Any, NamedTuple

from ..clipping import read_file
from ..processes import read_proc
from .after_import import after_import
from .known_packages import installed_in

# Builds

# With a file that is mapped into each process that has imported it.
LIBRARIES = {"torch": r"_C\.[^/]*so", "jaxlib": r"[^/]*\.so", "cupy": r"_core/[^/]*\.so"}
# CuPy has the runtime linked in, so NVRTC shows which toolkit it uses. A wheel adds a digest to its own copy's name.
_TOOLKIT_FILE = re.compile(r"/lib(cudart|nvrtc)(?:[-.][0-9a-f]{8})?\.so\.(\d[\d.]*)$", re.MULTILINE)
_TOOLKIT_PACKAGES = {"cudart": "nvidia-cuda-runtime", "nvrtc": "nvidia-cuda-nvrtc"}


class LibraryBuild(NamedTuple):
    name: str
    cuda: str | None  # major.minor, or only the major where its files say no more; None for a build without CUDA
    is_certain: bool = True  # False if builds for several versions are installed; this is then the oldest


def loaded_paths() -> list[str]:
    """The folders of the libraries that this process has imported, and the toolkit's files that it has mapped."""
    modules = [sys.modules.get(name) for name in LIBRARIES]  # a test may have put anything in their place
    files = [vars(module).get("__file__") for module in modules if type(module) is types.ModuleType]
    code_size = read_proc("/proc/self/status").partition("VmLib:")[2].partition("\n")[0]
    folders = [file.rpartition("/")[0] for file in files if isinstance(file, str)]
    return folders + _own_toolkit_files(code_size, len(sys.modules))


@functools.lru_cache(maxsize=1)
def _own_toolkit_files(*signs_of_change: object) -> list[str]:
    """The map takes milliseconds to read, which is too long for every test."""
    return toolkit_files(read_proc("/proc/self/maps"))


def toolkit_files(maps: str) -> list[str]:
    lines = (maps[maps.rfind("\n", 0, found.start()) + 1 : found.end()] for found in _TOOLKIT_FILE.finditer(maps))
    return list(dict.fromkeys(line[line.index("/") :] for line in lines))


def toolkit_build(path: str) -> LibraryBuild | None:
    """None if it is no file of the toolkit. NVIDIA's wheels leave the minor version out of the file's name."""
    found = _TOOLKIT_FILE.search(path)
    if found is None:
        return None
    library, version = found.groups()
    major, package = version.partition(".")[0], _TOOLKIT_PACKAGES[library]
    beside = installed_in([path.rpartition("/nvidia/")[0]]) if "/nvidia/" in path else {}
    known = [version, beside.get(f"{package}-cu{major}", ""), beside.get(package, "")]
    # Not two parts: all of CUDA 11 has libcudart.so.11.0.
    full = next((each for each in known if each.startswith(f"{major}.") and each.count(".") > 1), major)
    return LibraryBuild(f"lib{library} {full}", ".".join(full.split(".")[:2]))


def build_in(folder: str) -> LibraryBuild | None:
    """None where its files do not say."""
    parent, library = os.path.split(folder)
    if library == "torch":
        source = read_file(os.path.join(folder, "version.py"))
        version = re.search(r"^__version__\b.*= *['\"](.+)['\"]", source, re.MULTILINE)
        cuda = re.search(r"^cuda\b.*= *(?:None|['\"](\d+(?:\.\d+)?))", source, re.MULTILINE)
        return LibraryBuild(f"torch {version[1]}", cuda[1]) if version and cuda else None
    beside = installed_in([parent])
    named = {"jaxlib": r"jax-cuda(\d+)-(?:plugin|pjrt)", "cupy": r"cupy-cuda(\d\d)\w+"}.get(library)
    if named is None:
        return None
    builds = [
        LibraryBuild(f"{name} {beside[name]}", found[1]) for name in beside if (found := re.fullmatch(named, name))
    ]
    if not builds and library == "jaxlib" and "cuda" not in beside.get("jaxlib", "cuda"):
        return LibraryBuild(f"jaxlib {beside['jaxlib']}", None)
    oldest = min(builds, key=lambda build: int(build.cuda or 0), default=None)
    return oldest and oldest._replace(is_certain=len({build.cuda for build in builds}) == 1)


# Memory pools


def has_pool() -> bool:
    return "torch" in sys.modules or "cupy" in sys.modules


def _torch() -> Any:
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda is not None and cuda.is_initialized() and not cuda.is_current_stream_capturing() else None


def pool_bytes() -> tuple[int, int]:
    """The bytes in use, and the most that were reserved, in torch's and CuPy's allocators on the current GPU."""
    in_use = peak = 0
    if torch := _torch():
        stats = torch.memory_stats_as_nested_dict()
        in_use, peak = int(stats["allocated_bytes"]["all"]["current"]), int(stats["reserved_bytes"]["all"]["peak"])
    if cupy := sys.modules.get("cupy"):
        pool = cupy.get_default_memory_pool()
        in_use, peak = in_use + int(pool.used_bytes()), peak + int(pool.total_bytes())
    return in_use, peak


def release_pools() -> None:
    if torch := _torch():
        torch.empty_cache()
        torch.reset_peak_memory_stats()
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()


def turn_off_cupy_pool() -> None:
    """No variable of CuPy's does. To compute-sanitizer, a pool is one valid allocation."""
    if os.environ.get("GPUMATRIX_CUPY_POOL") == "0":
        after_import("cupy", lambda cupy: cupy.cuda.set_allocator(None))


# Random seeds

_LARGEST_CHOSEN_SEED = 1 << 40  # torch draws 64 bits for its own


def reseed() -> None:
    """Gives a fork its own random numbers, as Python does for `random`, unless the suite has seeded them."""
    with contextlib.suppress(AttributeError):
        if numpy := sys.modules.get("numpy.random"):
            bits = numpy.mtrand._rand._bit_generator
            if bits._seed_seq is not None:  # `numpy.random.seed` drops it
                bits.state = type(bits)().state
    with contextlib.suppress(AttributeError):
        if (torch := sys.modules.get("torch")) and torch.default_generator.initial_seed() > _LARGEST_CHOSEN_SEED:
            torch.default_generator.seed()
