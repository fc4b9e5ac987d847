"""Builds for Apptainer: turns the image that Docker would run into a .sif file, once, and reads such a file."""

from __future__ import annotations

import json
import os
import platform
import shutil
import struct
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpumatrix.errors import InfrastructureError
from gpumatrix.images.architectures import architecture_flags
from gpumatrix.images.engine import TRANSFER_SECONDS, Engine, EngineUnavailable, connect, engine_errors, inspect_image
from gpumatrix.images.image import Image, Origin, address_of, content_address, refresh_of, shared_address
from gpumatrix.images.progress import BuildProgress
from gpumatrix.images.recipe import Recipe, make_recipe, repository
from gpumatrix.images.store import STORE_VARIABLE, ProjectImages, exclusively, sif_store
from gpumatrix.matrix.image import ImageSpec
from gpumatrix.matrix.model import Matrix, Target

# gzip is the one kind that every kernel mounts. Its default level is several times slower, for a file little smaller.
_QUICK_COMPRESSION = {"APPTAINER_MKSQUASHFS_ARGS": "-comp gzip -Xcompression-level 1"}

# The Singularity Image Format: magic, id, the number and place of the descriptors, the place and size of the data.
_HEADER = struct.Struct("<32x10s6x16s24xqq8xqq")
_DESCRIPTOR = struct.Struct("<4x?12xqq40x128s384x")  # used, place, size, name
_MAGIC = b"SIF_MAGIC\0"
_MOST_DESCRIPTORS = 1024
_MOST_CONFIG_BYTES = 1 << 20


def prepare_sif(target: Target, spec: ImageSpec, matrix: Matrix, progress: BuildProgress) -> Image:
    converter = _Converter(target, spec, matrix, progress)
    try:
        if spec.name is None:
            return converter.from_recipe(make_recipe(target, spec, matrix.root))
        is_file = spec.name.endswith(".sif")
        image = _image(Path(spec.name), "present") if is_file else converter.from_name(spec.name)
    except OSError as error:
        raise InfrastructureError(
            f"cannot keep an image in {sif_store()}: {error.strerror}. Set {STORE_VARIABLE} to a folder with room."
        ) from error
    return replace(image, env=architecture_flags(target, spec.cuda))


def _image(file: Path, origin: Origin) -> Image:
    return Image(str(file), read_sif(file).digest, origin)


