"""Fits well-known pytest plugins to a session that several processes share. The large adapters have their own files."""

from __future__ import annotations

import sys
import types
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, TypedDict

import pytest

from ..processes import write_all
from ..protocol import MessageReader, PytestSpec, encode
from ..unpatched import os
from .known_packages import intercept
from .syrupy import Snapshots
from .xdist import as_without_xdist

# Those of pytest-html, pytest-json-report, pytest-reportlog, pytest-split and pytest-benchmark.
_REPORT_OPTIONS = (
    "htmlpath",
    "json_report",
    "report_log",
    "store_durations",
    "benchmark_json",
    "benchmark_save",
    "benchmark_autosave",
)
_ORDER_MARKERS = ("order", "dependency", "incremental")
_ACROSS_FILES = "*"


class Adapters:
    """The pytest plugin that makes the small changes itself, and registers the larger adapters."""

    def __init__(self, spec: PytestSpec) -> None:
        self._spec = spec
        self.notices: list[str] = []
        self.warnings: WarningCount | None = None

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, None]:
        self._agree_on_seeds(config.option)
        intercept(config.hook.pytest_configure, "pytest_benchmark", as_without_xdist)  # or it would time nothing
        intercept(config.hook.pytest_sessionstart, "syrupy", as_without_xdist)  # or it would leave lock files
        # Where xdist is installed, it would start a thread for xdist's workers, and so rule out forking.
        if reruns := sys.modules.get("pytest_rerunfailures"):
            vars(reruns)["HAS_PYTEST_HANDLECRASHITEM"] = False
        yield

    def _agree_on_seeds(self, options: Any) -> None:
        """Each process would draw its own, and collect other cases where parameters are random."""
        seed = self._spec["seed"]
        if getattr(options, "randomly_seed", None) == "default":
            options.randomly_seed = seed
            self.notices.append(f"using --randomly-seed={seed}")
        if str(getattr(options, "random_order_seed", None)).startswith("default:"):
            options.random_order_seed = f"default:{seed}"
            if options.random_order_enabled or not options.random_order_bucket.startswith("default:"):
                self.notices.append(f"using --random-order-seed={seed}")

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config, spec = session.config, self._spec
        if (limit := _warning_limit(config)) is not None:
            self.warnings = WarningCount(config, limit)
            config.pluginmanager.register(self.warnings)
        if hasattr(config, "_syrupy"):
            sees_every_file = spec["only"] is None and not spec["unsafe_files"]
            config.pluginmanager.register(Snapshots(config, sees_every_file=sees_every_file))
        if plugin := sys.modules.get("pytest_dependency"):
            path = os.path.join(spec["scratch"], f"dependencies-{spec['entry']}")
            config.pluginmanager.register(Dependencies(plugin, path))


def writes_reports(config: pytest.Config) -> bool:
    return any(getattr(config.option, name, None) for name in _REPORT_OPTIONS)


# `--max-warnings`: the host adds up the counts of all workers and shards


def _warning_limit(config: pytest.Config) -> int | None:
    if not hasattr(config.option, "max_warnings"):  # an older pytest
        return None
    limit = config.getini("max_warnings") if config.option.max_warnings is None else config.option.max_warnings
    return None if limit in (None, "") else int(limit)


class WarningCount:
    def __init__(self, config: pytest.Config, limit: int) -> None:
        self.limit, self._count = limit, 0
        config.option.max_warnings = sys.maxsize  # or each process would judge its own, tries that don't count too

    def pytest_warning_recorded(self) -> None:
        self._count += 1

    def take(self) -> int:
        count, self._count = self._count, 0
        return count


# pytest-benchmark: the workers' timings go to the controller, which saves them all


def leave_benchmarks_unsaved(config: Any) -> None:
    if session := getattr(config, "_benchmarksession", None):
        session.json = session.save = session.autosave = None


class NewBenchmarks:
    def __init__(self, config: Any) -> None:
        self._all = config._benchmarksession.benchmarks if hasattr(config, "_benchmarksession") else []
        self._count = 0

    def take(self, *, with_data: bool = True) -> list[dict[str, Any]]:
        new, self._count = self._all[self._count :], len(self._all)
        return [timing.as_dict(with_data) for timing in new if timing and not timing.has_error]


