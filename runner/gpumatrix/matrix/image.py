"""The `image` key: its own keys, the lists that make several targets of one, and how one image overrides another."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar, cast

from gpumatrix.matrix import kinds
from gpumatrix.matrix.gpu_spec import GpuSpec
from gpumatrix.matrix.keys import TEXT, Key, Kind, key, kind, read_keys
from gpumatrix.matrix.nvidia import CUDA_TAGS, dotted, first_cuda
from gpumatrix.matrix.values import YamlMapping, YamlValue

T = TypeVar("T")

_REFERENCE = r"\w[\w./:@-]*"
_APT_PACKAGE = r"[a-z0-9][\w.+:=~*/-]*"
_INSTALLING_KEYS = ("python", "lock", "requirements", "install", "apt", "run")
# For each source of an image: the keys that mean nothing beside it, and why.
EXCLUDES = {
    "name": ["dockerfile", "base", "flavor", *_INSTALLING_KEYS, "context", "stage", "args", "secrets", "registry"],
    "dockerfile": ["name", "base", "flavor", "apt", "run"],
    "base": ["name", "dockerfile", "context", "stage", "flavor"],
}
_WHY_EXCLUDED = {
    "name": 'a prebuilt image is used as it is; to build on top of one, give it as "base"',
    "dockerfile": "that file decides what is in the image",
    "base": "that image replaces the nvidia/cuda one",
}


@dataclass(frozen=True)
class Variant:
    """One value in a list that makes a target of each."""

    key: str
    argument: str | None  # for the key `args`
    value: str
    label: str  # its part of the target's name

    def holds_in(self, image: ImageSpec) -> bool:
        if self.argument:
            return image.args.get(self.argument) == self.value
        # What is installed over a prebuilt image makes that the base.
        return self.value in (getattr(image, self.key), image.base if self.key == "name" else None)


def _variant(full_key: str, written: str, meant: str) -> Variant:
    *_, parent, name = full_key.split(".")
    if parent == "args":
        label = re.sub("_version$", "", name.lower()) + written
    else:  # of an image, only the tag
        label = {"cuda": "cuda", "python": "py"}.get(name, "") + re.split("[:/]", written.removesuffix(".sif"))[-1]
    label = re.sub(r"[^A-Za-z0-9.]+", "_", label).strip("_.")
    return Variant("args", name, meant, label) if parent == "args" else Variant(name, None, meant, label)


def _varying(inner: Kind[str]) -> Kind[Any]:
    """One value, or a list of Variants, of which targets.py picks one for each target."""

    def parse(value: YamlValue, form: str) -> str | list[Variant]:
        if not value.is_list or value.key.startswith(("groups.", "defaults.")):  # only targets vary
            return inner(value)
        items = value.items()
        if not items:
            raise ValueError("expected at least one value")
        if len(items) == 1:
            return inner(items[0])
        variants: dict[str, Variant] = {}
        for item in items:
            if (meant := item.read(inner)) is not None:
                variants.setdefault(meant, _variant(value.key, item.node.value, meant))
        return list(variants.values())

    return Kind(f"{inner.form}, or a list of them", parse, kinds.one_or_more(inner.schema))


@kind('a CUDA version such as "13.0.3"', kinds.such_as(*CUDA_TAGS.values()))
def _cuda(value: YamlValue, form: str) -> str:
    version = kinds.matching(r"[1-9][0-9]?\.[0-9]{1,2}(\.[0-9]{1,2})?", form)(value)
    if version.count(".") == 2:
        return version
    if version not in CUDA_TAGS:
        raise ValueError(
            f'no nvidia/cuda tag is known for CUDA {version}; give all three parts, as in "{version}.0", '
            f"or one of {', '.join(CUDA_TAGS)}"
        )
    return CUDA_TAGS[version]


@kind("Debian packages such as git or libaio-dev", kinds.one_or_more(TEXT))
def _packages(value: YamlValue, form: str) -> tuple[str, ...]:
    lines = kinds.list_of(kinds.matching(rf"{_APT_PACKAGE}(\s+{_APT_PACKAGE})*", form))(value)
    return tuple(dict.fromkeys(name for line in lines for name in line.split()))


@kind("an image such as ghcr.io/team/ci:1.2, or the path of a .sif file")
def _prebuilt(value: YamlValue, form: str) -> str:
    if value.text(form).endswith(".sif"):
        # It need not exist here: a cluster's files are seldom on the machine that plans or merges.
        return str(value.file.host_path(kinds.one_line(form)(value)))
    return kinds.matching(_REFERENCE, form)(value)


LockTool = Literal["uv", "poetry", "pixi", "pylock", "conda"]
_LOCK_NAMES: dict[LockTool, str] = {
    "uv": r"uv\.lock",
    "poetry": r"poetry\.lock",
    "pixi": r"pixi\.lock",
    "pylock": r"pylock(\.[^.]+)?\.toml",
    "conda": r".+\.ya?ml",
}
_LOCK_CHOICES: dict[LockTool, tuple[str, ...]] = {"pixi": ("environment",), "conda": ()}


def lock_tool(file: Path) -> LockTool | None:
    """What kind of lock a file is, by its name."""
    return next((tool for tool, pattern in _LOCK_NAMES.items() if re.fullmatch(pattern, file.name)), None)


@dataclass(frozen=True)
class Lock:
    """A lock file, and the part of it to install."""

    tool: LockTool
    file: Path = key(kinds.existing("file"))
    """A `uv.lock`, `poetry.lock`, `pixi.lock` or `pylock.toml`, or a conda environment file."""
    groups: tuple[str, ...] = key(kinds.set_of(kinds.matching(kinds.NAME, "the name of a dependency group")), ())
    """The dependency groups to install, besides those that the tool installs by default."""
    extras: tuple[str, ...] = key(kinds.set_of(kinds.matching(kinds.NAME, "the name of an extra")), ())
    """The project's extras whose dependencies to install."""
    environment: str | None = key(kinds.matching(kinds.NAME, "the name of an environment"), None)
    """The pixi environment to install, in place of `default`."""


