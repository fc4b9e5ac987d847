"""The pytest plugin that follows collection, and names and describes the tests that were found."""

from __future__ import annotations

import enum
import functools
import hashlib
import os
import re
import sys
import types
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from ..channel import Channel
from ..clipping import clip, read_output
from ..node_ids import is_within
from ..plugins.adapters import order_chains, with_dependencies
from ..plugins.pytest_private import shared_fixtures, without_own_wrapping
from ..protocol import CaseDetails, FileResult, PytestSpec
from .fork_safety import ForkSafety
from .metrics import metric_fixtures
from .results import error_chain, first_line_of, skip_reason

_NEEDS = ("count", "memory", "capability", "exclusive")
_SCOPE_NODES: dict[str, Any] = {"class": pytest.Class, "module": pytest.Module}
_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}|(?<=id=')\d{9,}")
_PLAIN = (str, bytes, int, float, complex, bool)
_DEPTH = 4
_WIDTH = 200


class CollectionPlugin:
    def __init__(self, channel: Channel, spec: PytestSpec, safety: ForkSafety) -> None:
        self._channel, self._safety = channel, safety
        self._root = spec["root"]
        self._side_by_side = spec["side_by_side"]
        self._by_module = "--pyargs" in spec["args"]
        self._first_path = list(sys.path)  # pytest will add the folder of each test that is in no package
        self._by_expression = bool(spec["keyword"] or spec["markexpr"])
        self._unsafe_files = set(spec["unsafe_files"])
        self._only: list[str] | None = spec["only"]
        self._only_exactly = set(self._only or ())
        self._named_by_id = {os.path.normpath(test.partition("::")[0]) for test in spec["tests"] if "::" in test}
        self._last = "conftest.py"
        self._visited: list[str] = []
        self._files: dict[str, FileResult] = {}  # those that were skipped or failed
        self._names: dict[str, str] = {}  # by pytest's own id
        self.failures = 0
        self.deselected: list[str] = []
        self._path_id = functools.lru_cache(maxsize=None)(self._find_path_id)
        self._wanted_files = {wanted.partition("::")[0] for wanted in self._only or ()}

    def _find_path_id(self, path: Path) -> str:
        """Relative to the matrix file; or, for tests in an installed package, to where that is installed."""
        homes = [self._root]
        if self._by_module or "-packages" in str(path):
            for folders in (self._first_path, sys.path):
                homes += sorted(map(os.path.abspath, folders), key=len, reverse=True)
        for home in homes:
            if path.is_relative_to(home) and "-packages" not in str(path.relative_to(home)):
                return path.relative_to(home).as_posix()
        return os.path.relpath(path, self._root)

    def id_of(self, node: Any) -> str:
        _, separator, rest = node.nodeid.partition("::")
        return f"{self._path_id(node.path)}{separator}{rest}"

    def _is_left_out(self, node: pytest.Collector) -> bool:
        name = self.id_of(node)
        if name in self._unsafe_files:
            return True
        if self._only is None or not isinstance(node, pytest.File) or node.path.name == "__init__.py":
            return False
        return name not in self._named_by_id and not any(is_within(name, wanted) for wanted in self._wanted_files)

    @pytest.hookimpl(tryfirst=True, specname="pytest_make_collect_report")
    def pytest_leave_out(self, collector: pytest.Collector) -> pytest.CollectReport | None:
        if self._is_left_out(collector):
            return pytest.CollectReport(collector.nodeid, "passed", None, [])
        return None

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        name = self.id_of(collector)
        if "::" not in name and not isinstance(collector, pytest.Session):
            self._announce(name, collector.config)
            if isinstance(collector, pytest.File):
                self._visited.append(name)
        outcome = yield
        self._names[collector.nodeid] = name
        if outcome.excinfo is None:
            self._note(name, outcome.get_result())

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:  # perhaps only by a conftest's later word
            self.failures += 1
            self._note(self._names.get(report.nodeid, report.nodeid), report)

    def _note(self, name: str, report: pytest.CollectReport) -> None:
        """A file may have several collectors, as with doctests. Its first failure counts, or else its first skip."""
        if report.passed or (name in self._files and self._files[name]["outcome"] == "failed"):
            return
        if report.skipped:
            self._files.setdefault(name, {"id": name, "outcome": "skipped", "message": skip_reason(report)})
            return
        raised = getattr(getattr(report, "call", None), "excinfo", None)
        errors = without_own_wrapping(error_chain(raised.value)) if raised else []
        self._files[name] = {
            "id": name,
            "outcome": "failed",
            "message": errors[0] if errors else first_line_of(report),
            "errors": errors,
            "traceback": clip(report.longreprtext),
            "output": read_output(self._channel.folder),
        }

    def _announce(self, name: str | None, config: pytest.Config) -> None:
        self._safety.imported(self._last, config)
        self._last = name or self._last
        self._channel.subject = name or ""
        self._channel.forget_output()
        self._channel.send({"op": "collecting", "file": name})

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, config: pytest.Config) -> Generator[None, Any, None]:
        self._announce(None, config)
        yield

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self.deselected += [self.id_of(item) for item in items if isinstance(item, pytest.Item)]

    def identities(self, items: list[pytest.Item]) -> list[CaseIdentity]:
        return identify(items, [self.id_of(item) for item in items])

    def _wanted(self, items: list[pytest.Item], identities: list[CaseIdentity]) -> set[pytest.Item] | None:
        """None for all."""
        if self._only is None:
            return None
        wider = [wanted for wanted in self._only if not wanted.endswith("]")]
        named = {
            item
            for item, identity in zip(items, identities)
            if identity.id in self._only_exactly or any(is_within(identity.id, wanted) for wanted in wider)
        }
        # A case may exist only on more GPUs. One of its siblings then leads the run to a container that has them.
        absent = {wanted.partition("[")[0] for wanted in self._only_exactly - {identity.id for identity in identities}}
        for item, identity in zip(items, identities):
            if identity.function in absent and _needs_several_gpus(_details(item, identity, {})):
                absent.remove(identity.function)
                named.add(item)
        return with_dependencies(items, named)

    def describe_tests(
        self, session: pytest.Session, identities: list[CaseIdentity]
    ) -> list[tuple[str, str, CaseDetails, int]]:
        wanted = self._wanted(session.items, identities)
        fixtures = _main_fixtures(session.items) if self._side_by_side else [0] * len(identities)
        chained = order_chains(session)
        return [
            (identity.id, identity.case, _details(item, identity, chained), fixture)
            for item, identity, fixture in zip(session.items, identities, fixtures)
            if wanted is None or item in wanted
        ]

    def files(self) -> list[FileResult]:
        """Those that failed or were skipped. But no `-k` or `-m` can match in a file that was skipped."""
        return [file for file in self._files.values() if file["outcome"] != "skipped" or not self._by_expression]

    def visited(self) -> list[str]:
        return sorted({*self._visited, *self._unsafe_files})


