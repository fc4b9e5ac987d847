"""What lies below the project in every runtime, as the files of inside/install_environment.py."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpumatrix.errors import UsageError
from gpumatrix.images.architectures import DEFAULT_CUDA
from gpumatrix.images.image import Files, inside_scripts
from gpumatrix.images.locks import has_static_dependencies, lock_files, metadata_files
from gpumatrix.images.requirements import gather_requirements
from gpumatrix.images.torch_index import torch_index
from gpumatrix.matrix.image import ImageSpec
from gpumatrix.text import read_text, read_toml

MODULE = "inside.install_environment"


@dataclass(frozen=True)
class EnvironmentFiles:
    addressed: Files
    others: Files  # the lock's tool may read them, though no change to them rebuilds
    needs_git: bool
    failure: str  # what to say if it does not install


def environment_files(
    spec: ImageSpec, root: Path, cuda: str | None, flags: Mapping[str, str], *, container: bool
) -> EnvironmentFiles:
    """`flags` are for a compiler. Only a lock that builds from source gets them, so that targets share any other."""
    requirements = gather_requirements(spec.requirements, root)
    texts = _texts(requirements)
    if spec.lock and spec.lock.tool == "pixi":  # which refuses a lock that needs CUDA where it finds none
        cuda = cuda or DEFAULT_CUDA[0]
    lock = spec.lock and lock_files(spec, spec.lock, root, cuda and cuda.rpartition(".")[0])
    order = {
        "lock": lock and lock.order,
        "torch": torch_index(spec, wanted(spec, root)) if spec.cuda and not lock else None,
        "env": {**(flags if lock.inputs.builds_sources else {}), **spec.args} if lock else {},
        # uv pays for its own download only where there is more to download.
        "uv": any(re.search(r"(?m)^(?!pytest$)\w", text) for text in texts),
        # Alone in a process, it would lie below the project's dependencies, where only pip sees it.
        "pytest": container or bool(spec.requirements) or not spec.install,
        "container": container,
    }
    files = {
        **inside_scripts("tools", "install_lock", "install_environment"),
        **{f"requirements/{name}": source for name, source in requirements.items()},
        **(lock.addressed if lock else {}),
        "order.json": json.dumps(order, sort_keys=True).encode(),
    }
    needs_git = any(re.search(r"(?m)^[^#\n]*\bgit\+", text) for text in texts) or bool(lock and lock.inputs.needs_git)
    failure = f"{spec.lock.file.name} did not install" if spec.lock else "pip could not install the requirements"
    return EnvironmentFiles(files, lock.others if lock else {}, needs_git, failure)


def brings_python(spec: ImageSpec) -> bool:
    """Whether the lock's tool installs the interpreter too."""
    return spec.lock is not None and spec.lock.tool in ("pixi", "conda")


def _texts(files: Files) -> list[str]:
    return [source.decode() for source in files.values() if isinstance(source, bytes)]


def wanted(spec: ImageSpec, root: Path) -> Iterator[str]:
    """The texts that say what `requirements` and `install` bring."""
    yield from _texts(gather_requirements(spec.requirements, root))
    for install in spec.install:
        yield " ".join(install.options)
        if has_static_dependencies(install.folder):
            manifest = read_toml(install.folder / "pyproject.toml")
            extras = manifest["project"].get("optional-dependencies", {})
            groups = manifest.get("dependency-groups", {}) if "--group" in " ".join(install.options) else {}
            lists = [manifest["project"].get("dependencies", ()), *(extras.get(name, ()) for name in install.extras)]
            yield from (str(line) for lines in (*lists, *groups.values()) for line in lines)
        else:
            for path in metadata_files(install.folder):
                with suppress(UsageError):  # some are absent, and some are no lists, such as a licence
                    yield read_text(path, "a list of dependencies")