@kind(
    "the path of a lock file, or a mapping of file, groups, extras and environment", kinds.either(TEXT, {"$ref": Lock})
)
def _lock(value: YamlValue, form: str) -> Lock | None:
    if value.is_list:
        raise value.expected(form)
    keys = read_keys(value, Lock).values if value.is_mapping else {"file": kinds.existing("file")(value)}
    if "file" not in keys:  # that mistake is recorded
        return None
    name, tool = keys["file"].name, lock_tool(keys["file"])
    if tool is None:
        raise ValueError(
            f"expected uv.lock, poetry.lock, pixi.lock, pylock.toml or a conda environment's .yml file, not {name}. "
            'A file that pip reads goes in "requirements"'
        )
    choices = _LOCK_CHOICES.get(tool, ("groups", "extras"))
    if wrong := sorted(keys.keys() - {"file", *choices}):
        fix = f"choose with {' and '.join(choices)}" if choices else "remove it"
        raise ValueError(f'"{wrong[0]}" means nothing for {name}; {fix}')
    return Lock(tool, **keys)


@kind("the path of a file")
def _requirements_file(value: YamlValue, form: str) -> Path:
    path = kinds.existing("file")(value)
    if lock_tool(path):
        raise ValueError(f'{path.name} is no requirements file for pip; write "lock: {value.text(form)}"')
    return path


