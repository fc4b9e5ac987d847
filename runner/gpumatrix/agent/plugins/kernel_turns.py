"""Has workers take turns at the same kernel, so that it is compiled once and tuned once, as under serial pytest.

A call that cannot get its turn simply goes ahead.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import inspect
import json
from collections.abc import Iterator
from typing import Any, Callable

from ..unpatched import os
from .after_import import after_import, around_calls

_Describe = Callable[[dict[str, Any]], object]  # from a call's arguments by name, to what tells one kernel from another
_UNKNOWN_RELEASE = (AttributeError, KeyError, TypeError)

# Each looks into its cache, and on a miss compiles and fills it. So all but the first worker find the kernel there.
_COMPILERS: tuple[tuple[str, str, _Describe], ...] = (
    ("triton.compiler.compiler", "compile", lambda given: (given["src"].hash(), given.get("options"))),
    ("triton.runtime.build", "compile_module_from_src", lambda given: given["src"]),  # a kernel's launcher
    ("cupy.cuda.compiler", "_compile_with_cache_cuda", lambda given: (given["source"], given["options"])),
)


class _Turns:
    folder = ""  # the session's
    test: Any = None  # the running item
    records_timing = False


def take_turns(folder: str) -> None:
    _Turns.folder = folder
    for module, function, describe in _COMPILERS:
        around_calls(module, function, functools.partial(_turn_to_compile, describe))
    after_import("triton.runtime.autotuner", _tune_in_turn)


def begin_test(item: object, *, records_timing: bool) -> None:
    _Turns.test, _Turns.records_timing = item, records_timing


@contextlib.contextmanager
def _turn(describe: Callable[[], object]) -> Iterator[int | None]:
    """Gives the descriptor of the kernel's own file, which is locked until the end or the process's death."""
    with contextlib.ExitStack() as held:
        descriptor = None
        with contextlib.suppress(OSError, *_UNKNOWN_RELEASE):
            if (kernel := describe()) is not None:
                name = hashlib.sha256(ascii(kernel).encode()).hexdigest()
                with contextlib.suppress(FileExistsError):
                    os.mkdir(_Turns.folder)
                opened = os.open(f"{_Turns.folder}/{name}", os.O_RDWR | os.O_CREAT, 0o600)
                held.callback(os.close, opened)
                fcntl.lockf(opened, fcntl.LOCK_EX)  # unlike flock's, no fork inherits it
                descriptor = opened
        yield descriptor


def _turn_to_compile(describe: _Describe, given: dict[str, Any]) -> contextlib.AbstractContextManager[object]:
    return _turn(lambda: describe(given))


def _tune_in_turn(module: Any) -> None:
    """Triton times each configuration for a tenth of a second of the whole GPU, and again in every process."""
    original = getattr(getattr(module, "Autotuner", None), "_bench", None)
    if not inspect.isfunction(original):
        return
    timed: set[object] = set()

    def describe(tuner: Any, config: object, meta: dict[str, Any]) -> object:
        """None where one process would time it again too, and for a test that measures speed."""
        marker = _Turns.test.get_closest_marker("needs_gpu")
        if (
            "<locals>" in tuner.base_fn.__qualname__
            or _Turns.records_timing
            or (marker and marker.kwargs.get("exclusive"))
        ):
            return None
        given = {name: value for name, value in {**tuner.nargs, **meta}.items() if name in tuner.arg_names}
        function = tuner.fn
        while not hasattr(function, "cache_key"):  # past the heuristics
            function = function.fn
        decisive = [*tuner.keys, *(parameter.name for parameter in function.params if parameter.is_constexpr)]
        key = [given.get(name) for name in decisive] + [getattr(value, "dtype", None) for value in given.values()]
        kernel = ascii((function.cache_key, key, str(config)))
        is_first = kernel not in timed
        timed.add(kernel)
        return kernel if is_first else None

    @functools.wraps(original)
    def in_turn(self: Any, *args: Any, config: object, **meta: Any) -> Any:
        __tracebackhide__ = True
        with _turn(lambda: describe(self, config, meta)) as file:
            if file is not None:
                with contextlib.suppress(OSError, ValueError):
                    return json.loads(os.read(file, 1024))
            times = original(self, *args, config=config, **meta)
            if file is not None:
                with contextlib.suppress(OSError, TypeError):
                    os.pwrite(file, json.dumps(times).encode(), 0)
            return times

    module.Autotuner._bench = in_turn
