"""The pytest plugin that lets pytest-cov measure, and takes over its saving, reporting and judging.

What a test covered goes to the host before its result, so no result is without its lines, however the process ends.
"""

from __future__ import annotations

import sys
from collections.abc import Generator, Mapping
from typing import Any, Callable

import pytest

from .coverage_data import REPORT_OPTIONS, Covered, FileNames, from_root
from .covered_elsewhere import left_in
from .covered_install import all_sources, trace_originals
from .protocol import Message
from .slot import Slot
from .unpatched import os

_USUAL_PLACES = {"html": "html:directory", "xml": "xml:output", "json": "json:output", "lcov": "lcov:output"}


class Measuring:
    def __init__(self, slot: Callable[[], Slot], spec: Message) -> None:
        self._slot, self._spec = slot, spec
        self._folder = slot().path("coverage")
        self._plugin: Any = None  # pytest-cov's, if it measures
        self._data_file: str | None = None  # the user's own
        self._covered = Covered()
        self._context = ""
        self._pid = os.getpid()
        self._imported: list[str] | None = None

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, Any, None]:
        options = early_config.known_args_namespace
        if getattr(options, "cov_source", None) and not options.no_cov:
            import coverage

            self._data_file = str(coverage.Coverage(config_file=options.cov_config).get_option("run:data_file"))
            os.environ["COVERAGE_FILE"] = os.path.join(self._folder, "data")  # pytest-cov erases it as it starts
            options.numprocesses, options.distload, options.dist = 0, False, "no"
        yield

    def pytest_plugin_registered(self, plugin: Any, manager: pytest.PytestPluginManager) -> None:
        if self._data_file and plugin is manager.get_plugin("_cov"):
            self._take_over(plugin, self._data_file)
            manager.register(_AfterEachTest(self.report))

    def _take_over(self, plugin: Any, data_file: str) -> None:
        self._plugin, self._cov = plugin, plugin.cov_controller.cov
        self._cov.survives_forks = True  # for fork_safety
        self._branch = bool(self._cov.get_option("run:branch"))
        self._names = FileNames(self._spec["root"], self._spec["scratch"], _aliases(self._cov).map)
        self._settings = self._read_settings(plugin.options, data_file)
        plugin.options.cov_report, plugin.options.cov_fail_under = {}, None
        plugin.cov_controller.finish = self._cov.stop
        self._context = self._cov.get_option("run:context") or ""
        trace_originals(self._cov._inorout)
        data = self._cov._collector.covdata
        self._divert(data, "add_arcs" if self._branch else "add_lines", self._add)
        self._divert(data, "add_file_tracers", self._add_files)
        set_context = data.set_context

        def note_context(context: str | None) -> Any:
            self._context = context or ""
            return set_context(context)

        data.set_context = note_context

    def _divert(self, data: Any, method: str, to: Callable[[Any], None]) -> None:
        """A process that a test forked has no way to the host, and saves a file as usual."""
        usual = getattr(data, method)
        setattr(data, method, lambda found: (to if os.getpid() == self._pid else usual)(found))

    def _read_settings(self, options: Any, data_file: str) -> Message:
        get, root = self._cov.get_option, self._spec["root"]
        asked = options.cov_report if isinstance(options.cov_report, dict) else dict.fromkeys(options.cov_report)
        places = {kind: get(option) for kind, option in _USUAL_PLACES.items() if kind in asked}
        places |= {kind: place for kind, place in asked.items() if place and not kind.startswith("term")}
        shown = {name: get(name) for name in REPORT_OPTIONS}
        if getattr(options, "cov_precision", None) is not None:
            shown["report:precision"] = options.cov_precision
        shown["report:show_missing"] |= "term-missing" in asked
        shown["report:skip_covered"] |= "skip-covered" in asked.values()
        return {
            "workdir": from_root(".", root),
            "python": sys.version_info[:2],
            "branch": self._branch,
            "fail_under": options.cov_fail_under or 0,
            "reports": [kind.removesuffix("-missing") for kind in asked if kind],
            "places": {kind: from_root(place, root) for kind, place in {**places, "data": data_file}.items()},
            "append": options.cov_append,
            "not_on_fail": options.no_cov_on_fail,
            "options": shown,
        }

    def pytest_collection_finish(self) -> None:
        if self._plugin is not None and self._plugin.options.cov_fail_under is not None:  # a conftest has set it
            self._settings["fail_under"], self._plugin.options.cov_fail_under = (
                self._plugin.options.cov_fail_under,
                None,
            )

    def hazard(self) -> str | None:
        if self._plugin is not None and "fork" in getattr(self._cov.config, "patch", ()):
            return "coverage is set to start anew after a fork"
        return None

    def after_collection(self) -> Message:
        return {} if self._plugin is None else {"coverage": self._settings, "covered": self._news()}

    def become_worker(self) -> None:
        self._pid = os.getpid()
        if self._plugin is not None:
            self._plugin.pid = self._pid  # or older releases start a second measurement for each test

    def report(self) -> None:
        if self._plugin is not None and os.getpid() == self._pid and (piece := self._news()):
            self._slot().send({"op": "covered", "piece": piece})

    def _news(self) -> Message | None:
        self._cov._collector.flush_data()
        for context, hits in left_in(self._folder, self._branch):
            self._add(hits, context)
        # coverage finds a package's other files only once it is imported, which a test may be the first to do.
        finder = self._cov._inorout
        imported = [package for package in finder.source_pkgs if package in sys.modules]
        if imported != self._imported:
            self._imported = imported
            self._add_files(all_sources(finder, imported))
        return self._covered.take()

    def _add(self, hits: Mapping[str, Any], context: str | None = None) -> None:
        for file, found in hits.items():
            if known := self._names.of(file):
                self._covered.add_file(*known)
                self._covered.add_hits(self._context if context is None else context, known[0], found)

    def _add_files(self, plugins: Mapping[str, str | None]) -> None:
        for file, plugin in plugins.items():
            if known := self._names.of(file):
                self._covered.add_file(*known, plugin or "")


class _AfterEachTest:
    """Apart, so that a run without coverage does not pay for the hook."""

    def __init__(self, report: Callable[[], None]) -> None:
        self._report = report

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Generator[None, Any, None]:
        yield
        self._report()


def _aliases(cov: Any) -> Any:
    """The project's `[paths]`, which name folders as the tests see them."""
    from coverage.files import PathAliases

    aliases = PathAliases()
    for result, *patterns in cov.get_option("paths").values():
        for pattern in patterns:
            aliases.add(pattern, os.path.abspath(result))
    return aliases
