"""What a command line asks for, and the matrix, selection and runtime that follow from it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from gpumatrix.errors import UsageError, did_you_mean
from gpumatrix.matrix.ci import LOCAL
from gpumatrix.matrix.image import ImageSpec
from gpumatrix.matrix.load import find_matrix, load_matrix
from gpumatrix.matrix.model import Group, Matrix, RuntimeName, Workers
from gpumatrix.matrix.variables import Variables
from gpumatrix.planning.selection import Selection
from gpumatrix.reports.stream import say_on_stderr
from gpumatrix.runtimes.interface import Runtime, choose_runtime

if TYPE_CHECKING:
    from gpumatrix.runtimes.pod import Pod


@dataclass(frozen=True)
class Request:
    matrix: Path | None = None
    selection: Selection = field(default_factory=Selection)
    runtime: RuntimeName | None = None
    python: str | None = None
    images: Mapping[str | None, str] = field(default_factory=dict)  # by target; None for all
    variables: Variables = field(default_factory=Variables)
    releases: tuple[str, ...] = ()  # from --with
    workers: Workers | None = None
    retries: int | None = None
    shard: tuple[int, int] | None = None
    history: Path | None = None
    baseline: Path | None = None
    deadline: float | None = None  # seconds
    out: Path | None = None
    cache: Path | None = None
    cache_additions: Path | None = None  # in a pipeline, what the run adds to `cache` goes here instead
    renews_cache: bool = True
    reuse: Path | None = None
    full: bool = False  # with `reuse`, every test runs all the same
    strict: bool = False
    resume: bool = False
    resumes_red: bool = False  # a resumed run tries the red tests again too
    failed: bool = False
    last_failed: bool = False  # pytest's --lf: as --failed if any of the selection failed, and else all of it
    watch: bool = False
    case: str | None = None  # the digest of its values, for the one function that is selected
    of_shard: tuple[int, int] | None = None  # under --failed, the shard whose failures these are
    repeat: int = 1
    max_failures: int | None = None
    changed_since: str | None = None
    refresh_name: str | None = None  # of a refresh of the images, which the jobs of one pipeline share
    in_pipeline: bool = False  # under --ci-plan
    own_registry: str | None = None  # the CI system's, under ci.registry
    on: tuple[str, ...] = ()  # hosts for ssh, and perhaps LOCAL
    pod: Pod | None = None  # for the run within one

    @property
    def may_run_here(self) -> bool:
        return not self.on or LOCAL in self.on

    @property
    def awaits_merge(self) -> bool:
        return self.in_pipeline or (self.shard is not None and self.shard[1] > 1)

    def load_matrix(self) -> Matrix:
        """The matrix, with the command line's overrides."""
        matrix = self.variables.added_to(load_matrix(find_matrix(self.matrix, Path.cwd())))
        matrix = with_own_registry(matrix, self.own_registry)
        for target in self.images:
            if members := [other.name for other in matrix.targets.values() if target and other.family == target]:
                raise UsageError(f'--image: "{target}" stands for several targets. Name one of {", ".join(members)}.')
            if target is not None and target not in matrix.targets:
                raise UsageError(f'--image: there is no target "{target}".{did_you_mean(target, list(matrix.targets))}')
        return replace(matrix, groups={name: self._overridden(group, matrix) for name, group in matrix.groups.items()})

    def load_matrix_if_any(self) -> Matrix | None:
        if self.matrix is None and self.selection == Selection() and self.changed_since is None:
            try:
                find_matrix(None, Path.cwd())
            except UsageError:
                return None
        return self.load_matrix()

    def selection_in(self, matrix: Matrix) -> Selection:
        """With test names relative to the matrix file, wherever the command was typed."""

        def relative(name: str) -> str:
            path, separator, rest = name.partition("::")
            in_project = not os.path.isabs(path) and (matrix.root / path).exists() and path not in (".", "..")
            if not in_project and os.path.exists(path):
                path = os.path.relpath(os.path.realpath(path), os.path.realpath(matrix.root))
            return os.path.normpath(path) + separator + rest

        narrowing = self.selection.narrowing
        narrowing = replace(
            narrowing, tests=tuple(map(relative, narrowing.tests)), paths=tuple(map(relative, narrowing.paths))
        )
        left_out = self.selection.left_out
        if self.changed_since is not None:
            from gpumatrix.changed_since import left_out_since

            changes = left_out_since(matrix, self.changed_since, say_on_stderr)
            left_out = {**changes, **left_out}
        return replace(self.selection, narrowing=narrowing, left_out=left_out)

    def choose_runtime(self, matrix: Matrix, say: Callable[[str], None]) -> Runtime:
        if self.pod:
            from gpumatrix.runtimes.pod import PodRuntime

            return PodRuntime(matrix, self.pod)
        name = self.runtime or ("auto" if self.python else matrix.runtime)
        if self.images and (name == "process" or self.python):
            raise UsageError(
                "--image names a container image, which the process runtime cannot use. "
                "Use `--runtime docker` or `--runtime apptainer`."
            )
        if self.images and name == "auto":
            name = "apptainer" if any(image.endswith(".sif") for image in self.images.values()) else "docker"
        return choose_runtime(name, matrix, self.python, say)

    def _overridden(self, group: Group, matrix: Matrix) -> Group:
        images = dict(group.images)
        for target, spec in images.items():
            if name := self.images.get(target) or self.images.get(None):
                cuda = spec.cuda if matrix.targets[target].tests_cuda else None
                images[target] = ImageSpec(name=name, network=spec.network, cuda=cuda, entrypoint=spec.entrypoint)
            elif self.refresh_name or self.in_pipeline:
                images[target] = replace(spec, refresh=self.refresh_name, follows_registry=self.in_pipeline)
        if self.releases:
            from gpumatrix.images.releases import with_releases

            targets = [name for name in images if self.selection.names(matrix.targets[name])] or images
            group = with_releases(group, self.releases, [images[name] for name in targets], matrix.root)
        if self.selection.narrowing.debugs:
            group = replace(group, timeout=None, time_limit=None, collect_timeout=math.inf, setup_timeout=math.inf)
            return replace(group, images=images, workers=1, retries=self.retries or 0)
        workers = group.workers if self.workers is None or group.commands else self.workers
        retries = group.retries if self.retries is None else self.retries
        is_traced = bool(self.reuse and group.reuse and not group.commands) and self.repeat == 1
        return replace(group, images=images, workers=workers, retries=retries, is_traced=is_traced)


def with_own_registry(matrix: Matrix, registry: str | None) -> Matrix:
    """Gives it to the GPU targets' images, unless the matrix names a registry itself."""
    groups = matrix.groups.values()
    if registry is None or any(spec.registry for group in groups for spec in group.images.values()):
        return matrix

    def kept_there(target: str, spec: ImageSpec) -> ImageSpec:
        # What a secret has fetched must not reach a registry that may be public.
        is_kept = matrix.targets[target].gpu and not spec.name and not spec.secrets
        return replace(spec, registry=registry) if is_kept else spec

    changed = {g.name: replace(g, images={t: kept_there(t, spec) for t, spec in g.images.items()}) for g in groups}
    return replace(matrix, groups=changed)