@dataclass(frozen=True)
class Install:
    """A package of the project under test, as pip is to install it."""

    folder: Path
    path: ClassVar[Key] = Key(kinds.one_line("a folder"))
    """The project's folder, which must hold a `pyproject.toml` or a `setup.py`. By default it is the matrix's."""
    extras: tuple[str, ...] = key(kinds.set_of(kinds.matching(kinds.NAME, "the name of an extra")), ())
    """The project's extras to install with it."""
    options: tuple[str, ...] = key(kinds.arguments, ())
    """Further options for `pip install`, such as `--no-build-isolation`."""
    inputs: tuple[str, ...] = key(kinds.set_of(kinds.one_line("a glob")), ())
    """More files whose change makes gpumatrix install the project again, relative to the project's folder. A glob
    that starts with `!` names files whose change does not."""


@kind(
    'true, false, the project\'s folder as pip takes it (".[test]"), or a mapping of path, extras, options and inputs',
    kinds.either(TEXT, {"$ref": Install}),
)
def _install(value: YamlValue, form: str) -> Install | None:
    keys: dict[str, Any] = read_keys(value, Install).values if value.is_mapping else {"path": value.text(form)}
    path = keys.pop("path", ".")
    if not value.is_mapping and path.lower() in kinds.BOOLEANS:
        if not kinds.boolean(value):
            return None
        path = "."
    if with_extras := re.fullmatch(r"(.*)\[([\w\s.,-]*)\]", path):
        path, keys["extras"] = with_extras[1], (*with_extras[2].replace(",", " ").split(), *keys.get("extras", ()))
    folder = value.file.host_path(path.strip())
    if not any(os.path.isfile(folder / name) for name in ("pyproject.toml", "setup.py")):
        raise ValueError(f"expected the project's folder, but {folder} has no pyproject.toml or setup.py")
    return Install(folder, **keys)


@kind(f"{_install.form}, or a list of them", kinds.one_or_more(_install.schema))
def _installs(value: YamlValue, form: str) -> Any:
    return kinds.set_of(_install)(value) or None  # `false` drops the inherited value


def _image_key(inner: Kind[T], default: T | None = None) -> T:
    """A key of an image also takes null, which drops the inherited value."""

    def parse(value: YamlValue, form: str) -> T | None:
        return None if value.is_null else inner(value)

    return cast(T, key(Kind(inner.form, parse, kinds.nullable(inner.schema)), default))


_python = kinds.matching(r"3\.(9|[1-9][0-9])", 'a Python version from 3.9 on, such as "3.12"', ["3.12"])
_network = kinds.matching(r"\w[\w.:-]*", "a network such as host or none", ["host", "none"])
_registry = kinds.matching(r"\w[\w.-]*(:[0-9]+)?(/[a-z0-9._-]+)*/?", "a repository such as ghcr.io/team/ci")


_base = kinds.matching(_REFERENCE, "an image such as ubuntu:24.04")


@dataclass(frozen=True)
class Exclusion:
    """An item of `exclude`: a combination matches if it has one of the values of each key."""

    written: YamlValue
    variants: tuple[tuple[Variant, ...], ...]

    cuda: ClassVar[Key] = Key(kinds.set_of(_cuda, at_least_one="version"))
    """The CUDA versions to leave out."""
    python: ClassVar[Key] = Key(kinds.set_of(_python, at_least_one="version"))
    """The Python versions to leave out."""
    base: ClassVar[Key] = Key(kinds.set_of(_base, at_least_one="image"))
    """The base images to leave out."""
    name: ClassVar[Key] = Key(kinds.set_of(_prebuilt, at_least_one="image"))
    """The prebuilt images to leave out."""
    args: ClassVar[Key] = Key(kinds.variables_of(kinds.set_of(kinds.verbatim, at_least_one="value")))
    """The values of build arguments to leave out."""

    def matches(self, image: ImageSpec) -> bool:
        return all(any(variant.holds_in(image) for variant in either) for either in self.variants)


