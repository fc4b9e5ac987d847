"""Every use of pytest's private names. When a release of pytest breaks the agent, look here first."""

from __future__ import annotations

import contextlib
import gc
import importlib
import sys
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable, TextIO

import pytest

from .adapters import allow_second_instance

# Bytecode


def move_rewritten_modules(folder_for: Callable[[str], str | None]) -> None:
    rewrite: Any = sys.modules["_pytest.assertion.rewrite"]
    usual = rewrite.get_cache_dir
    rewrite.get_cache_dir = lambda file: Path(folder_for(str(file)) or usual(file))


# Fixtures


def shared_fixtures(items: list[pytest.Item]) -> list[list[Any]]:
    """For each test, the definitions of the suite's fixtures that outlive it."""
    infos = [getattr(item, "_fixtureinfo", None) for item in items]
    distinct = {id(info): info for info in infos}  # the cases of a function have one
    found = {key: _shared_in(info) for key, info in distinct.items()}
    return [found[id(info)] for info in infos]


def _shared_in(info: Any) -> list[Any]:
    found = [definitions[-1] for definitions in getattr(info, "name2fixturedefs", {}).values() if definitions]
    return [definition for definition in found if definition.scope != "function" and not _is_built_in(definition)]


def _is_built_in(definition: Any) -> bool:
    """Those that pytest makes of `setUpClass` and its like are the suite's own."""
    module = getattr(definition.func, "__module__", None) or ""
    is_made = module in ("_pytest.unittest", "_pytest.python") and "setup" in definition.argname.lower()
    return module.startswith(("_pytest.", "xdist.", __name__.partition(".")[0])) and not is_made


def is_from_shared_teardown(error: BaseException) -> bool:
    """Whether it was raised as a fixture ended that outlives a test."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        definition = frame.f_locals.get("self") if frame.f_code.co_name == "finish" else None
        if type(definition).__name__ == "FixtureDef" and getattr(definition, "scope", None) != "function":
            return True
    members = getattr(error, "exceptions", ())
    return isinstance(members, tuple) and any(map(is_from_shared_teardown, members))


def forget_setup_error(definition: Any, request: pytest.FixtureRequest) -> None:
    """pytest would raise it again for each test that asks for the fixture."""
    if definition.cached_result is not None and definition.cached_result[2]:
        definition.finish(request)


def tear_down(session: pytest.Session, *, keep_for: Any = None) -> None:
    """Ends all fixtures but those that a following test or its parent needs."""
    session._setupstate.teardown_exact(keep_for)


def move_tmp_path(config: pytest.Config, folder: str) -> None:
    factory = getattr(config, "_tmp_path_factory", None)
    if factory is not None:
        factory._given_basetemp, factory._basetemp = Path(folder), None


# Tests and their reports


class ItemResetter:
    """Makes a test as new before it runs again in the same process. pytest expects each to run once."""

    def __init__(self) -> None:
        self._properties: dict[object, int] = {}  # how many each test that has run was collected with
        self._doctest_names: dict[object, dict[str, Any]] = {}

    def prepare(self, item: Any) -> None:
        doctest = getattr(item, "dtest", None)
        if item not in self._properties:
            self._properties[item] = len(item.user_properties)
            if doctest is not None:
                self._doctest_names[item] = dict(doctest.globs)  # a run clears them
            return
        item._report_sections.clear()
        del item.user_properties[self._properties[item] :]
        if doctest is not None:
            doctest.globs.update(self._doctest_names[item])
        elif getattr(item, "cls", None) is not None:
            _renew_instance(item)


def _renew_instance(item: Any) -> None:
    method = getattr(item.cls, getattr(item, "originalname", ""), None)
    # Unless a plugin has put its own wrapper in the method's place.
    if method is not None and getattr(getattr(item, "_obj", None), "__func__", None) is method:
        vars(item).pop("_instance", None)
        item._obj = None
    allow_second_instance(method)


def is_skip_by_marker(skip: BaseException) -> bool:
    return bool(getattr(skip, "_use_item_location", False))


def without_own_wrapping(errors: list[str]) -> list[str]:
    """pytest wraps an error of collection in one of its own."""
    return errors[1:] if len(errors) > 1 and errors[0].startswith("_pytest.") else errors


# The session


def redirect_terminal(reporter: Any, screen: TextIO) -> None:
    reporter._tw._file = screen


@contextlib.contextmanager
def terminal_redirected(config: pytest.Config, screen: TextIO) -> Iterator[None]:
    """To a real terminal, with its width."""
    reporter: Any = config.pluginmanager.get_plugin("terminalreporter")
    before, reporter._tw = reporter._tw, type(reporter._tw)(screen)
    try:
        yield
    finally:
        reporter._tw = before


def redirect_live_logs(config: pytest.Config, stream: object) -> bool:
    """Whether they are on."""
    handler: Any = getattr(config.pluginmanager.get_plugin("logging-plugin"), "log_cli_handler", None)
    if hasattr(handler, "stream"):
        handler.stream = stream
    return hasattr(handler, "stream")


def suspend_capture(config: pytest.Config | None) -> None:
    """Of fixtures such as capfd. pytest does so for a debugger too, but would then undo a change of the streams."""
    if manager := config and config.pluginmanager.get_plugin("capturemanager"):
        manager.suspend(in_=True)


def before_each_debugger(action: Callable[[], None]) -> None:
    debuggers: Any = pytest.set_trace.__self__  # type: ignore[attr-defined]
    make = debuggers._init_pdb

    def make_after_action(*arguments: object, **options: object) -> object:
        __tracebackhide__ = True
        suspend_capture(debuggers._config)
        action()
        return make(*arguments, **options)

    debuggers._init_pdb = make_after_action


class WorkerCleanups:
    """The part of pytest's last clean-up that concerns a forked worker's tests, and that the collector cannot do."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._added = contextlib.ExitStack()
        config.add_cleanup = self._added.callback

    def run(self) -> None:
        self._added.close()
        # From pytest 8.4. Searching the heap is slow, and can fail the session only if the warning is an error.
        if _is_error(pytest.PytestUnraisableExceptionWarning):
            gc.collect()
            self._call("_pytest.unraisableexception", "collect_unraisable")
        if _is_error(pytest.PytestUnhandledThreadExceptionWarning):
            self._call("_pytest.threadexception", "collect_thread_exception")

    def _call(self, module: str, name: str) -> None:
        plugin = sys.modules.get(module)
        if hasattr(plugin, name) and self._config.pluginmanager.is_registered(plugin):
            getattr(plugin, name)(self._config)


def _is_error(category: type[Warning]) -> bool:
    return any(action == "error" and issubclass(category, kind) for action, _, kind, *_ in warnings.filters)


def import_own_plugins() -> None:
    """Those that pytest would import only as a session starts."""
    for name in sys.modules["_pytest.config"].default_plugins:
        importlib.import_module(f"_pytest.{name}")
