"""Turns an `image` key into Docker builds, as data, each with its content address; and names the files they read."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from gpumatrix.errors import UsageError
from gpumatrix.images import build_secrets
from gpumatrix.images.architectures import architecture_flags, base_image, cuda_version, for_compiler
from gpumatrix.images.dockerfile import context_files, ignore_rules, only_stage, read_needs
from gpumatrix.images.environment import brings_python, environment_files
from gpumatrix.images.image import Files, content_address
from gpumatrix.images.locks import lock_paths
from gpumatrix.images.project import SOURCES, pattern_for, project_files, rebuild_rules
from gpumatrix.images.requirements import RequirementsGatherer
from gpumatrix.matrix.image import ImageSpec
from gpumatrix.matrix.model import Target
from gpumatrix.text import read_text

LOCAL_REPOSITORY = "gpumatrix"

# Triton and torch.compile call a C compiler while the tests run, and nvidia/cuda's runtime images have none.
_COMPILERS = ("g++", "python3-dev")
_INSTALL = f"""\
ARG BASE_IMAGE
FROM ${{{{BASE_IMAGE}}}}
COPY . /usr/local/src/gpumatrix
RUN cd /usr/local/src/gpumatrix/{SOURCES} \\
    && export PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PIP_BREAK_SYSTEM_PACKAGES=1 \\
    && XDG_CACHE_HOME=/usr/local/src/gpumatrix/cache /usr/local/share/gpumatrix/installing \\
        sh -c 'exec "$(command -v python3 || command -v python)" "$@"' python {{arguments}} 2>&1 \\
    && rm -rf /usr/local/src/gpumatrix
"""


@dataclass(frozen=True)
class Recipe:
    dockerfile: str
    files: Files
    args: Mapping[str, str]
    buildkit: bool = False
    parent: Recipe | None = None  # is built first, and becomes BASE_IMAGE
    env: Mapping[str, str] = field(default_factory=dict)  # the architecture flags, where no layer holds them
    unaddressed: Files = field(default_factory=dict)  # sent to the build too, though no change to them rebuilds
    secrets: Mapping[str, str] = field(default_factory=dict)  # the host's variables, by the id that a step mounts
    is_shared: bool = False  # as a parent, it goes to the registry too

    @cached_property
    def address(self) -> str:
        return content_address([self.dockerfile, dict(self.args), self.parent and self.parent.address], self.files)

    def tag(self, machine: str) -> str:
        """One address stands for different images on Arm and on x86."""
        return self.address + {"x86_64": "", "amd64": "", "arm64": "-aarch64"}.get(machine, f"-{machine}")


def make_recipe(target: Target, spec: ImageSpec, root: Path) -> Recipe:
    recipe = _without_project(target, spec, root)
    if spec.install:
        files = project_files(spec, root)
        for layer in filter(None, [files.dependencies, files.project]):
            recipe = replace(recipe, is_shared=layer is files.project)
            dockerfile = _INSTALL.format(arguments=shlex.join(layer.arguments))
            recipe = _with_secrets(
                Recipe(dockerfile, layer.addressed, {}, parent=recipe, unaddressed=layer.others), spec
            )
    return recipe


def _without_project(target: Target, spec: ImageSpec, root: Path) -> Recipe:
    if spec.dockerfile is None:
        return _with_secrets(_shipped_recipe(target, spec, root), spec)
    own = _own_recipe(target, spec, spec.dockerfile, spec.context or root)
    if not (spec.lock or spec.requirements or spec.apt or spec.run or spec.install):
        return own
    ours = _shipped_recipe(target, replace(spec, base=LOCAL_REPOSITORY), root)
    return _with_secrets(replace(ours, parent=own), spec)


def repository(registry: str | None) -> str:
    """A registry given as a bare host gets a repository named after us."""
    if registry is None:
        return LOCAL_REPOSITORY
    registry = registry.rstrip("/")
    return registry if "/" in registry else f"{registry}/{LOCAL_REPOSITORY}"


def shipped_dockerfile() -> str:
    packaged = Path(__file__).with_name("Dockerfile")
    path = packaged if packaged.exists() else Path(__file__).parents[3] / "docker" / "Dockerfile"
    return read_text(path, "gpumatrix's own Dockerfile")


def _shipped_recipe(target: Target, spec: ImageSpec, root: Path) -> Recipe:
    cuda = cuda_version(target, spec)
    may_have_nvcc = spec.base or spec.flavor == "devel"
    for_nvcc = architecture_flags(target, cuda) if may_have_nvcc else {}
    environment = environment_files(spec, root, cuda, for_nvcc, container=True)
    apt = set(spec.apt)
    if spec.base is None and cuda:
        apt.update(_COMPILERS)
    if environment.needs_git:
        apt.add("git")
    ours = {
        "BASE_IMAGE": base_image(target, spec),
        **({"PYTHON_VERSION": spec.python} if spec.python and not brings_python(spec) else {}),
        "APT_PACKAGES": " ".join(sorted(apt)),
        **{f"GPUMATRIX_{name}": value for name, value in architecture_flags(target, cuda).items()},
    }
    # The project may set a flag itself, to add +PTX or an `a` suffix; it still belongs in the late layer.
    flags = {name: value for name, value in spec.args.items() if name in ("TORCH_CUDA_ARCH_LIST", "CUDAARCHS")}
    theirs = {name: value for name, value in spec.args.items() if name not in flags and spec.dockerfile is None}
    for name, key in (("BASE_IMAGE", "base"), ("APT_PACKAGES", "apt")):
        if name in theirs:
            raise UsageError(f"image.args cannot set {name}. Use image.{key}.")
    declared = "".join(f"\nARG {name}" for name in sorted(theirs))
    declared += "" if spec.entrypoint is None else f"\n# entrypoint: {spec.entrypoint}"  # it changes what is built
    script = "".join(f"printf '+ %s\\n' {quoted}\neval {quoted}\n" for quoted in map(shlex.quote, spec.run))
    return Recipe(
        re.sub(r"(?m)^FROM .*", lambda line: line[0] + declared, shipped_dockerfile()),
        {
            **{f"environment/{name}": source for name, source in environment.addressed.items()},
            # One stream, since the engine does not keep two in order.
            "run.sh": f"exec 2>&1\nset -e -o pipefail\n{script}".encode(),
        },
        {**theirs, **ours, **{f"GPUMATRIX_{name}": value for name, value in flags.items()}},
        unaddressed={f"environment/{name}": source for name, source in environment.others.items()},
    )


def _offered_arguments(target: Target, spec: ImageSpec) -> dict[str, str]:
    """What a project's own Dockerfile may ask for with ARG, besides `image.args`."""
    versions = {"CUDA_VERSION": spec.cuda, "PYTHON_VERSION": spec.python}
    return architecture_flags(target, spec.cuda) | {name: value for name, value in versions.items() if value}