def _details(item: pytest.Item, identity: CaseIdentity, chained: dict[Path, str]) -> CaseDetails:
    found: CaseDetails = {}
    if identity.function != identity.id.partition("[")[0]:
        found["function"] = identity.function
    if identity.family:
        found["family"] = identity.family
    if identity.ambiguous:
        found["ambiguous"] = True
    if chained and item.path in chained:
        found["chain"] = chained[item.path]
    if "benchmark" in getattr(item, "fixturenames", ()):
        found["no_reuse"] = "it has a benchmark"
    if fixtures := metric_fixtures(item):
        found["measures"] = fixtures
    # The farthest first, so that the closest wins.
    for mark in reversed(list(item.iter_markers())):
        if mark.name == "needs_gpu":
            given = {**dict(zip((*_NEEDS, "too many arguments"), mark.args)), **mark.kwargs}
            found["needs"] = {**found.get("needs", {}), **{key: _as_json(value) for key, value in given.items()}}
        elif mark.name == "distributed" and "num_gpus" in mark.kwargs:
            found["num_gpus"] = _as_json(mark.kwargs["num_gpus"])
        elif mark.name == "no_reuse":
            found["no_reuse"] = "it has the marker no_reuse"
        elif mark.name == "xdist_group":
            found["together"] = str(mark.args[0] if mark.args else mark.kwargs.get("name", "default"))
        elif mark.name == "timeout" and (mark.args or "timeout" in mark.kwargs):
            found["timeout"] = _as_json(mark.args[0] if mark.args else mark.kwargs["timeout"])
            found["func_only"] = bool(mark.kwargs.get("func_only"))
    return found


def _as_json(value: object) -> object:
    if isinstance(value, (tuple, list)):
        return [_as_json(part) for part in value]
    return value if value is None or type(value) in (str, int, float, bool) else str(value)


def _needs_several_gpus(details: CaseDetails) -> bool:
    return details.get("num_gpus", 1) != 1 or details.get("needs", {}).get("count", 1) != 1