def restore_benchmarks(config: Any, timings: Iterable[dict[str, Any]]) -> None:
    for timing in timings:
        fixture = types.SimpleNamespace(**timing, cprofile_stats=None, has_error=False)
        restored = sys.modules["pytest_benchmark.stats"].Metadata(
            fixture, timing["stats"]["iterations"], timing["options"]
        )
        restored.stats.data = timing["stats"]["data"]
        config._benchmarksession.benchmarks.append(restored)


# Hypothesis


def allow_second_instance(method: Any) -> None:
    """Hypothesis objects to a test method that is called on a second instance, as it is in a retry."""
    if settings := getattr(method, "_hypothesis_internal_use_settings", None):
        hypothesis: Any = sys.modules["hypothesis"]
        if check := getattr(hypothesis.HealthCheck, "differing_executors", None):
            allowed = {check, *settings.suppress_health_check}
            method._hypothesis_internal_use_settings = hypothesis.settings(settings, suppress_health_check=allowed)


# pytest-dependency and pytest-order


class _PhaseOutcome(TypedDict):
    op: str  # the phase
    test: str
    outcome: str


class Dependencies:
    """Tells pytest-dependency of tests that ran in an earlier worker. It would skip all that depend on them."""

    def __init__(self, plugin: Any, path: str) -> None:
        self._plugin, self._path = plugin, path
        self._items: dict[str, pytest.Item] = {}
        self._read_to = 0
        self._reader = MessageReader[_PhaseOutcome]()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        marks_all = getattr(self._plugin, "_automark", False)
        self._items = {it.nodeid: it for it in session.items if marks_all or it.get_closest_marker("dependency")}

    def _open(self) -> int:
        return os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.nodeid in self._items and not hasattr(report, "context"):
            file = self._open()
            write_all(file, encode(_PhaseOutcome(op=report.when, test=report.nodeid, outcome=report.outcome)))
            os.close(file)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        if not self._items:
            return
        file = self._open()
        added = os.pread(file, os.fstat(file).st_size - self._read_to, self._read_to)
        os.close(file)
        self._read_to += len(added)
        for line in self._reader.feed(added):
            if line["test"] in self._items:
                self._replay(self._items[line["test"]], types.SimpleNamespace(when=line["op"], outcome=line["outcome"]))

    def _replay(self, item: pytest.Item, report: object) -> None:
        marker, managers = item.get_closest_marker("dependency"), self._plugin.DependencyManager
        for scope in managers.ScopeCls:
            if manager := managers.getManager(item, scope=scope):
                manager.addResult(item, marker and marker.kwargs.get("name"), report)


def order_chains(session: pytest.Session) -> dict[Path, str]:
    """The files whose markers ask for an order, each with a name that is alike for those that must run together."""
    marked = [(item, mark) for item in session.items for mark in item.iter_markers() if mark.name in _ORDER_MARKERS]
    found = {item.path: item.nodeid.partition("::")[0] for item, _ in marked}
    within_files = session.config.getoption("order_scope", None) in ("module", "class")
    named: set[str] = set()
    for item, mark in marked:
        if mark.kwargs.get("scope") in ("session", "package") or (mark.name == "order" and not within_files):
            found[item.path] = _ACROSS_FILES
            named.update(_tests_named_by(mark))
    found.update((item.path, _ACROSS_FILES) for item, mark in marked if str(mark.kwargs.get("name")) in named)
    if files := tuple("/" + name.partition("::")[0] for name in named if ".py" in name):
        found.update((item.path, _ACROSS_FILES) for item in session.items if str(item.path).endswith(files))
    return found


def with_dependencies(items: list[pytest.Item], named: set[pytest.Item]) -> set[pytest.Item]:
    """Also those of the same file that they may depend on, without which pytest-dependency would skip them."""
    found = set(named)
    waiting: set[Path] = set()
    for item in reversed(items):
        if mark := item.get_closest_marker("dependency"):
            if item.path in waiting:
                found.add(item)
            elif item in named and mark.kwargs.get("depends"):
                waiting.add(item.path)
    return found


def _tests_named_by(mark: Any) -> Iterator[str]:
    for key in ("depends", "before", "after"):
        names = mark.kwargs.get(key) or ()
        yield from map(str, names if isinstance(names, (list, tuple, set)) else [names])
