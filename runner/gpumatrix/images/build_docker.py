"""Builds for Docker: finds, pulls, builds and pushes images on an engine."""

from __future__ import annotations

import io
import json
import os
import re
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import IO, Any

from docker import APIClient
from docker.errors import APIError, NotFound
from docker.types.daemon import CancellableStream
from docker.utils import parse_repository_tag

from gpumatrix.errors import InfrastructureError, UsageError
from gpumatrix.images.architectures import architecture_flags, for_compiler
from gpumatrix.images.dockerfile import base_images
from gpumatrix.images.engine import (
    IMAGE_LABEL,
    TRANSFER_SECONDS,
    Engine,
    explain,
    hang_up,
    inspect_image,
    is_podman,
    read_in_image,
)
from gpumatrix.images.entrypoint import USER_LABEL, Activation, find_activation
from gpumatrix.images.image import REFRESH_LABEL, Files, Image, Origin, address_of, refresh_of, shared_address
from gpumatrix.images.progress import BuildProgress
from gpumatrix.images.recipe import LOCAL_REPOSITORY, Recipe, make_recipe, repository
from gpumatrix.images.store import ProjectImages
from gpumatrix.matrix.image import ImageSpec
from gpumatrix.matrix.model import Matrix, Target

_DOCKERFILE = ".gpumatrix.Dockerfile"
_REFRESH_ARGUMENT = "GPUMATRIX_REFRESH"


def prepare_image(
    engine: Engine, target: Target, spec: ImageSpec, matrix: Matrix, progress: BuildProgress, push: bool
) -> Image:
    if push and not spec.name and not spec.registry:
        raise UsageError(
            f'the image of target "{target.name}" has nowhere to be pushed. Set image.registry, as in ghcr.io/team/ci.'
        )
    if spec.name and spec.name.endswith(".sif"):
        raise UsageError(f"Docker cannot run {spec.name}, which is an Apptainer image. Use `--runtime apptainer`.")
    progress.cancellation.check()
    with engine.trying("prepare the image"), engine.client(TRANSFER_SECONDS) as api:
        builder = _Builder(engine, api, progress, _network(api, spec.network, progress), ProjectImages(matrix), spec)
        if spec.name is None:
            return builder.from_recipe(make_recipe(target, spec, matrix.root), spec.registry, push)
        if push:
            progress.notice(f"{spec.name} is prebuilt, so there is nothing to push")
        return replace(builder.prebuilt(spec.name), env=architecture_flags(target, spec.cuda))


def _network(api: APIClient, wanted: str | None, progress: BuildProgress) -> str | None:
    if wanted in ("host", "none") or (wanted or "").startswith("container:"):
        return wanted
    names = sorted(network["Name"] for network in api.networks())
    if wanted in (None, "default"):
        if "bridge" in names:
            return None
        progress.notice("this engine has no bridge, so the host's network is used; image.network chooses another")
        return "host"
    if wanted not in names:
        raise InfrastructureError(f'the engine has no network "{wanted}". Set image.network to {" or ".join(names)}.')
    return wanted