def _own_recipe(target: Target, spec: ImageSpec, dockerfile: Path, context: Path) -> Recipe:
    flags = architecture_flags(target, spec.cuda)
    offered = _offered_arguments(target, spec)
    text = _own_text(dockerfile, spec.stage, {**offered, **spec.args})
    bases = set(re.findall(r"(?:nvidia/cuda:|ARG CUDA_VERSION=)(\d+\.\d+)", text))
    cuda = spec.cuda or spec.args.get("CUDA_VERSION") or (bases.pop() if len(bases) == 1 else None)
    offered = for_compiler(offered, cuda)
    needs = read_needs(text, {**offered, **spec.args})
    if spec.python and "PYTHON_VERSION" not in needs.arguments:
        raise UsageError(f"image.python would change nothing. Have {dockerfile.name} use `ARG PYTHON_VERSION`.")
    try:
        files = context_files(context, dockerfile, needs.sources)
    except OSError as error:
        raise UsageError(
            f"cannot read {error.filename}, which {dockerfile.name} copies: {error.strerror}. Add it to .dockerignore."
        ) from error
    # Only what it declares, so that targets share a Dockerfile that does not care which GPU it is for.
    args = {**{name: value for name, value in offered.items() if name in needs.arguments}, **spec.args}
    env = {name: value for name, value in flags.items() if name not in spec.args}
    secrets = build_secrets.variables_by_id(needs.secrets, spec.secrets) if needs.secrets else {}
    return Recipe(text, files, args, needs.buildkit, env=env, secrets=secrets)


def _own_text(dockerfile: Path, stage: str | None, given: Mapping[str, str]) -> str:
    text = read_text(dockerfile, "image.dockerfile")
    return only_stage(text, stage, given, dockerfile.name) if stage else text


def _with_secrets(recipe: Recipe, spec: ImageSpec) -> Recipe:
    """For gpumatrix's own steps."""
    if not spec.secrets:
        return recipe
    return replace(
        recipe,
        dockerfile=build_secrets.with_variables(recipe.dockerfile, spec.secrets),
        files={**recipe.files, build_secrets.SCRIPT_NAME: build_secrets.SCRIPT},
        buildkit=True,
        secrets={name: name for name in spec.secrets},
    )


def input_rules(target: Target, spec: ImageSpec, root: Path) -> Iterator[tuple[str, ...]]:
    """Lists of gitignore patterns from `root`, so that a deleted file counts too. Any one list makes an input."""
    gatherer = RequirementsGatherer(root.resolve())
    for path in spec.requirements:
        gatherer.include(path, "image.requirements", ())
    named = [*spec.requirements, *gatherer.names]
    if spec.name and spec.name.endswith(".sif"):
        named.append(Path(spec.name))
    if spec.lock:
        named += lock_paths(spec, spec.lock, root)
    if spec.install:
        yield tuple(rebuild_rules(spec.install, root))
    if spec.dockerfile:
        context = spec.context or root
        named += [spec.dockerfile, Path(f"{spec.dockerfile}.dockerignore"), context / ".dockerignore"]
        yield _copied(target, spec, spec.dockerfile, context, root)
    yield tuple(pattern_for(path, root) or "/**" for path in named)


def _copied(target: Target, spec: ImageSpec, dockerfile: Path, context: Path, root: Path) -> tuple[str, ...]:
    given = {**_offered_arguments(target, spec), **spec.args}
    sources = read_needs(_own_text(dockerfile, spec.stage, given), given).sources
    start = pattern_for(context, root)
    rules = [f"{start}/{'**' if source == '.' else source}" for source in sources]
    for rule in ignore_rules(context, dockerfile) if rules else ():
        pattern = os.path.normpath(rule.removeprefix("!").strip()).lstrip("/")
        rules.append(f"{'' if rule.startswith('!') else '!'}{start}/{pattern}")
    return tuple(rules)
