"""Keeps syrupy right in a process that runs only some of the tests. It would take the others' snapshots for unused."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, Callable

import pytest

from .known_packages import intercept
from .xdist import as_without_xdist

_SHORTEST_CUT_NAME = 100  # a name that is too long for a file is cut
_ADVICE = "`--snapshot-update` deletes them when one process runs all the tests, as under plain pytest."


class Snapshots:
    def __init__(self, config: Any, *, sees_every_file: bool) -> None:
        self._config, self._sees_every_file = config, sees_every_file
        self._is_updating = config.option.update_snapshots or config.getoption("update_new_snapshots_only", False)
        self._ran: set[str] = set()
        self._is_whole = False
        self._unused: list[str] = []
        intercept(config.hook.pytest_sessionfinish, "syrupy", lambda _: self._finish())
        intercept(config.hook.pytest_terminal_summary, "syrupy", self._summarise)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._sees_every_file &= not report.failed

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, None]:
        yield
        self._ran.add(item.nodeid)
        # Now, since a later test may crash the process. Before release 4, syrupy has written them already.
        if self._is_updating and hasattr(self._config._syrupy, "flush_snapshot_write_queue"):
            with self._writing():
                self._config._syrupy.flush_snapshot_write_queue()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Each write reads and replaces a whole file. The project's folder is what all containers can lock."""
        with contextlib.ExitStack() as stack:
            if self._is_updating:
                with contextlib.suppress(OSError):
                    folder = os.open(self._config.rootpath, os.O_RDONLY)
                    stack.callback(os.close, folder)
                    fcntl.flock(folder, fcntl.LOCK_EX)
            yield

    def _finish(self) -> None:
        syrupy = self._config._syrupy
        session = syrupy.pytest_session
        absent = [item for item in session.items if item.nodeid not in self._ran]
        self._is_whole = self._sees_every_file and bool(self._ran) and not absent
        if not self._is_whole:
            # The second would remove the temporary files of workers that are still writing.
            syrupy.remove_unused_snapshots = syrupy._cleanup_write_sidecars = lambda **_: None
        with self._writing():
            status = as_without_xdist(syrupy.finish)
        if status and not self._is_whole:
            self._unused = (
                _used_by_no_test(syrupy.report.unused, session.items, absent) if self._sees_every_file else []
            )
            status = status if self._unused else 0
        if status:
            session.exitstatus |= status

    def _summarise(self, syrupys_own: Callable[[], None]) -> None:
        if self._is_whole:
            as_without_xdist(syrupys_own)
        elif self._unused:
            lines = ["Snapshots that no test uses:", *self._unused, _ADVICE]
            self._config.pluginmanager.get_plugin("terminalreporter").write_line("\n".join(lines))


def _used_by_no_test(unused: Any, items: list[pytest.Item], absent: list[pytest.Item]) -> list[str]:
    """Of the snapshots that this process did not use, those that no test elsewhere can have used."""
    names: dict[str, set[str]] = {item.path.stem: set() for item in items}
    for item in absent:
        names[item.path.stem].add(_plain(item.nodeid.partition("::")[2]))
    anywhere: set[str] = set().union(*names.values())
    found = []
    for collection in unused:
        path = Path(collection.location)
        # A file is named for a module and holds its snapshots, or for its one snapshot.
        owners = names.get(path.stem, anywhere)
        for name in [snapshot.name for snapshot in collection] if path.suffix == ".ambr" else [path.stem]:
            if path.suffix != ".ambr" and names.get(name):
                continue  # a module's, in a form that only its tests can read
            if not _may_belong(_plain(name), owners):
                found.append(f"  {name} in {os.path.relpath(path)}")
    return sorted(found)


def _may_belong(name: str, tests: set[str]) -> bool:
    if not name.lower().startswith("test"):  # an extension has named it in its own way
        return bool(tests)
    if len(name) >= _SHORTEST_CUT_NAME:
        return any(test[:_SHORTEST_CUT_NAME] == name[:_SHORTEST_CUT_NAME] for test in tests)
    return name in tests or any(name[: suffix.start()] in tests for suffix in re.finditer(r"[.\[]", name))


def _plain(name: str) -> str:
    """As in a file's name, and without what a file's name may lack."""
    return re.sub(r"[^\w.\[]", "", name.replace("::", "."))
