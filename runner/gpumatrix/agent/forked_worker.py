"""What a worker that was forked after collection must renew, and how it ends."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
import weakref
from pathlib import Path
from typing import Any, Callable, NoReturn

import pytest

from . import processes
from .slot import Slot


def disown_inheritance(config: pytest.Config, collector: Slot, slot: Slot) -> None:
    # The collector's exit handlers clean up what all workers use, so only the collector runs them.
    atexit._clear()
    finalize: Any = weakref.finalize
    for inherited in list(finalize._registry):
        inherited.atexit = False
    finalize._registered_with_atexit = False
    if "multiprocessing.util" in sys.modules:
        atexit.register(sys.modules["multiprocessing.util"]._exit_function)

    # Plugins keep copies of the standard streams.
    for name in processes.listing("/proc/self/fd"):
        if int(name) > 2 and int(name) not in collector.descriptors():
            for stream, fresh in (("stdout", slot.stdout), ("stderr", slot.stderr)):
                if os.path.realpath(f"/proc/self/fd/{name}") == os.path.realpath(collector.path(stream)):
                    os.dup2(fresh, int(name), inheritable=False)
    collector.close()

    factory = getattr(config, "_tmp_path_factory", None)
    if factory is not None:
        factory._given_basetemp, factory._basetemp = Path(slot.path("tmp")), None


def work_and_exit(work: Callable[[], None], session: pytest.Session) -> NoReturn:
    """It ends as a normal exit would for this process's own state, so that a crash or hang there shows."""
    code = 0
    try:
        work()
        session.config.hook.pytest_sessionfinish(session=session, exitstatus=pytest.ExitCode.OK)
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
    except BaseException:
        traceback.print_exc()
        code = 1
    os._exit(code)