@kind('a mapping such as {cuda: "12.8", python: "3.13"}', {"$ref": Exclusion})
def _exclusion(value: YamlValue, form: str) -> Exclusion | None:
    if value.key.startswith(("groups.", "defaults.")):
        raise ValueError('only targets vary; choose those of a group with its "targets"')
    if not value.is_mapping:
        raise value.expected(form)
    mistakes = len(value.file.mistakes)
    keys = read_keys(value, Exclusion).values
    named = [("args", *each) for each in keys.pop("args", {}).items()] + [(k, None, v) for k, v in keys.items()]
    if len(value.file.mistakes) > mistakes:
        return None
    if not named:
        raise ValueError(f"expected {form}, not an empty one")
    return Exclusion(value, tuple(tuple(Variant(k, argument, v, "") for v in values) for k, argument, values in named))


@dataclass(frozen=True)
class ImageSpec:
    """How to get an image. Paths are absolute, and `cuda` has three parts."""

    cuda: str | None = _image_key(_varying(_cuda))
    """The CUDA version, which picks the `nvidia/cuda` image to build on. Beside `name`, `base` or `dockerfile`, it
    states which version that image has."""
    python: str | None = _image_key(_varying(_python))
    """The Python version to use in place of the base image's own."""
    flavor: Literal["runtime", "devel"] = _image_key(kinds.choice(("runtime", "devel")), "runtime")
    """Which `nvidia/cuda` image to build on. Choose `devel` if you need the `nvcc` compiler."""
    lock: Lock | None = _image_key(_lock)
    """The project's lock file or conda environment file. Its own tool installs the dependencies in it, in every
    runtime. The project itself is left to `install`."""
    requirements: tuple[Path, ...] = _image_key(kinds.set_of(_requirements_file), ())
    """The pip requirements files to install, which must exist. The process runtime installs them too."""
    install: tuple[Install, ...] = _image_key(_installs, ())
    """Installs the project under test with pip. `true` installs the folder that holds the matrix, and a list
    installs several packages."""
    apt: tuple[str, ...] = _image_key(_packages, ())
    """The system packages to install."""
    run: tuple[str, ...] = _image_key(kinds.commands, ())
    """Shell commands to run while the image is built."""
    base: str | None = _image_key(_varying(_base))
    """An image to build on, in place of `nvidia/cuda`."""
    dockerfile: Path | None = _image_key(kinds.existing("file"))
    """A Dockerfile of your own to build the image from. It must exist."""
    context: Path | None = _image_key(kinds.existing("folder"))
    """The build folder of your `dockerfile`. It must exist."""
    stage: str | None = _image_key(kinds.matching(r"[A-Za-z][\w.-]*", "the name of a stage, as it follows AS"))
    """The stage of your `dockerfile` to build, as with `docker build --target`. By default it is the last."""
    secrets: tuple[str, ...] = _image_key(kinds.set_of(kinds.secret_name), ())
    """Variables of the host that the build may read. They reach no layer, no log and no test."""
    args: Mapping[str, str] = _image_key(kinds.variables_of(_varying(Kind("one value", YamlValue.verbatim))), {})
    """The build arguments. A list as an argument's value makes a target of each item."""
    entrypoint: bool | None = _image_key(kinds.boolean)
    """Whether the image's `ENTRYPOINT` sets up the environment for builds and tests. By default it does if it is a
    script that ends by running its arguments, or a command such as `conda run`."""
    network: str | None = _image_key(_network)
    """The network that the build and the containers use."""
    registry: str | None = _image_key(_registry)
    """A repository to pull the image from before building it. `--push` pushes there."""
    name: str | None = _image_key(_varying(_prebuilt))
    """A prebuilt image to use as it is, so that nothing is built."""
    exclude: ClassVar[Key] = Key(kinds.list_of(_exclusion))
    """The combinations of the lists' values that get no target."""
    # No keys: a command sets these.
    refresh: str | None = None  # names a refresh; an image that another one made, or none, is made again
    follows_registry: bool = False  # the registry's image replaces a different one on this machine

    @property
    def is_pushed(self) -> bool:
        return self.registry is not None and self.name is None


