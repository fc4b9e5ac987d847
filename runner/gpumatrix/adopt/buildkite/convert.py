"""From all of a pipeline's steps to the text of a matrix."""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpumatrix.adopt.buildkite.groups import VLLM_WORKSPACE, ImportedStep, UnsupportedStep, import_step
from gpumatrix.adopt.buildkite.steps import Step
from gpumatrix.adopt.matrix_text import comment, name_from, setting, without_blanks
from gpumatrix.errors import UsageError
from gpumatrix.matrix.load import load_matrix

# vLLM generates its pipeline from files with keys of its own, and with defaults that Buildkite does not have.
_VLLM_KEYS = frozenset(
    {"source_file_dependencies", "working_dir", "mirror_hardwares", "mirror", "fast_check", "no_gpu"}
    | {"device", "gpu", "num_devices", "num_gpus", "num_nodes", "optional"}
)
_LEAST_TEST_MINUTES = 60


@dataclass
class Conversion:
    vllm: bool
    groups: dict[str, tuple[Step, ImportedStep]] = field(default_factory=dict)
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # steps, by reason
    notes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # groups, by what they lost


def convert(steps: Sequence[Step], source: Path) -> Conversion:
    conversion = Conversion(vllm=any(_VLLM_KEYS & step.keys.keys() for step in steps))
    for step in steps:
        try:
            imported = import_step(step, vllm=conversion.vllm)
        except UnsupportedStep as reason:
            conversion.left_out[str(reason)].append(f"{step.label or 'a step'} ({step.where})")
            continue
        name = name_from(step.text("key") or step.label, conversion.groups, "step")
        conversion.groups[name] = step, imported
        for note in dict.fromkeys(imported.notes):
            conversion.notes[note].append(name)
    if not conversion.groups:
        raise UsageError("\n".join([f"No step of {source} can be a group.", *_left_out(conversion)]))
    return conversion


def matrix_lines(conversion: Conversion, image: str | None) -> Iterator[str]:
    groups = {name: imported for name, (_, imported) in conversion.groups.items()}
    yield comment("Imported from a Buildkite pipeline. The end of this file lists what did not carry over.")
    yield "version: 1\n\n"
    yield from _image(image, conversion.vllm)

    targets: dict[str, ImportedStep] = {}
    target_of: dict[str, str] = {}
    for imported in groups.values():
        if _machine_of(imported) not in target_of:
            name = target_of[_machine_of(imported)] = name_from(imported.machine, targets, "target")
            targets[name] = imported
    yield "targets:\n"
    yield from _targets(targets)

    limits = [imported.minutes or 0 for imported in groups.values() if "commands" not in imported.settings]
    minutes = max([_LEAST_TEST_MINUTES, *limits])
    yield "\ndefaults:\n"
    yield setting(
        "timeout", f"{minutes}m", 1, "Buildkite limits only whole steps; lower this, so that a hang costs less"
    )
    if image and conversion.vllm:
        yield setting("user", "root", 1, "the tests write to the image's own folders")
    if conversion.vllm:
        yield comment("secrets: HF_TOKEN", 1)

    yield "\ngroups:"
    for name, (step, imported) in conversion.groups.items():
        yield "\n" + comment(f"{step.label} ({step.where})", 1)
        yield setting(name, {"targets": target_of[_machine_of(imported)], **imported.settings}, 1)
    may_fail = [name for name, imported in groups.items() if imported.may_fail]
    if may_fail:
        reason = "the step had soft_fail"
        yield "\n" + setting("waivers", [{"test": "*", "groups": name, "reason": reason} for name in may_fail])
    yield from _losses(conversion)


def _machine_of(imported: ImportedStep) -> str:
    return repr((imported.machine.lower(), imported.agents))


def _image(image: str | None, vllm: bool) -> Iterator[str]:
    if image:
        yield setting("image", {"name": image})
        if vllm:
            yield setting("mount", False, remark="the image has the tests, and a checkout would hide its compiled code")
    else:
        yield comment("Say which image the tests run in. For a prebuilt one, import again with --image.")
        yield comment("image: {requirements: requirements.txt}")
        if vllm:
            yield setting("mount", VLLM_WORKSPACE, remark="where the commands expect the project")
    yield "\n"


def _targets(targets: Mapping[str, ImportedStep]) -> Iterator[str]:
    sliced = {imported.device.gpu for imported in targets.values() if imported.device.slice_gb}
    for name, imported in targets.items():
        gpu = imported.device.as_written(card_is_also_sliced=imported.device.gpu in sliced)
        runners = {"buildkite": imported.agents} if imported.agents else None
        yield setting(name, without_blanks({"gpu": gpu, "runners": runners}), 1)


def _losses(conversion: Conversion) -> Iterator[str]:
    for reason, steps in conversion.left_out.items():
        yield "\n" + comment(f"Left out, because it {reason}:")
        yield from (comment(step, hang=2) for step in steps)
    for note, names in conversion.notes.items():
        yield "\n" + comment(f"Changed: {note}.") + comment(", ".join(names), hang=2)


def _left_out(conversion: Conversion) -> Iterator[str]:
    for reason, steps in conversion.left_out.items():
        yield f"\nLeft out, because it {reason}:"
        yield from (f"  {step}" for step in steps)


def summary_lines(conversion: Conversion, steps: int) -> Iterator[str]:
    commands = sum("commands" in imported.settings for _, imported in conversion.groups.values())
    groups = len(conversion.groups)
    yield f"Steps: {steps}. As tests: {groups - commands}. As commands: {commands}. Left out: {steps - groups}."
    yield from _left_out(conversion)
    if conversion.notes:
        yield "\nChanged, in this many groups (the end of the matrix names them):"
        yield from (f"{len(names):5}  {note}" for note, names in conversion.notes.items())


def check_loads(text: str, source: Path) -> None:
    """A pipeline may hold what no matrix can, such as a timeout of years."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "matrix.yaml")
        path.write_text(text, encoding="utf-8")
        try:
            load_matrix(path)
        except UsageError as error:
            mistakes = str(error).replace(str(path), "the matrix")
            raise UsageError(f"{source} gives no valid matrix. Correct the steps named here.\n{mistakes}") from None
