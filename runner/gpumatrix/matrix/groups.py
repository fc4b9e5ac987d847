"""Reads the groups: applies `defaults`, and checks the rules that span several keys."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gpumatrix.matrix.image import ImageSpec, resolve_image
from gpumatrix.matrix.keys import keys_of, read_keys
from gpumatrix.matrix.model import Entry, Group, Target
from gpumatrix.matrix.targets import TargetDraft
from gpumatrix.matrix.values import YamlMapping, YamlValue


def read_groups(
    written: Mapping[str, YamlValue], defaults: YamlMapping, targets: Mapping[str, TargetDraft]
) -> dict[str, Group]:
    if "commands" in defaults.written and "tests" in defaults.written:
        defaults.written["tests"].reject('expected "tests" or "commands", not both')
    groups = {}
    cells: dict[str, tuple[str, str]] = {}
    for name, value in written.items():
        own = value.read(lambda value: read_keys(value, Group))
        if own is None:
            continue
        groups[name] = _GroupBuilder(value, own, defaults).build(name, targets)
        for target in groups[name].targets:
            other_target, other_group = cells.setdefault(f"{target}-{name}".lower(), (target, name))
            if other_group.lower() != name.lower():
                value.reject(
                    f'on target "{target}" its cell is named "{target}-{name}", '
                    f'as is that of group "{other_group}" on "{other_target}"; rename one of them'
                )
    return groups


class _GroupBuilder:
    def __init__(self, group: YamlValue, own: YamlMapping, defaults: YamlMapping) -> None:
        self.group, self.own, self.defaults = group, own, defaults
        self.written = defaults.written | own.written
        self.settings: dict[str, Any] = defaults.values | own.values
        for name, key in keys_of(Group).items():
            if key.merges:
                self.settings[name] = defaults.values.get(name, {}) | own.values.get(name, {})

    def build(self, name: str, targets: Mapping[str, TargetDraft]) -> Group:
        own, settings = self.own.written, self.settings
        if "commands" in (own if own.keys() & {"commands", "tests", "args"} else self.defaults.written):
            self._make_commands()
        else:
            self._make_entries()
        settings.setdefault("targets", tuple(targets))
        if settings.get("sanitizer"):
            self._keep_to_gpus(targets)
        elif "sanitizer_args" in own and "sanitizer" not in own:
            own["sanitizer_args"].reject('the group has no "sanitizer"; add one, such as memcheck')
        settings.pop("image", None)
        overrides = [keys.values["image"] for keys in (self.defaults, self.own) if "image" in keys.values]
        images = {each: self._image_on(targets[each], overrides) for each in settings["targets"] if each in targets}
        with_env = [target for each in images if (target := targets[each].target).env]
        self._check_secrets(with_env)
        by_target = {target.name: self._with_variables(target.env) for target in with_env}
        settings["env"], settings["entries"] = self._with_variables({})
        return Group(name, images, by_target=by_target, **settings)

    def _with_variables(self, of_target: Mapping[str, str]) -> tuple[dict[str, str], tuple[Entry, ...]]:
        env = {**self.settings["env"], **of_target, **self.own.values.get("env", {})}
        return env, tuple(replace(entry, env={**env, **entry.env}) for entry in self.settings.get("entries", ()))

    def _make_commands(self) -> None:
        for name in (name for name, key in keys_of(Group).items() if key.pytest_only):
            self.settings.pop(name, None)
            if name in self.own.written:
                self.written[name].reject('this key is for pytest, and the group runs "commands"; keep one of the two')
        self.settings["timeout"] = self.own.values.get("timeout")
        if not self.written["commands"].items():
            self.written["commands"].reject("expected at least one shell command")

    def _make_entries(self) -> None:
        own, settings = self.own, self.settings
        settings.pop("commands", None)
        args = settings.pop("args", ())
        # Options such as -q in `defaults` must not make a group with no tests collect the whole project.
        collects = "tests" in self.written or own.values.get("args") or "--pyargs" in args
        misread = own.has_unknown_keys or "args" in own.written.keys() - own.values.keys()
        if not collects and not misread:
            self.group.reject('nothing to run; expected "tests", "args" or "commands"')
        entries = []
        for keys in settings.pop("tests", ()) or [{}]:
            entry = Entry(**{"name": None, "workdir": settings.get("workdir", "."), **keys})
            entries.append(replace(entry, args=args + entry.args))
        settings["entries"] = tuple(entries)

    def _check_secrets(self, targets: Sequence[Target]) -> None:
        variables = set(self.settings["env"]).union(*(one.env for one in (*self.settings.get("entries", ()), *targets)))
        for name in self.settings.get("secrets", ()):
            if name in variables:
                problem = f'{name} is set in "env" too; a secret comes from the host, so remove it from "env"'
                self.written["secrets"].reject(problem)

    def _keep_to_gpus(self, targets: Mapping[str, TargetDraft]) -> None:
        names = self.settings["targets"]
        without = [name for name in names if name in targets and targets[name].target.gpu is None]
        self.settings["targets"] = tuple(name for name in names if name not in without)
        if without and ("targets" in self.own.written or not self.settings["targets"]):
            problem = f'a sanitizer needs a GPU, and target "{without[0]}" has none; list only targets with one'
            self.written["sanitizer"].reject(problem)

    def _image_on(self, draft: TargetDraft, overrides: Sequence[YamlMapping]) -> ImageSpec:
        target = draft.target.family or draft.target.name
        image = resolve_image([*draft.image_layers, *overrides], target, draft.target.gpu)
        for variant in draft.variants:
            if not variant.holds_in(image):
                self.group.reject(
                    f'its image overrides "{variant.argument or variant.key}", which target "{target}" varies, so its '
                    "cells would not run what their names say; give it a target of its own"
                )
        return image