@kind('a mapping such as {cuda: "13.0.3"}, or {name: IMAGE} for a prebuilt image', {"$ref": ImageSpec})
def image_layer(value: YamlValue, form: str) -> Any:
    """One `image` mapping, as a YamlMapping. `resolve_image` makes an ImageSpec of several."""
    if not value.is_mapping and not value.is_null:
        raise value.expected(form)
    layer = read_keys(value, ImageSpec)
    for source, excluded in EXCLUDES.items():
        for name in excluded:
            if layer.values.get(source) is not None and layer.values.get(name) is not None:
                layer.written[name].reject(f'this key cannot go with "{source}": {_WHY_EXCLUDED[source]}')
                del layer.values[name]
    return layer


def resolve_image(layers: Iterable[YamlMapping], target: str, gpu: GpuSpec | None) -> ImageSpec:
    """Applies `image` mappings, the most general first, and checks that the result suits the target."""
    keys: dict[str, Any] = {}
    written: dict[str, YamlValue] = {}
    for layer in layers:
        _override(keys, layer)
        written.update(layer.written)
    for name in ("context", "stage"):
        if name in keys and "dockerfile" not in written:
            written[name].reject(f'a {name} is for a Dockerfile of your own; add "dockerfile", or remove this key')
    for name in sorted(keys.get("args", {}).keys() & keys.get("secrets", ())):
        written["secrets"].reject(f'{name} is set in "args" too, which the image would show; remove it from "args"')
    keys.pop("exclude", None)
    image = ImageSpec(**keys)
    if gpu is not None and image.cuda is not None and image.name is None:
        _check_cuda(written["cuda"], image.cuda, target, gpu)
    return image


def _override(keys: dict[str, Any], layer: YamlMapping) -> None:
    given = {name: value for name, value in layer.values.items() if value is not None}
    # Keys that are cleared, and keys with a mistake, whose inherited value would only cause further mistakes.
    for name in layer.written.keys() - given.keys():
        keys.pop(name, None)
        if name == "dockerfile":
            keys.pop("context", None)
            keys.pop("stage", None)
    if source := next((source for source in EXCLUDES if source in given), None):
        _drop_for(source, keys)
    elif "name" in keys and given.keys() & {"cuda", "flavor"}:
        del keys["name"]
    elif "name" in keys and given.keys() & _INSTALLING_KEYS:
        keys["base"] = keys.pop("name")
        if keys["base"].endswith(".sif"):
            layer.written[min(given.keys() & _INSTALLING_KEYS)].reject(
                'nothing can be built on the inherited .sif file. To drop that, add "name: null"'
            )
    for source, why in _WHY_EXCLUDED.items():
        for name in given.keys() & EXCLUDES[source] if source in keys else ():
            layer.written[name].reject(
                f'this key cannot go with the inherited "{source}": {why}. To drop that, add "{source}: null"'
            )
    keys.update(given)


def _drop_for(source: str, keys: dict[str, Any]) -> None:
    """Forgets what was inherited for another source."""
    # These stay, since the process runtime needs them whatever the image.
    stale = set(EXCLUDES[source]) - {"python", "lock", "requirements", "install", "secrets"}
    if source != "dockerfile":
        stale.add("cuda")  # it was the version of another image
    for name in stale:
        keys.pop(name, None)


def _check_cuda(value: YamlValue, cuda: str, target: str, gpu: GpuSpec) -> None:
    wanted = gpu.architectures(None)
    if not wanted or gpu.architectures(cuda):
        return
    first = min(map(first_cuda, wanted))
    too_old = tuple(map(int, cuda.split("."))) < first
    fix = f"CUDA {dotted(first)} or later" if too_old else "a CUDA version before 13"
    value.reject(f'CUDA {cuda} cannot build for target "{target}", which needs {gpu.describe()}; use {fix}')