def _main_fixtures(items: list[pytest.Item]) -> list[int]:
    """For each test a number, alike for those whose likely costliest fixture is one instance; 0 for none."""
    used = [[_instance(item, fixture) for fixture in shared] for item, shared in zip(items, shared_fixtures(items))]
    users = Counter(instance for instances in used for instance in instances)
    numbers: dict[object, int] = {None: 0}

    def weight(instance: tuple[Any, Any, Any]) -> tuple[bool, bool, int]:
        _, node, parameter = instance
        return parameter is not None, node is not None, users[instance]

    return [numbers.setdefault(max(instances, key=weight, default=None), len(numbers)) for instances in used]


def _instance(item: pytest.Item, definition: Any) -> tuple[Any, Any, Any]:
    kind = _SCOPE_NODES.get(definition.scope)
    indices = getattr(getattr(item, "callspec", None), "indices", {})
    return definition, kind and item.getparent(kind), indices.get(definition.argname)


class CaseIdentity(NamedTuple):
    """Names a test case by its function and its parameters' values.

    A node id is not enough: a set of objects gives the same ids to other values in each process.
    """

    id: str
    function: str
    case: str  # empty if it has no parameters
    family: str | None  # the id without the parts that may go to other values elsewhere, if it has any
    ambiguous: bool  # another case of its function looks just the same


class _Describer:
    """Text for a value that is the same in every process."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, tuple[str, bool]]] = {}
        self._opaque = False

    def parameter(self, value: object) -> tuple[str, bool]:
        """Its description, and whether it holds an object whose hash may come from its address."""
        if type(value) in _PLAIN:
            return repr(value), False
        if id(value) not in self._known:
            self._opaque = False
            try:
                text = self._describe(value, _DEPTH)
            except Exception:
                text, self._opaque = type(value).__qualname__, True
            self._known[id(value)] = value, (_digest(text), self._opaque)
        return self._known[id(value)][1]

    def _describe(self, value: Any, depth: int) -> str:
        kind = type(value)
        if kind in _PLAIN or issubclass(kind, enum.Enum):
            return repr(value)
        if issubclass(kind, (list, tuple)) and depth:
            return f"{kind.__name__}{len(value)}({','.join(self._describe(v, depth - 1) for v in value[:_WIDTH])})"
        if issubclass(kind, (set, frozenset, dict)) and depth:
            members = value.items() if issubclass(kind, dict) else value
            return "{" + ",".join(sorted(self._describe(member, depth - 1) for member in members)) + "}"
        self._opaque = True
        if issubclass(kind, type):
            return f"{value.__module__}.{value.__qualname__}"
        if not depth:
            return kind.__qualname__
        if kind is types.FunctionType:
            held = [cell.cell_contents for cell in value.__closure__ or ()], value.__defaults__
            code = value.__code__
            body = code.co_firstlineno, code.co_code, code.co_names, [c for c in code.co_consts if type(c) in _PLAIN]
            return f"{value.__qualname__}{body}{self._describe(held, depth - 1)}"
        if kind is functools.partial:
            return self._describe((value.func, value.args, value.keywords), depth)
        if kind.__repr__ is object.__repr__:  # type: ignore[comparison-overlap]
            slots = [getattr(value, name, None) for name in getattr(kind, "__slots__", ())]
            return kind.__qualname__ + self._describe((getattr(value, "__dict__", None), slots), depth)
        return _ADDRESS.sub("", repr(value))


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode("utf-8", "backslashreplace"), digest_size=6).hexdigest()


def identify(items: list[pytest.Item], ids: list[str]) -> list[CaseIdentity]:
    describer = _Describer()
    found: list[CaseIdentity] = []
    seen_ids: Counter[str] = Counter()
    seen_cases: Counter[tuple[str, str]] = Counter()
    for item, node_id in zip(items, ids):
        function, case, family, opaque = node_id, "", None, False
        callspec = getattr(item, "callspec", None)
        if callspec is not None and node_id.endswith(f"[{callspec.id}]"):
            function = node_id[: -len(callspec.id) - 2]
            values = [(name, *describer.parameter(value)) for name, value in sorted(callspec.params.items())]
            case = _digest(repr(values))
            opaque = any(value[2] for value in values)
            if opaque:
                positional = "|".join(re.escape(name) + r"\d+" for name in callspec.params)
                masked = _ADDRESS.sub("*", re.sub(positional, "*", callspec.id))
                family = f"{function}[{masked}]" if masked != callspec.id else None
        seen_ids[node_id] += 1
        seen_cases[function, case] += 1
        repeat = seen_cases[function, case]
        unique_id = node_id if seen_ids[node_id] == 1 else f"{node_id} #{seen_ids[node_id]}"
        found.append(
            CaseIdentity(
                unique_id, function, case if repeat == 1 else f"{case}.{repeat}", family, opaque and repeat > 1
            )
        )
    return found