class _Converter:
    def __init__(self, target: Target, spec: ImageSpec, matrix: Matrix, progress: BuildProgress) -> None:
        self._target, self._spec, self._matrix, self._progress = target, spec, matrix, progress

    def from_recipe(self, recipe: Recipe) -> Image:
        tag = recipe.tag(platform.machine())
        file = sif_store() / f"{tag}.sif"

        def make(folder: Path) -> Origin:
            try:
                engine = connect()
            except EngineUnavailable as error:
                if self._spec.registry is None:
                    raise InfrastructureError(
                        f"the image cannot be had: {error.reason}, and the matrix has no image.registry.\n"
                        "Set image.registry, and run `gpumatrix build --push` where there is Docker. "
                        f"Or run `gpumatrix build --runtime apptainer` there, and copy {file.name} to {file.parent}. "
                        "`--runtime process` needs no image."
                    ) from error
                fix = "Run `gpumatrix build --push` where there is Docker, or `apptainer registry login` here."
                return self._pull(f"{repository(self._spec.registry)}:{tag}", folder, fix)
            from gpumatrix.images.build_docker import prepare_image

            image = prepare_image(engine, self._target, self._spec, self._matrix, self._progress, push=False)
            return self._export(engine, image.reference, folder)

        refresh = self._spec.refresh
        is_stale = bool(refresh) and file.exists() and refresh_of(read_sif(file).config) != refresh
        image = self._stored(file, make, again=is_stale)
        address = shared_address(recipe.address, self._spec.registry, read_sif(file).config)
        return replace(image, address=address, env=recipe.env)

    def from_name(self, name: str) -> Image:
        """Where an engine has it, the file follows what the name means there."""
        file = sif_store() / f"{content_address([name, platform.machine()], {})}.sif"
        source = file.with_suffix(".source")
        found = _on_engine(name)
        if found is None:
            fix = "Check its name, or run `apptainer registry login`."
            return replace(self._stored(file, lambda folder: self._pull(name, folder, fix)), address=file.stem)
        engine, identity, address = found
        is_stale = not source.exists() or source.read_text() != identity
        image = self._stored(file, lambda folder: self._export(engine, identity, folder), again=is_stale)
        if is_stale:
            source.write_text(identity)
        return replace(image, address=address)

    def _stored(self, file: Path, make: Callable[[Path], Origin], *, again: bool = False) -> Image:
        """`make` leaves image.sif in the folder that it is given. It gets its name only once it is whole."""
        origin: Origin = "present"
        if again or not file.exists():
            with exclusively(file, "converting the same image", self._progress):
                if again or not file.exists():
                    folder = file.with_suffix(f".{platform.node()}.part")
                    shutil.rmtree(folder, ignore_errors=True)
                    folder.mkdir()
                    try:
                        origin = make(folder)
                        (folder / "image.sif").replace(file)
                    finally:
                        shutil.rmtree(folder, ignore_errors=True)
                    ProjectImages(self._matrix).add(file.name)
        return _image(file, origin)

    def _export(self, engine: Engine, reference: str, folder: Path) -> Origin:
        self._progress.say(f"converting {reference} for Apptainer")
        with engine.trying("export the image"), engine.client(TRANSFER_SECONDS) as api:  # noqa: SIM117
            with (folder / "image.tar").open("wb") as archive:
                for block in api.get_image(reference):
                    self._progress.cancellation.check()
                    archive.write(block)
        self._build(["--disable-cache", "image.sif", "docker-archive:image.tar"], "the image did not convert", folder)
        return "built"

    def _pull(self, reference: str, folder: Path, fix: str) -> Origin:
        self._progress.say(f"pulling {reference} for Apptainer")
        try:
            self._build(["image.sif", f"docker://{reference}"], f"{reference} cannot be pulled", folder)
        except InfrastructureError as error:
            self._progress.cancellation.check()
            raise InfrastructureError(f"{str(error).splitlines()[0]}\n{fix}") from error
        return "pulled"

    def _build(self, arguments: list[str], failure: str, folder: Path) -> None:
        self._progress.run(["apptainer", "build", *arguments], failure, folder, {**_QUICK_COMPRESSION, **os.environ})


def _on_engine(name: str) -> tuple[Engine, str, str] | None:
    with suppress(EngineUnavailable):
        engine = connect()
        with suppress(*engine_errors()), engine.client() as api:
            inspected = inspect_image(api, name)
            return engine, inspected["Id"], address_of(inspected)
    return None


@dataclass(frozen=True)
class Sif:
    digest: str  # the id that it got when it was made
    config: Mapping[str, Any]  # that of the Docker image that it was made from

    @property
    def workdir(self) -> str:
        """Apptainer itself ignores it."""
        return self.config.get("WorkingDir") or "/"


def read_sif(path: Path) -> Sif:
    try:
        with path.open("rb") as file:
            magic, identity, count, table, start, size = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
            if magic != _MAGIC or table < 0:
                raise InfrastructureError(f"{path} is not an Apptainer image. Make one with `apptainer build`.")
            if path.stat().st_size < start + size:
                raise InfrastructureError(f"{path} is cut off. Copy it again.")
            config = {}
            file.seek(table)
            with suppress(ValueError, TypeError, struct.error):
                rows = file.read(min(count, _MOST_DESCRIPTORS) * _DESCRIPTOR.size)
                for used, place, length, name in _DESCRIPTOR.iter_unpack(rows):
                    if used and name.rstrip(b"\0") == b"oci-config.json":
                        file.seek(place)
                        config = dict(json.loads(file.read(min(length, _MOST_CONFIG_BYTES))))
    except OSError as error:
        raise InfrastructureError(
            f"cannot read the image {path}: {error.strerror}. Correct its path, or copy it there."
        ) from error
    return Sif(f"sif:{uuid.UUID(bytes=identity)}", config)
