"""Reads the targets, and makes several of one whose image has lists."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpumatrix.matrix.image import Exclusion, Variant, resolve_image
from gpumatrix.matrix.keys import read_keys
from gpumatrix.matrix.kinds import NAME
from gpumatrix.matrix.model import MAX_TARGETS, Target
from gpumatrix.matrix.values import YamlMapping, YamlValue


@dataclass(frozen=True)
class TargetDraft:
    """A target with the `image` mappings that made its image, for groups to override further."""

    target: Target
    image_layers: Sequence[YamlMapping]
    variants: Sequence[Variant]  # what its name promises


def read_targets(written: Mapping[str, YamlValue], top_image: YamlMapping | None) -> dict[str, TargetDraft]:
    targets = {}
    taken = {name.lower() for name in written}
    is_used: dict[YamlValue, bool] = {}  # by item of `exclude`
    for written_name, value in written.items():
        for draft in _expand(written_name, value, top_image, is_used):
            name = draft.target.name
            if draft.variants and (name.lower() in taken or not NAME.fullmatch(name)):
                problem = "is taken" if name.lower() in taken else "is too long"
                value.reject(f'its lists make the name "{name}", which {problem}; write these as separate targets')
            taken.add(name.lower())
            targets[name] = draft
        if len(targets) > MAX_TARGETS:
            value.reject(f"with this one, lists make over {MAX_TARGETS} targets, the limit")
            raise value.file.error()
    for item in (item for item, used in is_used.items() if not used):
        item.reject("no combination of the lists has these values; correct them, or remove this item")
    return {
        name: replace(draft, target=replace(draft.target, tests_cuda=_tests_cuda(draft, targets.values())))
        for name, draft in targets.items()
    }


def _tests_cuda(draft: TargetDraft, drafts: Iterable[TargetDraft]) -> bool:
    """Whether a list or another GPU target has a different version. A user's own image that states none may not."""
    images = [other.target.image for other in drafts if other.target.gpu is not None]
    versions = {image.cuda for image in images if image.cuda or not (image.name or image.base or image.dockerfile)}
    varies = len(versions) > 1 or any(variant.key == "cuda" for variant in draft.variants)
    return varies and draft.target.gpu is not None and draft.target.image.cuda is not None


def _expand(
    name: str, value: YamlValue, top_image: YamlMapping | None, is_used: dict[YamlValue, bool]
) -> list[TargetDraft]:
    if not value.is_mapping:
        value.reject(str(value.expected("a mapping such as {gpu: hopper} or {gpu: none}")))
    keys: dict[str, Any] = {"gpu": None} | (read_keys(value, Target).values if value.is_mapping else {})
    layers = [layer for layer in (top_image, keys.pop("image", None)) if layer is not None]

    def draft(*variants: Variant, checked: bool = False) -> TargetDraft:
        own = [replace(layer, values=_pick(layer.values, variants)) for layer in layers]
        full_name = "-".join([name, *(variant.label for variant in variants)])
        image = resolve_image(own, name, keys["gpu"] if checked else None)
        return TargetDraft(Target(full_name, image=image, family=name if variants else None, **keys), own, variants)

    # A target that picks another source of its image drops some of the top level's keys, and their lists too.
    lists = [each for each in _lists_in(layers) if each[0].holds_in(draft(each[0]).target.image)]
    if (count := math.prod(map(len, lists))) > MAX_TARGETS:
        value.reject(f"its lists make {count:,} targets, and the limit is {MAX_TARGETS}")
        return [draft()]
    kept = list(itertools.product(*lists))
    images = [(variants, draft(*variants).target.image) for variants in kept if variants]
    for exclusion in _exclusions_in(layers):
        matching = [variants for variants, image in images if exclusion.matches(image)]
        is_used[exclusion.written] = is_used.get(exclusion.written, False) or bool(matching)
        kept = [variants for variants in kept if variants not in matching]
    if not kept:
        value.reject('"exclude" leaves none of its versions; exclude less, or remove the target')
        return [draft()]
    return [draft(*variants, checked=True) for variants in kept]


def _exclusions_in(layers: Sequence[YamlMapping]) -> list[Exclusion]:
    """A target's add to those of the top level."""
    return [exclusion for layer in layers for exclusion in layer.values.get("exclude", ())]


def _lists_in(layers: Sequence[YamlMapping]) -> list[list[Variant]]:
    """Those that no later layer overrides, in the order in which they were written."""
    last = {key: layer.values.get(key) for layer in layers for key in layer.written}
    settings = [item for value in last.values() for item in (value.values() if isinstance(value, dict) else [value])]
    return [setting for setting in settings if isinstance(setting, list) and setting]


def _pick(setting: Any, variants: Sequence[Variant]) -> Any:
    """The setting with one value in the place of each list: the one among `variants`, or else its first."""
    if isinstance(setting, dict):
        return {key: _pick(item, variants) for key, item in setting.items() if item != []}
    if isinstance(setting, list):
        return next((variant for variant in setting if variant in variants), setting[0]).value
    return setting
