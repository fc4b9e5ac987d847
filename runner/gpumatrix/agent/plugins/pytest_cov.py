"""Lets pytest-cov measure, and takes over its saving, reporting and judging.

What a test covered goes to the host before its result, so no result is without its lines, however the process ends.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Generator, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, Callable

import pytest

from .. import processes
from ..channel import Channel
from ..protocol import CollectedMessage, CoverageOptions, CoveragePiece, PytestSpec
from ..unpatched import os
from .coverage_data import REPORT_OPTIONS, FileNames, NewCoverage, from_root

_USUAL_PLACES = {"html": "html:directory", "xml": "xml:output", "json": "json:output", "lcov": "lcov:output"}
_WRITER = re.compile(r"\.(?:pid)?(\d+)\.\w+(?:\.H\w+h)?$")


class CoverageAdapter:
    def __init__(self, channel: Callable[[], Channel], spec: PytestSpec) -> None:
        self._channel, self._spec = channel, spec
        self._folder = channel().path("coverage")
        self._plugin: Any = None  # pytest-cov's, if it measures
        self._data_file: str | None = None  # the user's own
        self._covered = NewCoverage()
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
        self._cov.survives_forks = True  # for `is_traced`
        self._branch = bool(self._cov.get_option("run:branch"))
        self._names = FileNames(self._spec["root"], self._spec["scratch"], _aliases(self._cov).map)
        self._settings = self._read_settings(plugin.options, data_file)
        plugin.options.cov_report, plugin.options.cov_fail_under = {}, None
        plugin.cov_controller.finish = self._cov.stop
        self._context = self._cov.get_option("run:context") or ""
        self._internals = _CoverageInternals(self._cov)
        data = self._internals.data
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

    def _read_settings(self, options: Any, data_file: str) -> CoverageOptions:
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
            self._settings["fail_under"] = self._plugin.options.cov_fail_under
            self._plugin.options.cov_fail_under = None

    def hazard(self) -> str | None:
        if self._plugin is not None and "fork" in getattr(self._cov.config, "patch", ()):
            return "coverage is set to start anew after a fork"
        return None

    def add_to(self, collected: CollectedMessage) -> None:
        if self._plugin is not None:
            collected["coverage"], collected["covered"] = self._settings, self._take_piece()

    def become_worker(self) -> None:
        self._pid = os.getpid()
        if self._plugin is not None:
            self._plugin.pid = self._pid  # or older releases start a second measurement for each test

    def report(self) -> None:
        if self._plugin is not None and os.getpid() == self._pid and (piece := self._take_piece()):
            self._channel().send({"op": "covered", "piece": piece})

    def _take_piece(self) -> CoveragePiece | None:
        self._internals.flush()
        for context, hits in _saved_by_children(self._folder, self._branch):
            self._add(hits, context)
        # coverage finds a package's other files only once it is imported, which a test may be the first to do.
        imported = self._internals.imported_packages()
        if imported != self._imported:
            self._imported = imported
            self._add_files(self._internals.all_sources(imported))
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


class _CoverageInternals:
    """Every use of coverage's private names.

    coverage goes by `__file__`. For a module that `image.install` imports through a folder of links and copies, that
    leads to neither the measured source nor the rest of its package. So it is shown the checkout's file.
    """

    def __init__(self, cov: Any) -> None:
        self._cov = cov
        try:
            self.data, self._should_trace = cov._collector.covdata, cov._inorout.should_trace
            _ = cov._collector.flush_data, cov._inorout.source_pkgs, cov._inorout.find_possibly_unexecuted_files
        except AttributeError as error:
            version = sys.modules["coverage"].__version__
            fix = "install another release, or pass `--no-cov`"
            raise pytest.UsageError(f"gpumatrix cannot measure with coverage {version} ({error}); {fix}") from None
        cov._inorout.should_trace = self._should_trace_original

    def flush(self) -> None:
        self._cov._collector.flush_data()

    def imported_packages(self) -> list[str]:
        return [package for package in self._cov._inorout.source_pkgs if package in sys.modules]

    def all_sources(self, packages: list[str]) -> dict[str, str | None]:
        """Every file that is to be measured, imported or not, with the coverage plugin that reads it."""
        modules = [getattr(sys.modules[package], "__dict__", {}) for package in packages]
        moved = [(variables, variables["__file__"]) for variables in modules if _checkout_file(variables)]
        for variables, _ in moved:
            variables["__file__"] = _checkout_file(variables)
        try:
            return dict(self._cov._inorout.find_possibly_unexecuted_files())
        finally:
            for variables, file in moved:
                variables["__file__"] = file

    def _should_trace_original(self, filename: str, frame: Any = None) -> Any:
        if frame is not None and frame.f_globals and (file := _checkout_file(frame.f_globals)):
            frame = SimpleNamespace(f_globals={**frame.f_globals, "__file__": file})
        return self._should_trace(filename, frame)


def _checkout_file(variables: Mapping[str, Any]) -> str | None:
    file = getattr(variables.get("__loader__"), "checkout_file", None)
    return file if isinstance(file, str) else None


def _aliases(cov: Any) -> Any:
    """The project's `[paths]`, which name folders as the tests see them."""
    from coverage.files import PathAliases

    aliases = PathAliases()
    for result, *patterns in cov.get_option("paths").values():
        for pattern in patterns:
            aliases.add(pattern, os.path.abspath(result))
    return aliases


def _saved_by_children(folder: str, branch: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each context with its hits by file, from the data files of the processes that tests started.

    Workers share the folder, so a file is claimed by renaming it.
    """
    from coverage import CoverageData, CoverageException

    for name in processes.listing(folder):
        writer = _WRITER.search(name)
        if writer is None or int(writer[1]) == os.getpid() or processes.is_alive(int(writer[1])):
            continue
        claimed = os.path.join(folder, f"claimed-{os.getpid()}")
        # Another worker was first, or the writer was killed as it saved.
        with contextlib.suppress(OSError, CoverageException):
            os.rename(os.path.join(folder, name), claimed)
            data = CoverageData(claimed)
            data.read()
            for context in data.measured_contexts() if data.has_arcs() == branch else ():
                data.set_query_context(context)
                hits: Any = data.arcs if branch else data.lines
                yield context, {file: hits(file) or () for file in data.measured_files()}
            data.erase()