class _Builder:
    def __init__(
        self,
        engine: Engine,
        api: APIClient,
        progress: BuildProgress,
        network: str | None,
        made: ProjectImages,
        spec: ImageSpec,
    ) -> None:
        self._engine = engine
        self._api = api
        self._progress = progress
        self._network = network
        self._made = made
        self._spec = spec

    def prebuilt(self, name: str) -> Image:
        if self._find(name):
            return self._image(name, "present")
        if problem := self._pull(name):
            raise InfrastructureError(
                f"the image {name} is not on this engine and cannot be pulled: {problem}\n"
                "Check its name, or run `docker login`."
            )
        return self._image(name, "pulled")

    def from_recipe(self, recipe: Recipe, registry: str | None, push: bool = False) -> Image:
        tag = self._tag(recipe)
        reference = f"{repository(registry)}:{tag}"
        # Not pushed again, since the copy here may be older than a refresh that is there.
        if push and not self._spec.refresh and (digest := self._in_registry(reference)):
            self._progress.notice(f"the registry has {reference} already")
            return Image(reference, digest, "present", recipe.address)
        origin = self._obtain(recipe, registry, pulls=not push)
        if push:
            self._push(tag, registry)
            # So that another machine installs an edited project without downloading its dependencies.
            if recipe.parent and recipe.parent.is_shared and origin == "built":
                self._push(self._tag(recipe.parent), registry)
        address = shared_address(recipe.address, registry, inspect_image(self._api, reference).get("Config"))
        return replace(self._image(reference, origin), address=address, env=recipe.env)

    def _tag(self, recipe: Recipe) -> str:
        return recipe.tag(self._engine.info.get("Architecture", "x86_64"))

    def _obtain(self, recipe: Recipe, registry: str | None, *, pulls: bool) -> Origin:
        """Afterwards it has our local name, and the registry's."""
        tag, refresh = self._tag(recipe), self._spec.refresh
        local, reference = f"{LOCAL_REPOSITORY}:{tag}", f"{repository(registry)}:{tag}"
        found = self._find(local) or self._find(reference)
        origin: Origin = "present"
        if not (found and self._is_current(found, reference if registry else None)):
            if found:
                # Those that the refresh before replaced. A run may still be using the one that this replaces.
                with suppress(APIError):
                    self._api.prune_images({"dangling": True, "label": f"{IMAGE_LABEL}={recipe.address}"})  # type: ignore[no-untyped-call]
            pulled = None
            # Only in a pipeline can another job have made this refresh.
            if registry and (not refresh or (pulls and self._spec.follows_registry)):
                if problem := self._pull(reference):
                    say = self._progress.say if recipe.is_shared else self._progress.notice
                    say(f"the image cannot be pulled, so it is built: {problem}")
                else:
                    pulled = self._find(reference)
            if pulled and self._is_current(pulled, None):
                found, origin = pulled, "pulled"
            else:
                self._build(recipe, local, pulls=pulls)
                found, origin = local, "built"
            self._made.add(tag)
        for name in {LOCAL_REPOSITORY, repository(registry)} if registry else ():
            self._api.tag(found, name, tag)
        return origin

    def _is_current(self, image: str, in_registry: str | None) -> bool:
        inspected = inspect_image(self._api, image)
        if self._spec.refresh:
            return refresh_of(inspected.get("Config")) == self._spec.refresh
        digest = in_registry and self._spec.follows_registry and self._in_registry(in_registry)
        return not digest or any(known.endswith(digest) for known in inspected.get("RepoDigests") or ())

    def _push(self, tag: str, registry: str | None) -> None:
        reference = f"{repository(registry)}:{tag}"
        self._progress.say(f"pushing {reference}")
        if problem := self._follow(lambda: self._api.push(repository(registry), tag, stream=True, decode=True)):
            raise InfrastructureError(
                f"cannot push {reference}: {problem}\nCheck image.registry, or run `docker login`."
            )

    def _image(self, reference: str, origin: Origin) -> Image:
        inspected = inspect_image(self._api, reference)
        activation = self._activation(inspected)
        return Image(reference, inspected["Id"], origin, address_of(inspected), self._network, activation=activation)

    def _activation(self, inspected: Mapping[str, Any]) -> Activation:
        read = partial(read_in_image, self._api, inspected["Id"])
        return find_activation(inspected.get("Config") or {}, read, self._spec.entrypoint)

    def _fitted_to_base(self, dockerfile: str, args: dict[str, str]) -> tuple[str, dict[str, str]]:
        """Our own Dockerfile, with its steps in the base's environment, and its flags for the base's nvcc."""
        base = args["BASE_IMAGE"]
        if not self._find(base) and self._pull(base):
            return dockerfile, args  # the build says why
        inspected = inspect_image(self._api, base)
        if (activation := self._activation(inspected)).words:
            shell = json.dumps(activation.around(["/bin/sh", "-c"]))
            lines = f"\nSHELL {shell}\nLABEL {USER_LABEL}={json.dumps(activation.user)}"
            dockerfile = re.sub(r"(?m)^FROM \$\{BASE_IMAGE\}.*", lambda line: line[0] + lines, dockerfile)
        env = dict(line.partition("=")[::2] for line in (inspected.get("Config") or {}).get("Env") or ())
        return dockerfile, for_compiler(args, self._spec.cuda or env.get("CUDA_VERSION"))

    def _find(self, reference: str) -> str | None:
        try:
            return str(inspect_image(self._api, reference)["Id"])
        except NotFound:
            return None

    def _in_registry(self, reference: str) -> str | None:
        with suppress(APIError, KeyError):
            return str(self._api.inspect_distribution(reference)["Descriptor"]["digest"])  # type: ignore[no-untyped-call]
        return None

    def _pull(self, reference: str) -> str | None:
        self._progress.say(f"pulling {reference}")
        name, tag = parse_repository_tag(reference)
        return self._follow(lambda: self._api.pull(name, tag or "latest", stream=True, decode=True))

    def _pull_again(self, bases: Iterable[str]) -> None:
        """Those that came from a registry, where the tag may have moved. The build itself pulls what is absent."""
        for base in sorted(filter(self._find, bases)):
            digests = inspect_image(self._api, base).get("RepoDigests") or ()
            # Podman files what it has built under localhost/.
            if any(not digest.startswith("localhost/") for digest in digests) and (problem := self._pull(base)):
                self._progress.notice(f"{base} is not refreshed, since it cannot be pulled: {problem}")

    def _build(self, recipe: Recipe, tag: str, *, pulls: bool) -> None:
        args = dict(recipe.args)
        secrets = {mounted: name for mounted, name in recipe.secrets.items() if os.environ.get(name)}
        if secrets and is_podman(self._engine.info):
            raise InfrastructureError(
                "Podman's service takes secrets only within the build's context, from which some releases copy them "
                "into the image.\nBuild it with Docker and pull it from image.registry, or use `--runtime process`."
            )
        if recipe.parent:
            self._obtain(recipe.parent, self._spec.registry if recipe.parent.is_shared else None, pulls=pulls)
            args["BASE_IMAGE"] = f"{LOCAL_REPOSITORY}:{self._tag(recipe.parent)}"
        dockerfile, refresh = recipe.dockerfile, self._spec.refresh or ""
        if refresh and not recipe.parent:
            self._pull_again(base_images(dockerfile, args))
        if recipe.parent or self._spec.dockerfile is None:
            dockerfile, args = self._fitted_to_base(dockerfile, args)
        # With the argument, the targets still share the layers of one refresh.
        if refresh and f"ARG {_REFRESH_ARGUMENT}" in dockerfile:
            args[_REFRESH_ARGUMENT] = refresh
        nocache = bool(refresh) and _REFRESH_ARGUMENT not in args
        labels = {IMAGE_LABEL: recipe.address, REFRESH_LABEL: refresh}
        self._progress.say(f"building {tag}")
        with tempfile.TemporaryFile() as context:
            _pack(dockerfile, {**recipe.unaddressed, **recipe.files}, context)
            if replace(recipe).address != recipe.address:  # worked out anew
                raise InfrastructureError("the image's files changed while it was being built. Run this again.")
            context.seek(0)
            if recipe.buildkit and not is_podman(self._engine.info):  # whose own builder knows those features
                flags = [*(f"--label={name}={value}" for name, value in labels.items()), *["--no-cache"] * nocache]
                self._build_with_cli(context, args, secrets, [f"--tag={tag}", *flags])
            elif problem := self._follow(
                lambda: self._api.build(
                    fileobj=context,
                    custom_context=True,
                    dockerfile=_DOCKERFILE,
                    tag=tag,
                    buildargs=args,
                    labels=labels,
                    nocache=nocache,
                    network_mode=self._network,
                    rm=True,
                    forcerm=True,
                    decode=True,
                )
            ):
                # The engine's message quotes a whole RUN instruction, and the output says more.
                if code := re.search(r"(?:returned a non-zero code:|: exit status) (\d+)", problem):
                    raise self._progress.failure("the image did not build", f"a step ended with exit code {code[1]}")
                self._progress.feed(f"error: {problem}\n")
                raise self._progress.failure("the image did not build", problem)

    def _build_with_cli(
        self, context: IO[bytes], args: Mapping[str, str], secrets: Mapping[str, str], flags: list[str]
    ) -> None:
        purpose = "a build with image.secrets" if secrets else "a Dockerfile that uses BuildKit"
        command = [*self._engine.command_line(purpose), "build", "--progress=plain"]
        command += [f"--secret=id={mounted},env={name}" for mounted, name in secrets.items()]
        command += [f"--file={_DOCKERFILE}", *flags]
        command += [f"--build-arg={name}={value}" for name, value in args.items()]
        command += [f"--network={self._network}"] if self._network else []
        env = {**os.environ, "DOCKER_BUILDKIT": "1"}
        self._progress.run([*command, "-"], "the image did not build with BuildKit", env=env, stdin=context)

    def _follow(self, call: Callable[[], Iterable[Any]]) -> str | None:
        """Pass on a streamed answer, and return what went wrong, if anything did."""
        self._progress.cancellation.check()
        with ExitStack() as stack:

            def allow_hanging_up(response: Any, **_: object) -> None:
                stack.callback(response.close)
                # The engine drops the work of a client that has left.
                stream = CancellableStream(iter(()), response)
                stack.enter_context(self._progress.cancellation.on_cancel(lambda: hang_up(stream)))

            self._api.hooks["response"].append(allow_hanging_up)
            stack.callback(self._api.hooks["response"].clear)
            try:
                for item in call():
                    if problem := item.get("error") or item.get("errorDetail", {}).get("message"):
                        return " ".join(problem.split())
                    if "stream" in item:
                        self._progress.feed(item["stream"])
                    elif "status" in item and not item.get("progressDetail"):
                        self._progress.say(" ".join(filter(None, [item.get("id"), item["status"]])))
            except APIError as error:
                return explain(error)
        self._progress.flush()
        return None


def _pack(dockerfile: str, files: Files, stream: IO[bytes]) -> None:
    """The build's context: exactly these files, so that nothing else can shape the image."""
    # The project's ignore rules are applied already; these only keep COPY from taking the two files themselves.
    ignore = f"{_DOCKERFILE}\n.dockerignore\n".encode()
    files = {**files, _DOCKERFILE: dockerfile.encode(), ".dockerignore": ignore}
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, source in sorted(files.items()):
            if isinstance(source, bytes):
                entry = tarfile.TarInfo(name)
                entry.size = len(source)
                archive.addfile(entry, io.BytesIO(source))
            else:
                archive.add(source, name, recursive=False, filter=_anonymous)


def _anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = ""
    entry.mode = 0o755 if entry.isdir() or entry.mode & 0o100 else 0o644
    return entry
