"""Decides what a first matrix says, and writes it out with its reasons."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpumatrix.adopt import dependencies
from gpumatrix.adopt.dependencies import without_the_project
from gpumatrix.adopt.matrix_text import comment, setting, without_blanks
from gpumatrix.adopt.suites import Groups, is_auxiliary
from gpumatrix.hardware.gpus import Inventory
from gpumatrix.images.architectures import DEFAULT_CUDA
from gpumatrix.matrix.nvidia import FAMILIES, Capability, can_build, cuda_release, dotted, newest_cuda
from gpumatrix.text import read_text

EXTRA_REQUIREMENTS = "requirements-gpumatrix.txt"

_USUAL_FAMILIES = ("ada", "hopper", "blackwell")


@dataclass
class Draft:
    image: list[str] = field(default_factory=list)  # lines
    defaults: list[str] = field(default_factory=list)
    packages: list[str] = field(default_factory=list)  # needed, and in none of the project's own files
    installs: bool = False
    unread: list[str] = field(default_factory=list)  # where the project lists dependencies that are left out
    text: str = ""


def make_draft(root: Path, files: Sequence[str], groups: Groups, inventory: Inventory) -> Draft:
    package, dockerfile = dependencies.find_package(root, files), dependencies.find_dockerfile(root, files)
    suites = [group["tests"] for group in groups.values() if isinstance(group.get("tests"), str)]
    requirements = dependencies.find_requirements(files, suites)
    named = "".join(read_text(root / file, "requirements") + "\n" for file in requirements)
    capabilities = sorted({gpu.capability for gpu in inventory.gpus})
    cuda, why = _cuda(inventory, capabilities, dockerfile, named + (package.dependencies if package else ""))

    draft = Draft()
    if dockerfile and (dockerfile.has_pytest or not (package or requirements)):
        draft.image.append(setting("dockerfile", dockerfile.path, 1, "a process does without it"))
        draft.packages += ["pytest"] * (not dockerfile.has_pytest)
        cuda = dockerfile.cuda or cuda
    else:
        draft.image.append(setting("cuda", cuda, 1, why))
        if package and (python := dependencies.python_for(package)):
            draft.image.append(setting("python", python, 1, f"the project requires {package.requires_python}"))
        if source := next((f for f in files if f.endswith(".cu") and not is_auxiliary(f)), None):
            draft.image.append(setting("flavor", "devel", 1, f"with nvcc, for {source} and its like"))
        if dockerfile:
            draft.image.append(comment(f"To build on your own image instead: `dockerfile: {dockerfile.path}`.", 1))
    if package and package.builds_on_torch:
        # Built apart from the tests' own torch, an extension may not load in it.
        draft.packages += package.build_needs or ["setuptools", "wheel", "packaging", "ninja"]
        draft.packages += ["torch"] * (not re.search(r"(?m)^torch\b", "\n".join([named, *draft.packages])))
    _add_packages(draft, root, requirements, package, cuda_release(cuda)[0])
    draft.unread = dependencies.unread_lists(root, files)
    if draft.unread:
        draft.image.append(comment(f"Not read: {', '.join(draft.unread)}. Add what the tests need from there.", 1))
    elif not (requirements or dockerfile or draft.packages or draft.installs):
        draft.image.append(comment("No requirements were found, so the image has only pytest.", 1))
    if not draft.installs and any(file.startswith("src/") and file.endswith(".py") for file in files):
        draft.defaults.append(setting("env", {"PYTHONPATH": "src"}, 1, "nothing here says how to install src/"))
    draft.text = "".join(_text(draft, groups, _targets(inventory, cuda)))
    return draft


def _cuda(
    inventory: Inventory, capabilities: Sequence[Capability], dockerfile: dependencies.Dockerfile | None, packages: str
) -> tuple[str, str]:
    """The version, and the reason for it."""
    if dockerfile and dockerfile.cuda:
        # Only the versions that are known to have a base image.
        theirs = newest_cuda(dockerfile.cuda, capabilities)
        if theirs and (inventory.cuda is None or cuda_release(theirs) <= cuda_release(inventory.cuda)):
            return theirs, f"after {dockerfile.path}"
    # A release past the default would only ask more of every runner's driver.
    usual = DEFAULT_CUDA[0]
    most = min(inventory.cuda or usual, usual, key=cuda_release)
    if (major := dependencies.cuda_major_in(packages)) and (found := newest_cuda(most, capabilities, major)):
        return found, f"the requirements are for CUDA {major}"
    newest = newest_cuda(usual, capabilities) or usual
    found = newest_cuda(most, capabilities) or newest
    if found != newest:
        return found, "the newest that this driver supports; packages such as torch must be built for it too"
    return found, "picks the nvidia/cuda base image"


def _add_packages(
    draft: Draft, root: Path, files: Sequence[str], package: dependencies.Package | None, cuda_major: int
) -> None:
    splits = {file: split for file in files if package and (split := without_the_project(root, file))}
    draft.packages += [line for split in splits.values() for line in split.others]
    draft.installs = package is not None and (package.installable or bool(splits))
    if package and not draft.installs:
        draft.packages += dependencies.listed_in(root / package.folder / "pyproject.toml", cuda_major)
    draft.packages = list(dict.fromkeys(draft.packages))
    if listed := [file for file in files if file not in splits] + [EXTRA_REQUIREMENTS] * bool(draft.packages):
        copied = ", ".join(file for file, split in splits.items() if split.others)
        why = copied and f"{EXTRA_REQUIREMENTS} is a copy of {copied}, less the project itself"
        draft.image.append(setting("requirements", listed if len(listed) > 1 else listed[0], 1, why))
    if package and draft.installs:
        asked = [extra for split in splits.values() for extra in split.extras]
        draft.image.append(_install(package, cuda_major, asked))


def _install(package: dependencies.Package, cuda_major: int, asked: Sequence[str]) -> str:
    extras = list(dict.fromkeys([*asked, *dependencies.for_tests(package.extras, cuda_major)]))
    options = [f"--group {name}" for name in dependencies.for_tests(package.groups, cuda_major)]
    options += ["--no-build-isolation"] * package.builds_on_torch
    value: object = package.folder + f"[{','.join(extras)}]" * bool(extras)
    if options:
        path = package.folder if package.folder != "." else None
        value = without_blanks({"path": path, "extras": extras, "options": " ".join(options)})
    return setting(
        "install", True if value == "." else value, 1, "the project itself; editing its Python rebuilds nothing"
    )


def _targets(inventory: Inventory, cuda: str) -> Iterator[str]:
    here: dict[str, list[str]] = {}
    for gpu in sorted(inventory.gpus, key=lambda gpu: gpu.capability):
        family = next((name for name, members in FAMILIES.items() if gpu.capability in members), None)
        here.setdefault(family or dotted(gpu.capability), []).append(gpu.name)
    for kind, cards in here.items():
        name = kind if kind in FAMILIES else f"sm{kind.replace('.', '')}"
        yield setting(name, {"gpu": kind}, 1, f"this machine's {', '.join(dict.fromkeys(cards))}")
    for family in _USUAL_FAMILIES:
        if family not in here and can_build(cuda, FAMILIES[family][0]):
            line = setting(family, {"gpu": family}, 1)
            yield comment(line, 1) if here else line
    if not here:
        yield setting("cpu", {"gpu": "none"}, 1, "this machine has no usable GPU; remove this if every test needs one")


def _text(draft: Draft, groups: Groups, targets: Iterator[str]) -> Iterator[str]:
    yield "version: 1\n\n"
    yield comment("What the tests run in. Without Docker, a virtual environment is made from it.")
    yield from ("image:\n", *draft.image, "\n")
    yield comment("The kinds of GPU that the project supports. `gpumatrix run` takes those that a machine has.")
    yield from ("targets:\n", *targets, "\n")
    if draft.defaults:
        yield from ("defaults:\n", *draft.defaults, "\n")
    yield comment("Each group runs on every target, and passes or fails on its own. In a group, `workers: auto` runs")
    yield comment(
        "several tests at a time on a GPU, `gpus: 2` gives each test two, and `shards: 4` makes four CI jobs."
    )
    yield "groups:\n"
    for name, group in groups.items():
        yield setting(name, group, 1, "" if "tests" in group else "pytest's own settings name the tests")
